"""Carries a call's arrays to a device, and its results back as NumPy arrays or as tensors."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from metalrnn import _checks
from metalrnn._tensor import Tensor, creation, indexing, padding
from metalrnn._tensor.dim import Dim, Shape, Size, bound, described, is_static
from metalrnn._tensor.views import broadcast_to
from metalrnn.backend.arrays import Array, DType
from metalrnn.backend.axes import steps_and_rows
from metalrnn.backend.layout import contiguous
from metalrnn.backend.protocol import Device

# What users pass and get back.
Operand: TypeAlias = Any

_INT32 = np.dtype(np.int32)


def floats(name: str, value: Any) -> Operand:
    """The argument as something with a `shape` and a floating-point `dtype`."""
    if type(value) is np.ndarray and value.dtype.kind == "f":
        return value
    if isinstance(value, Tensor):
        return _of_kind(name, value, "f", "floats")
    return _checks.floats(name, value)


def shaped(name: str, value: Operand, shape: Shape, axes: str) -> Operand:
    """The argument, which must have this shape. A tensor takes on the shape's `Dim`s."""
    if not isinstance(value, Tensor) and is_static(shape):
        _checks.shape(name, value.shape, shape, axes)
        return value
    device = creation.common_device((value, *shape))
    if value.ndim != len(shape) or value.shape != shape:
        raise ValueError(
            f"{name} must have shape {described(shape)}, that is {axes}; "
            f"got {described(value.shape)}"
        )
    return padding.to_bounds(creation.on(device, value), shape)


def resident_device(operands: Mapping[str, Any]) -> Device | None:
    """The device that the named arguments already live on. None for host data."""
    tensors = {name: x for name, x in operands.items() if isinstance(x, Tensor)}
    if tensors and len({x.device for x in tensors.values()}) > 1:
        places = ", ".join(f"{name} on {x.device!r}" for name, x in tensors.items())
        raise ValueError(f"expected tensors on one device, got {places}")
    return creation.device_of(tensors.values()) if tensors else None


def _of_kind(name: str, value: Tensor, kinds: str, expected: str) -> Tensor:
    if value.dtype.kind not in kinds:
        raise TypeError(f"{name} must be an array of {expected}, got dtype {value.dtype}")
    return value


class HostOperands:
    """NumPy in, NumPy out."""

    def __init__(self, device: Device, dtype: DType) -> None:
        self.device = device
        self.dtype = dtype
        self.borrows = device.name == "cpu"  # whether it reads NumPy arrays where they are

    def take(self, value: Operand, keep: bool = False) -> Array:
        """An argument on the device. `keep` makes it safe from the caller's writes."""
        if value is None:
            return None
        return (self.device.upload if keep else self.device.borrow)(value, self.dtype)

    def take_rows(self, value: Operand) -> Array:
        """An argument (..., F) as (N, F) on the device."""
        return None if value is None else self.take(value.reshape(-1, value.shape[-1]))

    def boundaries(self, lengths: Any, resets: Any, x: Shape, axes: str) -> tuple[Array, Array]:
        """Check both arguments against the shape of x, and copy them to the device."""
        if lengths is not None:
            lengths = _checks.lengths(lengths, *steps_and_rows(axes, x), batched="B" in axes)
            lengths = self.device.borrow(lengths, lengths.dtype)
        if resets is not None:
            resets = _checks.resets(resets, tuple(map(bound, x[:-1])))
            resets = self.device.upload(resets, resets.dtype)
        return lengths, resets

    def give(self, outputs: list[Array], shapes: list[Shape], axes: str) -> list[Operand]:
        """A program's first outputs, as the results of those shapes. The first is a sequence."""
        results = outputs[: len(shapes)]
        return results if self.borrows else [*map(self.device.download, results)]

    def give_reshaped(self, array: Array, shape: tuple[Any, ...]) -> Operand:
        """A new contiguous array with as many elements, as the result of that shape."""
        return self.device.download(array).reshape(shape)


class TensorOperands(HostOperands):
    """Tensors are read in place, and the results are tensors. Host data goes to their device.

    Devices see each bounded axis at its bound, and the lengths tell them what is padding.
    """

    def take(self, value: Operand, keep: bool = False) -> Array:
        if not isinstance(value, Tensor):
            return super().take(value, keep)
        array = padding.to_bounds(value, (*value.shape[:-1], int(value.shape[-1])))._array
        if keep or value.dtype != self.dtype:
            source, array = array, self.device.empty(array.shape, self.dtype)
            self.device.copy(array, source)
        return array

    def take_rows(self, value: Operand) -> Array:
        if not isinstance(value, Tensor):
            return super().take_rows(value)
        *leading, width = map(bound, value.shape)
        whole = padding.to_bounds(value, value.shape)
        return self.take(padding.with_room(whole, (math.prod(leading), width)))

    def boundaries(self, lengths: Any, resets: Any, x: Shape, axes: str) -> tuple[Array, Array]:
        if resets is not None:
            if isinstance(resets, Tensor):
                resets = _of_kind("resets", resets, "b", "booleans")
            else:
                resets = _checks.array("resets", resets, "b", "booleans")
            resets = shaped("resets", resets, x[:-1], "the input's without its last axis")
            resets = creation.on(self.device, resets).copy()._array
        lengths = self._lengths(lengths, *steps_and_rows(axes, x), "B" in axes)
        return (None if lengths is None else creation.converted(lengths, _INT32)._array, resets)

    def _lengths(self, given: Any, T: Size, B: Size, batched: bool) -> Tensor | None:
        """The number of steps of each row, which is 0 for a row of padding. None if all have T."""
        if given is None:
            if is_static((T, B)):
                return None
            return padding.padded_with(0, broadcast_to(creation.on(self.device, T), (B,)))
        if isinstance(given, Tensor):
            lengths = _of_kind("lengths", given, "iu", "integers")
            lengths = lengths if batched or lengths.ndim else lengths[None]
        else:
            lengths = creation.on(self.device, _checks.lengths(given, bound(T), int(B), batched))
        lengths = shaped("lengths", lengths, (B,), "one for each row of the batch")
        if isinstance(given, Tensor) or isinstance(T, Dim):
            lengths, _ = indexing.located(lengths, T, "length")
        return padding.padded_with(0, lengths)

    def give(self, outputs: list[Array], shapes: list[Shape], axes: str) -> list[Operand]:
        def adopted(array: Array, shape: Shape, swapped: bool) -> Tensor:
            if not swapped:
                return creation.adopted(self.device, array, shape)
            B, T, F = shape
            whole = creation.adopted(self.device, array.swapaxes(0, 1), (T, B, F))
            return whole._with(whole._layout.permuted((1, 0, 2)), shape)

        # Kernels write a sequence time-major.
        return [
            adopted(outputs[n], shape, not n and axes == "BTF") for n, shape in enumerate(shapes)
        ]

    def give_reshaped(self, array: Array, shape: tuple[Any, ...]) -> Operand:
        whole = self.device.view(array, contiguous(tuple(map(bound, shape))))
        return creation.adopted(self.device, whole, shape)


def operands_for(device: Device, dtype: DType, resident: bool) -> HostOperands:
    return (TensorOperands if resident else HostOperands)(device, dtype)
