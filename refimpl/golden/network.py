"""The golden reference's network: layers, directions and dropout.

It has its own argument checks and its own reading of a state dict on purpose. Were they shared
with the product, a fault in them would be on both sides of every comparison.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from metalrnn.refimpl.golden import time_loops
from metalrnn.refimpl.golden.cells import Floats

_FIELDS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")


@dataclass(frozen=True)
class Gradients:
    """The gradients of the input, the initial state and each weight. A GRU's `c0` is None."""

    x: Floats
    h0: Floats
    c0: Floats | None
    weights: dict[str, Floats]


def dropout_mask(shape: tuple[int, int, int], probability: float, seed: int, layer: int) -> Floats:
    """The float64 factors, 0 or 1 / (1 - probability), for the (T, B, F) output of `layer`."""
    if not 0 <= probability <= 1:
        raise ValueError(f"the dropout probability must be from 0 to 1, got {probability}")
    if not 0 <= seed < 2**64:
        raise ValueError(f"seed must be from 0 to 2**64 - 1, got {seed}")
    z: NDArray[Any] = np.zeros((1, 1, 1), np.uint32)
    for word in (seed % 2**32, seed // 2**32, layer, *np.indices(shape, sparse=True)):
        z = (z ^ np.asarray(word, np.uint32)) + np.uint32(0x9E3779B9)
        z = (z ^ (z >> 16)) * np.uint32(0x85EBCA6B)
        z = (z ^ (z >> 13)) * np.uint32(0xC2B2AE35)
        z = z ^ (z >> 16)
    kept = (z >> 8) >= round(probability * 2**24)
    return np.where(kept, 1 / (1 - probability) if probability < 1 else 0.0, 0.0)


def checked(name: str, value: ArrayLike | None, shape: tuple[int, ...], dtype: DTypeLike) -> Floats:
    """A contiguous copy of the right shape, or zeros for None. The loops check no bounds."""
    array = np.zeros(shape, dtype) if value is None else np.array(value, dtype, order="C")
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    return array


class Run:
    """One forward pass, with all that its backward pass needs."""

    def __init__(
        self,
        cell: str,
        weights: Mapping[str, ArrayLike],
        x: ArrayLike,
        state: tuple[ArrayLike | None, ArrayLike | None] | None,
        lengths: ArrayLike | None,
        resets: ArrayLike | None,
        batch_first: bool,
        dropout: float,
        seed: int,
        dtype: DTypeLike,
    ) -> None:
        self.dtype = np.dtype(dtype)
        if self.dtype not in (np.float32, np.float64):
            raise ValueError(f"dtype must be float64 or float32, got {self.dtype}")
        self.is_lstm, self.batch_first = cell == "lstm", batch_first
        self.loops = time_loops.LSTM if self.is_lstm else time_loops.GRU
        self._read_weights(weights)

        shape = np.shape(x)
        if len(shape) != 3:
            raise ValueError(f"x must have 3 axes, got shape {shape}")
        self.leading = shape[:2]
        self.T, self.B = self.leading[::-1] if batch_first else self.leading
        self.lengths = np.full(self.B, self.T, np.int64)
        if lengths is not None:
            self.lengths = checked("lengths", lengths, (self.B,), np.int64)
        if np.any(self.lengths < 0) or np.any(self.lengths > self.T):
            raise ValueError(f"lengths must be from 0 to {self.T}, got {self.lengths}")
        self.resets = self._swapped(checked("resets", resets, self.leading, bool))

        output_shape = (self.T, self.B, self.D * self.P)
        self.masks = [
            dropout_mask(output_shape, dropout, seed, layer).astype(self.dtype) if dropout else 1
            for layer in range(self.layers - 1)
        ]
        h0, c0 = (None, None) if state is None else state
        self._forward(self._sequence("x", x, self.I), self._state(("h0", "c0"), h0, c0))

    def _forward(self, x: Floats, initial: tuple[Floats, Floats]) -> None:
        self.inputs: list[Floats] = []
        self.entering: list[tuple[Floats, Floats]] = []
        self.h, self.c = np.zeros_like(initial[0]), np.zeros_like(initial[1])
        for layer in range(self.layers):
            self.inputs.append(x * self.masks[layer - 1] if layer else x)
            halves = [self._zeros(self.P) for _ in range(self.D)]
            for direction, y in enumerate(halves):
                k = layer * self.D + direction
                self.entering.append((self._zeros(self.P), self._zeros(self.C)))
                start, end = (initial[0][k], initial[1][k]), (self.h[k], self.c[k])
                self.loops.forward(*self._arguments(k), start, y, end, self.entering[k])
            x = np.concatenate(halves, axis=2)
        self.y = self._swapped(x)

    def backward(
        self, grad_y: ArrayLike | None, grad_h: ArrayLike | None, grad_c: ArrayLike | None
    ) -> Gradients:
        dy = self._sequence("grad_y", grad_y, self.D * self.P)
        dh, dc = self._state(("grad_h", "grad_c"), grad_h, grad_c)
        dh0, dc0 = np.zeros_like(dh), np.zeros_like(dc)
        dw = [tuple(np.zeros_like(array) for array in w) for w in self.w]
        for layer in reversed(range(self.layers)):
            dx = np.zeros_like(self.inputs[layer])
            for direction, half in enumerate(np.split(dy, self.D, axis=2)):
                k = layer * self.D + direction
                given = (self.entering[k], half.copy(), (dh[k], dc[k]))
                self.loops.backward(*self._arguments(k), *given, dx, (dh0[k], dc0[k]), dw[k])
            dy = dx * self.masks[layer - 1] if layer else dx
        weights = {name: dw[k][field] for name, (k, field) in self.places.items()}
        return Gradients(self._swapped(dy), dh0, dc0 if self.is_lstm else None, weights)

    def _arguments(self, k: int) -> tuple[Any, ...]:
        """What both passes take first, for row k of the state."""
        layer, direction = divmod(k, self.D)
        return self.w[k], self.inputs[layer], self.lengths, self.resets, direction == 1

    def _read_weights(self, weights: Mapping[str, ArrayLike]) -> None:
        first = [np.shape(weights.get(name, ())) for name in ("weight_ih_l0", "weight_hh_l0")]
        if any(len(shape) != 2 for shape in first):
            raise ValueError(f"weights needs 2-D weight_ih_l0 and weight_hh_l0, got {[*weights]}")
        G = 4 if self.is_lstm else 3
        H, self.I = first[0][0] // G, first[0][1]
        bias, projected = "bias_ih_l0" in weights, self.is_lstm and "weight_hr_l0" in weights
        self.P, self.C = first[1][1] if projected else H, H if self.is_lstm else 0
        self.D = 2 if "weight_ih_l0_reverse" in weights else 1
        self.layers = 1
        while f"weight_ih_l{self.layers}" in weights:
            self.layers += 1

        self.w: list[tuple[Floats, ...]] = []
        self.places: dict[str, tuple[int, int]] = {}
        for k in range(self.layers * self.D):
            layer, direction = divmod(k, self.D)
            width = self.D * self.P if layer else self.I
            shapes = [(G * H, width), (G * H, self.P), (G * H,), (G * H,), (self.P * projected, H)]
            arrays = []
            for field, present in enumerate((True, True, bias, bias, projected)):
                name = f"{_FIELDS[field]}_l{layer}" + "_reverse" * direction
                if present:
                    self.places[name] = k, field
                value = weights.get(name) if present else None
                arrays.append(checked(name, value, shapes[field], self.dtype))
            self.w.append(tuple(arrays))
        if set(weights) != set(self.places):
            raise ValueError(f"weights must have the names {[*self.places]}, got {[*weights]}")

    def _zeros(self, width: int) -> Floats:
        return np.zeros((self.T, self.B, width), self.dtype)

    def _swapped(self, array: NDArray[Any]) -> NDArray[Any]:
        """From the caller's order of T and B to time-major, or back."""
        return array.swapaxes(0, 1).copy() if self.batch_first else array

    def _sequence(self, name: str, value: ArrayLike | None, width: int) -> Floats:
        return self._swapped(checked(name, value, (*self.leading, width), self.dtype))

    def _state(
        self, names: tuple[str, str], h: ArrayLike | None, c: ArrayLike | None
    ) -> tuple[Floats, Floats]:
        rows = (self.layers * self.D, self.B)
        return (
            checked(names[0], h, (*rows, self.P), self.dtype),
            checked(names[1], c, (*rows, self.C), self.dtype),
        )
