"""Tells real elements from padding, on the device."""

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from metalrnn._tensor import creation
from metalrnn._tensor.broadcasting import Frame, frame_of, framed
from metalrnn._tensor.core import Tensor
from metalrnn._tensor.dim import Dim, Shape, bound
from metalrnn._tensor.elementwise import where
from metalrnn.backend.layout import Layout, contiguous
from metalrnn.backend.protocol import Device


def along(x: Tensor, frame: Frame, axis: int) -> Tensor:
    """A contiguous static vector as one axis of a frame, for broadcasting over the others."""
    after = (1,) * (len(frame.shape) - axis - 1)
    return x._with(contiguous((frame.room[axis], *after)), (frame.shape[axis], *after))


def counting(device: Device, frame: Frame, axis: int) -> Tensor:
    """Each element's index on one axis."""
    return along(creation.from_host(device, np.arange(frame.room[axis])), frame, axis)


def real(frame: Frame, axes: Iterable[int] | None = None) -> Tensor | None:
    """Flags that broadcast to the frame: false in the padding of these axes, if they have any."""
    chosen = range(len(frame.shape)) if axes is None else axes
    flags = [
        along(_flags(dim), frame, axis)
        for axis in chosen
        if isinstance(dim := frame.shape[axis], Dim)
    ]
    return functools.reduce(operator.and_, flags) if flags else None


def padded_with(value: Any, x: Tensor, axes: Iterable[int] | None = None) -> Tensor:
    """x, with a value in the padding of these axes."""
    flags = real(frame_of(x), axes)
    return x if flags is None else where(flags, x, x.dtype.type(value))


def resolved(x: Tensor) -> Tensor:
    """x with a plain layout: a shifted view is gathered, and any other is itself."""
    if not x._shifts:
        return x
    device = x._storage.device
    result = creation.empty(device, *frame_of(x), x.dtype)
    device.ops.gather(flat(result)._array, whole_storage(x)._array, flat(addresses(x))._array)
    return result


def addresses(x: Tensor) -> Tensor:
    """Where each element of a shifted view is in its storage, or -1 if it is nowhere."""
    result = creation.from_host(x._storage.device, x._layout.addresses())
    result = result._with(result._layout, x._shape)
    found = real(frame_of(x))
    for shift in x._shifts:
        position = shift.position()
        result = result + position * shift.stride
        found = position >= 0 if found is None else found & (position >= 0)
    return where(found, result, -1)


def whole_storage(x: Tensor) -> Tensor:
    size = math.prod(x._storage.array.shape)
    return Tensor(x._storage, Layout((size,), (1,), 0), (size,))


def with_room(x: Tensor, room: tuple[int, ...]) -> Tensor:
    """All of x's elements, padding too, in another static shape: a view if strides allow it."""
    x = resolved(x)
    layout = x._layout.reshaped(room)
    return x.copy()._with(contiguous(room), room) if layout is None else x._with(layout, room)


def to_bounds(x: Tensor, shape: Shape) -> Tensor:
    """x under a shape of equal real sizes, with each axis padded out to its bound."""
    room = tuple(map(bound, shape))
    if room == x._layout.shape:
        return x._with(x._layout, shape)
    shared = Frame(shape, tuple(map(min, room, x._layout.shape)))
    x = x._with(x._layout._replace(shape=shared.room), shape)
    if shared.room == room:
        return x
    device = x._storage.device
    result = creation.empty(device, shape, room, x.dtype)
    device.fill(result._array, 0)
    device.copy(framed(result, shared)._array, x._array)
    return result


def flat(x: Tensor) -> Tensor:
    return with_room(x, (x._layout.size,))


def _flags(dim: Dim) -> Tensor:
    if dim._flags is None:
        dim._flags = creation.from_host(dim._device, np.arange(dim.bound)) < dim._size
    flags: Tensor = dim._flags
    return flags
