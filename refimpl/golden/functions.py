"""The golden reference's public functions."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from metalrnn.refimpl._interrupts import interrupts_deferred
from metalrnn.refimpl.golden.arguments import checked
from metalrnn.refimpl.golden.cell import Cell, Floats
from metalrnn.refimpl.golden.gru import GRU
from metalrnn.refimpl.golden.lstm import LSTM
from metalrnn.refimpl.golden.network import Gradients, Run, State
from metalrnn.refimpl.golden.rnn import RNN_RELU, RNN_TANH

# The keys are the names of the same cells in backend/cells.py.
CELLS = {"lstm": LSTM, "gru": GRU, "rnn_tanh": RNN_TANH, "rnn_relu": RNN_RELU}


def lstm_forward(
    weights: Mapping[str, ArrayLike],
    x: ArrayLike,
    state: tuple[ArrayLike | None, ArrayLike | None] | None = None,
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    *,
    batch_first: bool = False,
    dropout: float = 0.0,
    seed: int = 0,
    dtype: DTypeLike = "float64",
) -> tuple[Floats, tuple[Floats, Floats]]:
    """Run an LSTM, and return `y, (h, c)`.

    Args:
        weights: A state dict with `torch.nn.LSTM`'s names. All sizes are read from it.
        x: (T, B, I), or (B, T, I) with `batch_first`.
        state: (h0, c0), each (layers * directions, B, size). None is zero.
        lengths: Each row's number of steps, 0 to T.
        resets: Booleans for x's first two axes. True starts a new sequence.
        dropout: The probability of dropping between layers; `seed` fixes the masks.
        dtype: "float32" gives a plain float32 run, whose error shows how ill-conditioned a case is.
    """
    run = Run(LSTM, weights, x, state, lengths, resets, batch_first, dropout, seed, dtype)
    h, c = run.final
    return run.y, (h, c)


def lstm_backward(
    weights: Mapping[str, ArrayLike],
    x: ArrayLike,
    state: tuple[ArrayLike | None, ArrayLike | None] | None = None,
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    *,
    grad_y: ArrayLike | None = None,
    grad_h: ArrayLike | None = None,
    grad_c: ArrayLike | None = None,
    batch_first: bool = False,
    dropout: float = 0.0,
    seed: int = 0,
    dtype: DTypeLike = "float64",
) -> Gradients:
    """The gradients of `lstm_forward` with the same arguments. One that is not given is zero."""
    run = Run(LSTM, weights, x, state, lengths, resets, batch_first, dropout, seed, dtype)
    return _gradients(run, grad_y, (grad_h, grad_c))


def gru_forward(
    weights: Mapping[str, ArrayLike],
    x: ArrayLike,
    h0: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    *,
    batch_first: bool = False,
    dropout: float = 0.0,
    seed: int = 0,
    dtype: DTypeLike = "float64",
) -> tuple[Floats, Floats]:
    """Run a GRU with `torch.nn.GRU`'s formula, and return `y, h`. See `lstm_forward`."""
    run = Run(GRU, weights, x, (h0,), lengths, resets, batch_first, dropout, seed, dtype)
    return run.y, run.final[0]


def gru_backward(
    weights: Mapping[str, ArrayLike],
    x: ArrayLike,
    h0: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    *,
    grad_y: ArrayLike | None = None,
    grad_h: ArrayLike | None = None,
    batch_first: bool = False,
    dropout: float = 0.0,
    seed: int = 0,
    dtype: DTypeLike = "float64",
) -> Gradients:
    """The gradients of `gru_forward` with the same arguments. One that is not given is zero."""
    run = Run(GRU, weights, x, (h0,), lengths, resets, batch_first, dropout, seed, dtype)
    return _gradients(run, grad_y, (grad_h,))


def rnn_forward(
    weights: Mapping[str, ArrayLike],
    x: ArrayLike,
    h0: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    *,
    nonlinearity: str = "tanh",
    batch_first: bool = False,
    dropout: float = 0.0,
    seed: int = 0,
    dtype: DTypeLike = "float64",
) -> tuple[Floats, Floats]:
    """Run a plain RNN with "tanh" or "relu", and return `y, h`. See `lstm_forward`."""
    cell = _rnn_cell(nonlinearity)
    run = Run(cell, weights, x, (h0,), lengths, resets, batch_first, dropout, seed, dtype)
    return run.y, run.final[0]


def rnn_backward(
    weights: Mapping[str, ArrayLike],
    x: ArrayLike,
    h0: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    *,
    grad_y: ArrayLike | None = None,
    grad_h: ArrayLike | None = None,
    nonlinearity: str = "tanh",
    batch_first: bool = False,
    dropout: float = 0.0,
    seed: int = 0,
    dtype: DTypeLike = "float64",
) -> Gradients:
    """The gradients of `rnn_forward` with the same arguments. One that is not given is zero."""
    cell = _rnn_cell(nonlinearity)
    run = Run(cell, weights, x, (h0,), lengths, resets, batch_first, dropout, seed, dtype)
    return _gradients(run, grad_y, (grad_h,))


def run_named(
    cell: str,
    weights: Mapping[str, ArrayLike],
    x: ArrayLike,
    state: State,
    lengths: ArrayLike | None,
    resets: ArrayLike | None,
    grad_y: ArrayLike | None,
    grad_state: State,
) -> tuple[Floats, tuple[Floats, ...], Gradients]:
    """Both passes of a cell of `CELLS`: y, the final state and the gradients.

    Every state is a tuple here, (h,) or (h, c).
    """
    if cell not in CELLS:
        raise ValueError(f"cell must be one of {', '.join(CELLS)}, got {cell!r}")
    run = Run(CELLS[cell], weights, x, state, lengths, resets)
    return run.y, run.final, _gradients(run, grad_y, grad_state)


def lstm_gates(preactivation: ArrayLike, c_prev: ArrayLike) -> tuple[Floats, Floats]:
    """One cell update from (..., 4H) in the order i, f, g, o and (..., H). Returns `h, c`."""
    z, c_old = _gate_inputs(preactivation, c_prev)
    h, c = np.zeros_like(c_old), np.zeros_like(c_old)
    with interrupts_deferred():
        LSTM.step(*map(_as_rows, (z, np.zeros_like(z), np.zeros_like(h), c_old, h, c)))
    return h, c


def lstm_gates_backward(
    preactivation: ArrayLike,
    c_prev: ArrayLike,
    grad_h: ArrayLike | None = None,
    grad_c: ArrayLike | None = None,
) -> tuple[Floats, Floats]:
    """The gradients of `lstm_gates`' two arguments."""
    z, c_old = _gate_inputs(preactivation, c_prev)
    dh = checked("grad_h", grad_h, c_old.shape, np.float64)
    dc = checked("grad_c", grad_c, c_old.shape, np.float64)
    v, dz, dv, h_old, dh_old, dc_old = map(np.zeros_like, (z, z, z, c_old, c_old, c_old))
    with interrupts_deferred():
        LSTM.step_backward(*map(_as_rows, (z, v, h_old, c_old, dh, dc, dz, dv, dh_old, dc_old)))
    return dz, dc_old


def _gradients(run: Run, grad_y: ArrayLike | None, grad_state: State) -> Gradients:
    dx, (dh0, *dc0), dw = run.backward(grad_y, grad_state)
    return Gradients(dx, dh0, dc0[0] if dc0 else None, dw)


def _rnn_cell(nonlinearity: str) -> Cell:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"nonlinearity must be 'tanh' or 'relu', got {nonlinearity!r}")
    return CELLS[f"rnn_{nonlinearity}"]


def _gate_inputs(preactivation: ArrayLike, c_prev: ArrayLike) -> tuple[Floats, Floats]:
    c = checked("c_prev", c_prev, np.shape(c_prev), np.float64)
    if c.ndim == 0:
        raise ValueError("c_prev must have shape (..., H), got a scalar")
    return checked("preactivation", preactivation, (*c.shape[:-1], 4 * c.shape[-1]), np.float64), c


def _as_rows(array: Floats) -> Floats:
    """A contiguous (..., F) array, viewed as (N, F)."""
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])
