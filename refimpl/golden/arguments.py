"""The golden reference's checks of its arguments, and its reading of a state dict.

They are its own on purpose. Were they shared with the product, a fault in them would be on both
sides of every comparison.
"""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from metalrnn.refimpl.golden.cell import Cell, Floats
from metalrnn.refimpl.golden.time_loops import Weights


def checked(name: str, value: ArrayLike | None, shape: tuple[int, ...], dtype: DTypeLike) -> Floats:
    """A contiguous copy of the right shape, or zeros for None. The loops check no bounds."""
    if _has_masked_elements(value):
        raise ValueError(
            f"{name} must have a value everywhere, got a masked array with masked elements; "
            f"fill them first, as in np.ma.filled({name}, 0)"
        )
    array = np.zeros(shape, dtype) if value is None else np.array(value, dtype, order="C")
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    return array


def _has_masked_elements(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_masked_elements, value))
    return isinstance(value, np.ma.MaskedArray) and bool(np.ma.is_masked(value))


class Stack:
    """The sizes and the weights that a state dict with torch's names describes."""

    def __init__(self, cell: Cell, weights: Mapping[str, ArrayLike], dtype: DTypeLike) -> None:
        first = [np.shape(weights.get(name, ())) for name in ("weight_ih_l0", "weight_hh_l0")]
        if any(len(shape) != 2 for shape in first):
            raise ValueError(f"weights needs 2-D weight_ih_l0 and weight_hh_l0, got {[*weights]}")
        bias, projected = "bias_ih_l0" in weights, cell.may_project and "weight_hr_l0" in weights
        self.H, self.I = first[0][0] // cell.gates, first[0][1]
        self.P = first[1][1] if projected else self.H
        self.D = 2 if "weight_ih_l0_reverse" in weights else 1
        self.layers = 1
        while f"weight_ih_l{self.layers}" in weights:
            self.layers += 1
        self._fields = ["weight_ih", "weight_hh"]
        self._fields += ["bias_ih", "bias_hh"] * bias + ["weight_hr"] * projected

        self.weights: list[Weights] = []  # for each row of the state: by layer, then direction
        R = cell.gates * self.H
        for k in range(self.layers * self.D):
            width = self.I if k < self.D else self.D * self.P
            shapes = [(R, width), (R, self.P), (R,), (R,), (self.P * projected, self.H)]
            names = [self._name(field, k) for field in Weights._fields]
            arrays = (
                checked(name, weights.get(name) if field in self._fields else None, shape, dtype)
                for field, name, shape in zip(Weights._fields, names, shapes, strict=True)
            )
            self.weights.append(Weights(*arrays))
        expected = [name for name, _ in self.named(self.weights)]
        if set(weights) != set(expected):
            raise ValueError(f"weights must have the names {expected}, got {[*weights]}")

    def named(self, rows: list[Weights]) -> Iterator[tuple[str, Floats]]:
        """The weights, or their gradients, as the items of a state dict."""
        for k, w in enumerate(rows):
            for field in self._fields:
                yield self._name(field, k), getattr(w, field)

    def _name(self, field: str, k: int) -> str:
        layer, direction = divmod(k, self.D)
        return f"{field}_l{layer}" + "_reverse" * direction
