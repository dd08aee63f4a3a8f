"""Views. None launches or copies anything."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from metalrnn._tensor import arguments, broadcasting, creation, padding, sizes
from metalrnn._tensor.broadcasting import Frame
from metalrnn._tensor.core import Shift, Tensor
from metalrnn._tensor.dim import Dim, Size, bound, is_one, is_static
from metalrnn.backend.layout import BasicIndex, Layout, spelled_out


def permute_dims(x: Tensor, axes: Sequence[int]) -> Tensor:
    """A view whose axis i is x's axis `axes[i]`."""
    order = arguments.axes(arguments.items(axes), creation.tensor(x).ndim)
    if len(order) != x.ndim:
        raise ValueError(f"axes must name each of the {x.ndim} axes once, got {axes}")
    return x._with(x._layout.permuted(order), tuple(x._shape[axis] for axis in order))


def moved(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.ndim))
    order.insert(arguments.axis(destination, x.ndim), order.pop(arguments.axis(source, x.ndim)))
    return permute_dims(x, order)


def expand_dims(x: Tensor, axis: int | Sequence[int] = 0) -> Tensor:
    """A view with new axes of size 1, at these places of the result."""
    places = arguments.items(axis)
    ndim = creation.tensor(x).ndim + len(places)
    new = arguments.axes(places, ndim)
    return indexed(x, tuple(None if i in new else slice(None) for i in range(ndim)))


def squeeze(x: Tensor, axis: int | Sequence[int] | None = None) -> Tensor:
    """A view without these axes of static size 1, or without all such."""
    chosen = arguments.axes(axis, creation.tensor(x).ndim)
    ones = [i for i in chosen if is_one(x._shape[i])]
    if axis is not None and len(ones) < len(chosen):
        raise ValueError(f"only axes of static size 1 can go: got axis {axis} of shape {x._shape}")
    return indexed(x, tuple(0 if i in ones else slice(None) for i in range(x.ndim)))


def flip(x: Tensor, axis: int | Sequence[int] | None = None) -> Tensor:
    """A view with these axes reversed, or all."""
    chosen = arguments.axes(axis, creation.tensor(x).ndim)
    return indexed(x, tuple(slice(None, None, -1 if i in chosen else 1) for i in range(x.ndim)))


def broadcast_to(x: Tensor, shape: Any) -> Tensor:
    """A view that repeats x. The shape may hold `Dim`s."""
    wanted = arguments.shape(shape)
    creation.device_of((creation.tensor(x), *wanted))
    target = Frame(wanted, tuple(map(bound, wanted)))
    return broadcasting.framed(x, broadcasting.fitting(broadcasting.frame_of(x), target))


def as_strided(x: Tensor, shape: Any, strides: Sequence[int], offset: int | None = None) -> Tensor:
    """Any view of x's storage, in elements. The offset counts from its start, and defaults to x's.

    One that leaves the storage, or that shows the padding of a bounded size, is refused.
    """
    wanted = arguments.shape(shape)
    creation.device_of((creation.tensor(x), *wanted))
    steps = tuple(arguments.integer("strides", stride) for stride in arguments.items(strides))
    start = x.offset if offset is None else arguments.integer("offset", offset)
    if len(steps) != len(wanted):
        raise ValueError(f"strides must have one entry for each axis of {wanted}, got {steps}")
    layout = Layout(tuple(map(bound, wanted)), steps, start)
    (low, high), size = layout.span(), padding.whole_storage(x)._layout.size
    if low < 0 or high > size:
        raise ValueError(
            f"shape {wanted} with strides {steps} at offset {start} reaches elements {low} to "
            f"{high - 1}, outside a storage of {size}"
        )
    # A stride that is never taken may be too large for a shader's 32 bits.
    layout = layout._replace(strides=tuple(step if abs(step) <= size else 0 for step in steps))
    result = Tensor(x._storage, layout, wanted)
    if not is_static(x._storage.shape):
        _refuse_padding(result)
    return result


def _refuse_padding(view: Tensor) -> None:
    storage = view._storage
    real = np.zeros(storage.array.shape, bool)
    real[tuple(slice(int(size)) for size in storage.shape)] = True
    if not real.ravel()[view._pinned()._layout.addresses()].all():
        raise ValueError(
            f"shape {view._shape} with strides {view.strides} at offset {view.offset} reaches the "
            f"padding of a storage of shape {storage.shape}"
        )


def indexed(x: Tensor, key: tuple[BasicIndex, ...]) -> Tensor:
    """NumPy's basic indexing."""
    items: list[BasicIndex] = []
    shape: list[Size | None] = []  # None where the layout has the size
    axis = 0
    for item in spelled_out(key, x.ndim):
        size = None if item is None else x._shape[axis]
        if _is_prefix(item, size):
            assert isinstance(item, slice)
            creation.device_of((x, item.stop))
            size, item = item.stop, slice(item.stop.bound)
        elif isinstance(size, Dim):
            x, item, size = _on_bounded_axis(x, axis, item)
        else:
            size = None
        items.append(item)
        axis += item is not None
        if item is None or isinstance(item, slice):
            shape.append(size)
    layout = x._layout.indexed(tuple(items))
    pairs = zip(shape, layout.shape, strict=True)
    return x._with(layout, tuple(room if size is None else size for size, room in pairs))


def _is_prefix(item: Any, size: Size | None) -> bool:
    """Whether this is `:n`, for a `Dim` that surely fits the axis."""
    if not (isinstance(item, slice) and isinstance(item.stop, Dim)):
        return False
    fits = item.stop is size or (isinstance(size, int) and item.stop.bound <= size)
    return fits and item.start in (None, 0) and item.step in (None, 1)


def _on_bounded_axis(x: Tensor, axis: int, item: Any) -> tuple[Tensor, Any, Dim | None]:
    """For an index on a bounded axis: a view, the index for its layout, and the axis's new size."""
    dim, layout = x._shape[axis], x._layout
    assert isinstance(dim, Dim)
    room, stride = layout.shape[axis], layout.strides[axis]
    if not isinstance(item, slice):
        index = operator.index(item)
        if not -room <= index < room:
            raise IndexError(f"index {index} is out of range for axis {axis} of size {dim}")
        shift = Shift(functools.partial(_checked_position, dim, index), stride)
        return Tensor(x._storage, layout, x._shape, (*x._shifts, shift)), 0, None
    item = sizes.simplified(item, dim.bound)
    if item.step > 0 and (item.start or 0) >= 0:
        return x, item, sizes.sliced(dim, item)
    # The slice starts from the axis's real end, which only the device knows.
    shape, strides = list(layout.shape), list(layout.strides)
    shape[axis] = sizes.longest(item, room)
    strides[axis] *= item.step if shape[axis] > 1 else 1
    layout = Layout(tuple(shape), tuple(strides), layout.offset)
    shift = Shift(functools.cache(lambda: sizes.ends(item, dim._size)[0]), stride)
    shifted = Tensor(x._storage, layout, x._shape, (*x._shifts, shift))
    return shifted, slice(None), sizes.sliced(dim, item)


def _checked_position(dim: Dim, index: int) -> Tensor:
    device = dim._device
    indices = creation.from_host(device, index)._array
    position, _ = device.ops.locate(indices, dim._size._array, None, "index")
    return creation.adopted(device, position, ())
