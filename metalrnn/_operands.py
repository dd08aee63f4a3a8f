"""Carries a call's arrays to a device, and its results back in the kind that they came in."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from metalrnn import _checks
from metalrnn.backend.protocol import Array, Device, DType, Steps

# What users pass and get back.
Operand: TypeAlias = Any


class Axes(NamedTuple):
    """How a call's arrays are laid out. Devices see them batched and time-major."""

    batched: bool
    batch_first: bool

    def sizes(self, shape: tuple[Any, ...]) -> tuple[Any, Any]:
        """T and B of a sequence."""
        if not self.batched:
            return shape[0], 1
        return (shape[1], shape[0]) if self.batch_first else (shape[0], shape[1])

    def sequence_in(self, array: Array) -> Array:
        return array.swapaxes(0, 1) if self.batched and self.batch_first else self.state_in(array)

    def sequence_out(self, array: Array) -> Array:
        return array.swapaxes(0, 1) if self.batched and self.batch_first else self.state_out(array)

    def state_in(self, array: Array) -> Array:
        return array if self.batched else array[:, None]

    def state_out(self, array: Array) -> Array:
        return array if self.batched else array[:, 0]


def floats(name: str, value: Any) -> Operand:
    """The argument as something with a `shape` and a floating-point `dtype`."""
    return _checks.floats(name, value)


def resident_device(operands: Mapping[str, Any]) -> Device | None:
    """The device that the named arguments already live on. None for host data."""
    return None


def bound(size: Any) -> int:
    """The room that an axis takes."""
    return int(size)


class HostOperands:
    """NumPy in, NumPy out."""

    def __init__(self, device: Device, dtype: DType) -> None:
        self.device = device
        self.dtype = dtype

    def take(self, value: Operand, view: Callable[[Array], Array], keep: bool = False) -> Array:
        """A view of an argument on the device. `keep` makes it safe from the caller's writes."""
        if value is None:
            return None
        carry = self.device.upload if keep else self.device.borrow
        return carry(view(value), self.dtype)

    def take_rows(self, value: Operand) -> Array:
        """An argument (..., F) as (N, F) on the device."""
        return self.take(value, lambda array: array.reshape(-1, array.shape[-1]))

    def steps(self, lengths: Any, resets: Any, x: Operand, axes: Axes) -> Steps:
        """Check both arguments against x, and copy them to the device."""
        if lengths is not None:
            lengths = _checks.lengths(lengths, *axes.sizes(x.shape), batched=axes.batched)
            lengths = self.device.borrow(lengths, lengths.dtype)
        if resets is not None:
            resets = _checks.resets(resets, x.shape[:-1])
            resets = self.device.upload(axes.sequence_in(resets), resets.dtype)
        return Steps(lengths, resets)

    def give(self, array: Array, view: Callable[[Array], Array], shape: tuple[Any, ...]) -> Operand:
        """A view of a new contiguous array, as the result of that shape."""
        return None if array is None else view(self.device.download(array))

    def give_reshaped(self, array: Array, shape: tuple[Any, ...]) -> Operand:
        """A new contiguous array with as many elements, as the result of that shape."""
        return self.device.download(array).reshape(shape)


def operands_for(device: Device, dtype: DType, resident: bool) -> HostOperands:
    return HostOperands(device, dtype)
