"""The golden reference's public functions."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from metalrnn.refimpl.golden import cells
from metalrnn.refimpl.golden.cells import Floats
from metalrnn.refimpl.golden.network import Gradients, Run, checked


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
    run = Run("lstm", weights, x, state, lengths, resets, batch_first, dropout, seed, dtype)
    return run.y, (run.h, run.c)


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
    run = Run("lstm", weights, x, state, lengths, resets, batch_first, dropout, seed, dtype)
    return run.backward(grad_y, grad_h, grad_c)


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
    run = Run("gru", weights, x, (h0, None), lengths, resets, batch_first, dropout, seed, dtype)
    return run.y, run.h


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
    run = Run("gru", weights, x, (h0, None), lengths, resets, batch_first, dropout, seed, dtype)
    return run.backward(grad_y, grad_h, None)


def lstm_gates(preactivation: ArrayLike, c_prev: ArrayLike) -> tuple[Floats, Floats]:
    """One cell update from (..., 4H) in the order i, f, g, o and (..., H). Returns `h, c`."""
    z, c_old = _gate_inputs(preactivation, c_prev)
    h, c = np.zeros_like(c_old), np.zeros_like(c_old)
    for row in np.ndindex(c_old.shape[:-1]):
        h[row], c[row] = cells.gates(z[row], c_old[row])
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
    dz, dc_old = np.zeros_like(z), np.zeros_like(c_old)
    for row in np.ndindex(c_old.shape[:-1]):
        dz[row], dc_old[row] = cells.gates_backward(z[row], c_old[row], dh[row], dc[row])
    return dz, dc_old


def _gate_inputs(preactivation: ArrayLike, c_prev: ArrayLike) -> tuple[Floats, Floats]:
    c = np.array(c_prev, np.float64, order="C")
    if c.ndim == 0:
        raise ValueError("c_prev must have shape (..., H), got a scalar")
    return checked("preactivation", preactivation, (*c.shape[:-1], 4 * c.shape[-1]), np.float64), c
