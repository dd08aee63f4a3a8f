"""MLX's recurrent layers on our kernels. They have the parameters of `mlx.nn`'s."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from metalrnn import _checks
from metalrnn._layers.conventions import CONVENTIONS
from metalrnn._layers.module import MAX_SIZE
from metalrnn.backend import cells
from metalrnn.backend.cell import Cell
from metalrnn.mlx import _equations, _functions
from metalrnn.mlx._call import STATES, Call
from metalrnn.mlx._routes import check_backend

_RNN_CELLS = ((nn.tanh, cells.RNN_TANH), (mx.tanh, cells.RNN_TANH), (nn.relu, cells.RNN_RELU))


class Fused(nn.Module):  # type: ignore[misc]
    """What all our layers share."""

    backend: str | None = None

    def _extra_repr(self) -> str:
        backend = f", backend={self.backend!r}" if self.backend else ""
        return f"{super()._extra_repr()}, metalrnn{backend}".removeprefix(", ")


class LSTM(Fused, nn.LSTM):  # type: ignore[misc]
    """`mlx.nn.LSTM` in a few launches.

    `backend` is "cpu", "gpu" or "emulator". None follows MLX's default device.
    """

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, *, backend: str | None = None
    ) -> None:
        _check_construction(input_size, hidden_size, bias, backend)
        super().__init__(input_size, hidden_size, bias)
        self.backend = backend

    def __call__(
        self,
        x: mx.array,
        hidden: mx.array | None = None,
        cell: mx.array | None = None,
        *,
        lengths: Any = None,
        resets: Any = None,
        reverse: bool = False,
    ) -> tuple[mx.array, mx.array]:
        """The hidden and cell states of every step. The arguments are those of `lstm`."""
        h, c = _run(self, [self], x, [[hidden], [cell]], lengths, resets, reverse)
        return h, c


class _OneState(Fused):
    def __call__(
        self,
        x: mx.array,
        hidden: mx.array | None = None,
        *,
        lengths: Any = None,
        resets: Any = None,
        reverse: bool = False,
    ) -> mx.array:
        """The hidden state of every step. The arguments are those of `lstm`."""
        return _run(self, [self], x, [[hidden]], lengths, resets, reverse)[0]


class GRU(_OneState, nn.GRU):  # type: ignore[misc]
    """`mlx.nn.GRU` in a few launches. `backend` is as for `LSTM`."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, *, backend: str | None = None
    ) -> None:
        _check_construction(input_size, hidden_size, bias, backend)
        super().__init__(input_size, hidden_size, bias)
        self.backend = backend


class RNN(_OneState, nn.RNN):  # type: ignore[misc]
    """`mlx.nn.RNN` in a few launches. `backend` is as for `LSTM`.

    The kernels have tanh and `mlx.nn.relu`. Any other nonlinearity runs in MLX's own operations,
    and then no backend can be named.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: Callable[[mx.array], mx.array] | None = None,
        *,
        backend: str | None = None,
    ) -> None:
        _check_construction(input_size, hidden_size, bias, backend)
        super().__init__(input_size, hidden_size, bias, nonlinearity)
        self.backend = backend
        _own_step(self, backend)


class Bidirectional(Fused):
    """Two layers of one kind and size in one launch. The second runs backwards in time.

    Args:
        forward: An LSTM, GRU or RNN, of ours or of `mlx.nn`. It becomes `self.forward`.
        backward: The same, for `self.backward`.
        backend: As for `LSTM`. None takes the backend of the layers.
    """

    def __init__(self, forward: nn.Module, backward: nn.Module, *, backend: str | None = None):
        check_backend(backend)
        super().__init__()
        for name, layer in ("forward", forward), ("backward", backward):
            if type(layer).__call__ not in _STOCK_CALLS:
                raise TypeError(
                    f"{name} must be an LSTM, GRU or RNN with no __call__ of its own, "
                    f"got {type(layer).__name__}"
                )
        if _described(forward) != _described(backward):
            raise ValueError(
                "forward and backward must be of one kind and size, "
                f"got {_described(forward)} and {_described(backward)}"
            )
        named = {a.backend for a in (forward, backward) if isinstance(a, Fused) and a.backend}
        if backend is None and len(named) > 1:
            raise ValueError(f"forward and backward must have one backend, got {sorted(named)}")
        self.forward, self.backward = forward, backward
        self.backend = backend or next(iter(named), None)
        _own_step(forward, self.backend)

    def __call__(
        self,
        x: mx.array,
        hidden: Sequence[mx.array | None] | None = None,
        cell: Sequence[mx.array | None] | None = None,
        *,
        lengths: Any = None,
        resets: Any = None,
    ) -> mx.array:
        """Both layers' hidden states side by side, (..., T, 2 * H).

        `hidden` and `cell` are pairs: the forward layer's state, and the backward layer's.
        """
        if cell is not None and not isinstance(self.forward, nn.LSTM):
            raise TypeError(
                f"cell must be None for a {type(self.forward).__name__}, which has none"
            )
        states = [(None, None) if pair is None else pair for pair in (hidden, cell)]
        for name, pair in zip(STATES, states, strict=True):
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                got = f"{len(pair)}" if isinstance(pair, tuple | list) else type(pair).__name__
                raise TypeError(f"{name} must be a pair, one state for each direction; got {got}")
        return _run(self, [self.forward, self.backward], x, states, lengths, resets, False)[0]


OURS: dict[type, type] = {nn.LSTM: LSTM, nn.GRU: GRU, nn.RNN: RNN}
_STOCK_CALLS = [cls.__call__ for pair in OURS.items() for cls in pair]


def cell_of(layer: nn.Module) -> Cell | None:
    """None for an RNN whose nonlinearity the kernels lack."""
    if isinstance(layer, nn.RNN):
        return next((cell for f, cell in _RNN_CELLS if layer.nonlinearity is f), None)
    return cells.LSTM if isinstance(layer, nn.LSTM) else cells.GRU


def _check_construction(input_size: Any, hidden_size: Any, bias: Any, backend: Any) -> None:
    _checks.integer("input_size", input_size, 1, MAX_SIZE)
    _checks.integer("hidden_size", hidden_size, 1, MAX_SIZE)
    _checks.flag("bias", bias)  # in torch the third argument is the number of layers
    check_backend(backend)


def _own_step(layer: nn.Module, backend: str | None) -> _equations.Step | None:
    if cell_of(layer):
        return None
    if backend is not None:
        raise ValueError(
            f"with backend={backend!r}, nonlinearity must be mlx.nn.tanh or mlx.nn.relu, "
            f"got {layer.nonlinearity!r}"
        )
    return _equations.rnn_step(layer.nonlinearity)


def _weights(layer: nn.Module, cell: Cell) -> list[Any]:
    return [getattr(layer, name) for name in CONVENTIONS[cell].mlx_names]


def _described(layer: nn.Module) -> str:
    cell = cell_of(layer)
    Wx, Wh, *_ = _weights(layer, cell or cells.RNN_TANH)
    return f"{cell.name if cell else layer.nonlinearity}({Wx.shape[-1]}, {Wh.shape[-1]})"


def _run(
    owner: Fused, layers: list[nn.Module], x: Any, states: Sequence[Sequence[Any]], *options: Any
) -> list[mx.array]:
    """`options` are lengths, resets and reverse."""
    cell, step = cell_of(layers[0]) or cells.RNN_TANH, _own_step(layers[0], owner.backend)
    every_c = cell.states > 1 and len(layers) == 1
    call = Call(cell, len(layers), every_c, bool(owner.training))
    weights = [_weights(layer, cell) for layer in layers]
    lengths, resets, reverse = options
    return _functions.run(call, x, weights, states, lengths, resets, reverse, owner.backend, step)
