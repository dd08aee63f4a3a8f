"""Finds a module's weights in a state dict of torch, Keras or MLX, and gives them as torch's."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metalrnn import _checks
from metalrnn._layers.conventions import CONVENTIONS
from metalrnn._layers.weights import CELL_NAMES, check_names, host_array, names_of
from metalrnn.backend.cell import Cell
from metalrnn.backend.spec import parameter_name

Arrays = dict[str, NDArray[Any]]

_KERAS_NAMES = ("kernel", "recurrent_kernel", "bias")
_KERAS_DIRECTIONS = ("forward_", "backward_")  # how the layers in a Bidirectional are named


def selected(cell: Cell, title: str, weights: Any, prefix: Any) -> Arrays:
    """The entries under `prefix`, with the names and the layout of torch's module."""
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, got a {type(prefix).__name__}")
    names = [name for name in names_of(weights) if isinstance(name, str)]
    chosen = _under(prefix, names)
    if "weight_ih" in chosen and "weight_ih_l0" not in chosen:
        chosen = {key + "_l0" * (key in CELL_NAMES): name for key, name in chosen.items()}
    if "weight_ih_l0" in chosen:
        return {key: host_array(name, weights[name]) for key, name in chosen.items()}

    mlx_input, mlx_recurrent, *_ = CONVENTIONS[cell].mlx_names
    if mlx_input in chosen:
        directions = [_from_mlx(cell, _Entries(title, weights, chosen))]
    elif paths := _keras_paths(chosen):
        directions = [
            _from_keras(cell, _Entries(title, weights, _under(prefix + p, names))) for p in paths
        ]
    else:
        pattern = rf"(.*)(weight_ih(_l0)?|recurrent_kernel(:0)?|{mlx_recurrent})"
        found = [match[1] for name in names if (match := re.fullmatch(pattern, name))]
        others = [other for other in found if other != prefix]
        hint = f"try a prefix from {others}" if others else f"its first names are {names[:8]}"
        raise ValueError(
            f"weights has no weight_ih_l0 or weight_ih (torch), kernel (Keras) or {mlx_input} "
            f"(MLX) under prefix {prefix!r}: {hint}"
        )
    return as_layer(directions)


def as_layer(directions: list[list[NDArray[Any]]]) -> Arrays:
    """The state dict of one layer, from each direction's two weights and any two biases."""
    return {
        parameter_name(field, 0, direction): array
        for direction, arrays in enumerate(directions)
        for field, array in zip(CELL_NAMES, arrays, strict=False)
    }


def _under(prefix: str, names: list[str]) -> dict[str, str]:
    """The names that have a prefix, by their remainders. TensorFlow ends its names in ":0"."""
    return {n.removeprefix(prefix).removesuffix(":0"): n for n in names if n.startswith(prefix)}


class _Entries:
    """One direction's arrays under their short names. Errors give their full names."""

    def __init__(self, title: str, weights: Mapping[str, Any], names: dict[str, str]) -> None:
        self._title, self._weights, self.names = title, weights, names

    def expect(self, keys: tuple[str, ...]) -> None:
        """The first two are needed, and the biases after them may be left out."""
        missing = [key for key in keys[:2] if key not in self.names]
        check_names(missing, [name for key, name in self.names.items() if key not in keys])

    def get(self, key: str) -> NDArray[Any]:
        return host_array(self.names[key], self._weights[self.names[key]])

    def size(self, key: str, axis: int) -> int:
        """One size of a matrix."""
        shape = self.get(key).shape
        if len(shape) != 2 or 0 in shape:
            raise ValueError(
                f"weights[{self.names[key]!r}] must be a non-empty matrix; got shape {shape}"
            )
        return int(shape[axis])

    def shaped(self, key: str, *shape: int) -> NDArray[Any]:
        """An array of that shape, which is zero if it was left out."""
        if key not in self.names:
            return np.zeros(shape, np.float32)
        array = self.get(key)
        _checks.shape(f"the {self._title}'s weights[{self.names[key]!r}]", array.shape, shape)
        return array


def _from_mlx(cell: Cell, entries: _Entries) -> list[NDArray[Any]]:
    entries.expect(keys := CONVENTIONS[cell].mlx_names)
    w_x, w_h, bias, *split_bias = keys
    H, I = entries.size(w_h, 1), entries.size(w_x, 1)
    rows, split_rows = cell.gates * H, cell.split_gates * H
    weight_hh, weight_ih = entries.shaped(w_h, rows, H), entries.shaped(w_x, rows, I)
    if len(entries.names) == 2:
        return [weight_ih, weight_hh]
    parts = [np.zeros(rows - split_rows), *(entries.shaped(key, split_rows) for key in split_bias)]
    return [weight_ih, weight_hh, entries.shaped(bias, rows), np.concatenate(parts)]


def _keras_paths(chosen: dict[str, str]) -> list[str]:
    """What precedes "kernel" in each direction's names. Empty if these are not one Keras layer."""
    if "kernel" in chosen or "recurrent_kernel" in chosen:
        return [""]
    paths = [
        key.removesuffix("recurrent_kernel") for key in chosen if key.endswith("/recurrent_kernel")
    ]
    ordered = [path for start in _KERAS_DIRECTIONS for path in paths if path.startswith(start)]
    is_pair = len(paths) == len(ordered) == 2 and all(
        map(str.startswith, ordered, _KERAS_DIRECTIONS)
    )
    if not is_pair:
        return []
    check_names([], [name for key, name in chosen.items() if not key.startswith(tuple(ordered))])
    return ordered


def _from_keras(cell: Cell, entries: _Entries) -> list[NDArray[Any]]:
    entries.expect(_KERAS_NAMES)
    H, I = entries.size("recurrent_kernel", 0), entries.size("kernel", 0)
    rows, conventions = cell.gates * H, CONVENTIONS[cell]
    weight_hh, weight_ih = (
        entries.shaped("recurrent_kernel", H, rows),
        entries.shaped("kernel", I, rows),
    )
    arrays = [weight_ih.T, weight_hh.T]
    if "bias" in entries.names and cell.split_gates:
        if entries.get("bias").shape == (rows,):
            raise ValueError(
                f"weights[{entries.names['bias']!r}] must have shape {(2, rows)}; got {(rows,)}, "
                "as from Keras's reset_after=False, which is a formula that metalrnn does not have"
            )
        arrays += list(entries.shaped("bias", 2, rows))
    elif "bias" in entries.names:
        arrays += [entries.shaped("bias", rows), np.zeros(rows)]
    return [conventions.in_our_order(array, conventions.keras_gates) for array in arrays]
