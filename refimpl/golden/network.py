"""The golden reference's network: layers, directions and dropout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from metalrnn.refimpl.golden.arguments import Stack, checked
from metalrnn.refimpl.golden.cell import Cell, Floats
from metalrnn.refimpl.golden.dropout import dropout_mask
from metalrnn.refimpl.golden.time_loops import Direction

# One array for each of a cell's states. None is zero, for a part or for the whole.
State: TypeAlias = Sequence[ArrayLike | None] | None


@dataclass(frozen=True)
class Gradients:
    """The gradients of the input, the initial state and each weight. Only an LSTM has a `c0`."""

    x: Floats
    h0: Floats
    c0: Floats | None
    weights: dict[str, Floats]


class Run:
    """One forward pass, with all that its backward pass needs. It gives `y` and `final`."""

    def __init__(
        self,
        cell: Cell,
        weights: Mapping[str, ArrayLike],
        x: ArrayLike,
        state: State = None,
        lengths: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        batch_first: bool = False,
        dropout: float = 0.0,
        seed: int = 0,
        dtype: DTypeLike = "float64",
    ) -> None:
        self._dtype = np.dtype(dtype)
        if self._dtype not in (np.float32, np.float64):
            raise ValueError(f"dtype must be float64 or float32, got {self._dtype}")
        self._cell, self._batch_first = cell, batch_first
        self._stack = stack = Stack(cell, weights, dtype)

        shape = np.shape(x)
        if len(shape) != 3:
            raise ValueError(f"x must have 3 axes, got shape {shape}")
        self._leading = shape[:2]
        T, self._B = self._leading[::-1] if batch_first else self._leading
        lengths = np.full(self._B, T) if lengths is None else lengths
        lengths = checked("lengths", lengths, (self._B,), np.int64)
        if np.any(lengths < 0) or np.any(lengths > T):
            raise ValueError(f"lengths must be from 0 to {T}, got {lengths}")
        resets = self._swapped(checked("resets", resets, self._leading, bool))

        self._directions = [
            Direction(cell, w, lengths, resets, reverse=k % stack.D == 1)
            for k, w in enumerate(stack.weights)
        ]
        output_shape = (T, self._B, stack.D * stack.P)
        self._masks = [
            dropout_mask(output_shape, dropout, seed, layer).astype(dtype) if dropout else 1
            for layer in range(stack.layers - 1)
        ]
        initial = self._state("state", "{}0", state)
        self.y, self.final = self._forward(self._sequence("x", x, stack.I), initial)

    @np.errstate(all="ignore")  # NaN and infinity are results like any other
    def _forward(self, x: Floats, initial: list[Floats]) -> tuple[Floats, tuple[Floats, ...]]:
        D, finals = self._stack.D, []
        for layer in range(self._stack.layers):
            x = x * self._masks[layer - 1] if layer else x
            halves = []
            for k in range(layer * D, (layer + 1) * D):
                y, final = self._directions[k].forward(x, [part[k] for part in initial])
                halves.append(y)
                finals.append(final)
            x = np.concatenate(halves, axis=2)
        return self._swapped(x), tuple(map(np.stack, zip(*finals, strict=True)))

    @np.errstate(all="ignore")
    def backward(
        self, grad_y: ArrayLike | None, grad_state: State
    ) -> tuple[Floats, tuple[Floats, ...], dict[str, Floats]]:
        """The gradients of x, of each initial state, and of the weights by name."""
        stack = self._stack
        dy = self._sequence("grad_y", grad_y, stack.D * stack.P)
        d_final = self._state("grad_state", "grad_{}", grad_state)
        d_initials, dws = [], []  # from the last row of the state to the first
        for layer in reversed(range(stack.layers)):
            dxs = []
            for direction, half in reversed(list(enumerate(np.split(dy, stack.D, axis=2)))):
                k = layer * stack.D + direction
                dx, d_initial, dw = self._directions[k].backward(half, [d[k] for d in d_final])
                dxs.append(dx)
                d_initials.append(d_initial)
                dws.append(dw)
            dy = np.sum(dxs, axis=0) * (self._masks[layer - 1] if layer else 1)
        d_state = tuple(map(np.stack, zip(*d_initials[::-1], strict=True)))
        return self._swapped(dy), d_state, dict(stack.named(dws[::-1]))

    def _swapped(self, array: NDArray[Any]) -> NDArray[Any]:
        """From the caller's order of T and B to time-major, or back."""
        return array.swapaxes(0, 1).copy() if self._batch_first else array

    def _sequence(self, name: str, value: ArrayLike | None, width: int) -> Floats:
        return self._swapped(checked(name, value, (*self._leading, width), self._dtype))

    def _state(self, argument: str, pattern: str, state: State) -> list[Floats]:
        """Each part as (layers * directions, B, width). `pattern` makes a part's name."""
        stack, names = self._stack, [pattern.format(name) for name in self._cell.states]
        parts = [None] * len(names) if state is None else list(state)
        if len(parts) != len(names):
            raise ValueError(f"{argument} must be ({', '.join(names)}), got {len(parts)} parts")
        widths = [stack.P] + [stack.H] * (len(names) - 1)
        return [
            checked(name, part, (len(stack.weights), self._B, width), self._dtype)
            for name, part, width in zip(names, parts, widths, strict=True)
        ]
