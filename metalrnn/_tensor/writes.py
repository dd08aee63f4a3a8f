"""Writes into views. A source that overlaps its destination acts as if it were copied first."""

from typing import Any

import numpy as np

from metalrnn._tensor import arguments, broadcasting, creation, elementwise, padding, views
from metalrnn._tensor.broadcasting import frame_of, framed
from metalrnn._tensor.core import Tensor
from metalrnn._tensor.dim import is_one, is_static
from metalrnn.backend.arrays import DType
from metalrnn.backend.ops import Operation


def assign(destination: Tensor, value: Any) -> None:
    """destination[...] = value, casting as NumPy's assignment does."""
    require_writable(destination)
    device = destination._storage.device
    if isinstance(value, creation.SCALARS) and is_plain(destination):
        device.fill(destination._array, arguments.scalar(value, destination.dtype))
        return
    source = as_source(destination, value, destination.ndim)
    frame = broadcasting.fitting(frame_of(source), frame_of(destination))
    destination = framed(destination, frame)
    if _is_same_view(destination, source):  # Python ends `t[view] += u` with such an assignment
        return
    if is_plain(destination):
        device.copy(destination._array, framed(apart(source, destination), frame)._array)
        return
    source = creation.astype(source, destination.dtype, copy=False)
    source = framed(apart(source, destination), frame)
    if destination._shifts:
        table, positions = padding.whole_storage(destination), padding.addresses(destination)
        arrays = table._array, padding.flat(positions)._array, padding.flat(source)._array
        device.ops.scatter(*arrays, "distinct")
    else:  # one view's padding may be another's real elements
        real = padding.real(frame)
        assert real is not None
        array = destination._array
        device.ops.elementwise("where", array, framed(real, frame)._array, source._array, array)


def update(operation: Operation, destination: Tensor, value: Any) -> None:
    """destination = operation(destination, value), in place."""
    require_writable(destination)
    dtype, (_, operand) = elementwise.typed(operation, (destination, value))
    require_castable(dtype, destination.dtype)
    if isinstance(operand, Tensor):
        frame = broadcasting.fitting(frame_of(operand), frame_of(destination))
        if not _is_same_view(destination, operand):
            operand = apart(operand, destination)
        destination, operand = framed(destination, frame), framed(operand, frame)
    if dtype == destination.dtype and is_plain(destination):
        array = destination._array
        other = operand._array if isinstance(operand, Tensor) else operand
        destination._storage.device.ops.elementwise(operation, array, array, other)
    else:
        assign(destination, elementwise.computed(operation, dtype, destination, operand))


def replace(destination: Tensor, result: Tensor) -> None:
    """Finish an in-place operator, such as `@=`, whose result had to go to new memory first."""
    require_castable(result.dtype, destination.dtype)
    if broadcasting.equal(frame_of(destination), frame_of(result)) is None:
        problem = "the result does not fit in place"
        raise broadcasting.mismatch(problem, destination.shape, result.shape)
    assign(destination, result)


def as_source(destination: Tensor, value: Any, ndim: int) -> Tensor:
    """A value on the destination's device, without its leading axes of size 1 beyond `ndim`."""
    source = creation.on(destination._storage.device, value, destination.dtype)
    while source.ndim > ndim and is_one(source._shape[0]):
        source = views.indexed(source, (0,))
    return source


def apart(source: Tensor, destination: Tensor) -> Tensor:
    """The source, or a copy of it if a write to the destination could change it."""
    if source._shifts:
        return padding.resolved(source)
    written = padding.whole_storage(destination) if destination._shifts else destination
    overlaps = source._storage.device.ops.may_overlap(source._array, written._array)
    return source.copy() if overlaps else source


def is_plain(x: Tensor) -> bool:
    """Whether a kernel may write all of x's room."""
    return not x._shifts and is_static(x._shape)


def require_writable(x: Tensor) -> None:
    if not x._storage.writable:
        raise ValueError("the destination shares read-only memory: write to a copy")
    if x._layout.size and x._layout.overlaps_itself():
        raise ValueError(
            f"the destination overlaps itself: shape {x._shape} with strides {x.strides} names "
            "an element twice. Write to a copy, or sum with index_add"
        )


def require_castable(result: DType, destination: DType) -> None:
    if not np.can_cast(result, destination, "same_kind"):
        raise TypeError(f"cannot store a result of {result} in place in a tensor of {destination}")


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    return a._storage is b._storage and a._layout == b._layout and not (a._shifts or b._shifts)
