"""Functions that put elements in a new shape, and gather where no view can do that."""

import math
from collections.abc import Sequence
from typing import Any

from metalrnn._tensor import (
    arguments,
    broadcasting,
    creation,
    elementwise,
    indexing,
    padding,
    sizes,
    views,
)
from metalrnn._tensor.broadcasting import Frame, frame_of, framed
from metalrnn._tensor.core import Tensor
from metalrnn._tensor.dim import Dim, Shape, Size, bound, described, is_static
from metalrnn.backend.layout import contiguous


def take(x: Tensor, indices: Any, axis: int | None = None) -> Tensor:
    """The elements at these indices of an axis, or of the flattened x. Negative ones count back."""
    if axis is None:
        x, axis = reshape(x, -1), 0
    return indexing.get(x, indexing.along_axis(creation.tensor(x), indices, axis))


def concat(arrays: Sequence[Any], axis: int | None = 0) -> Tensor:
    """Tensors joined along an axis that they have, or flattened and joined."""
    parts = _parts(arrays)
    if axis is None:
        parts, axis = [reshape(part, -1) for part in parts], 0
    parts, axis = _alike(parts, arguments.axis(axis, parts[0].ndim)), axis % parts[0].ndim
    device, rest = parts[0]._storage.device, frame_of(parts[0]).part(slice(1, None))
    size = sizes.total(part._shape[0] for part in parts)
    joined = Frame((size,), (sum(part._layout.shape[0] for part in parts),))
    frame = rest.part(slice(axis)).then(joined, rest.part(slice(axis, None)))
    result = creation.empty(device, *frame, elementwise.promoted(device, parts))
    rows = views.moved(result, axis, 0)._array
    if isinstance(size, Dim):
        device.fill(rows, 0)
    start: Any = 0  # an int, which becomes a tensor after the first part of bounded size
    for part in parts:
        if isinstance(start, int):
            device.copy(rows[start : start + part._layout.shape[0]], part._array)
        else:
            places = padding.counting(device, frame_of(part).part(slice(1)), 0) + start
            values = creation.astype(part, result.dtype, copy=False)
            device.ops.scatter(rows, places._array, values._array, "distinct")
        start = start + sizes.value(part._shape[0])
    return result


def stack(arrays: Sequence[Any], axis: int = 0) -> Tensor:
    """Tensors of one shape, joined along a new axis."""
    parts = _parts(arrays)
    axis = arguments.axis(axis, parts[0].ndim + 1)
    for part in parts:
        if broadcasting.equal(frame_of(parts[0]), frame_of(part)) is None:
            raise broadcasting.mismatch("cannot stack", parts[0].shape, part.shape)
    return concat([views.expand_dims(part, axis) for part in parts], axis)


def _parts(arrays: Any) -> list[Tensor]:
    if not isinstance(arrays, list | tuple):
        raise TypeError(f"arrays must be a list or a tuple, got {type(arrays).__name__}")
    if not arrays:
        raise ValueError("arrays must hold at least one tensor, got none")
    return creation.together(arrays)


def _alike(parts: list[Tensor], axis: int) -> list[Tensor]:
    """Views of the parts with `axis` first, and with one common frame for their other axes."""

    def others(part: Tensor) -> Frame:
        return frame_of(part).part(slice(axis)).then(frame_of(part).part(slice(axis + 1, None)))

    shared = others(parts[0])
    for part in parts:
        frame = broadcasting.equal(shared, others(part)) if part.ndim == parts[0].ndim else None
        if frame is None:
            problem = f"cannot join along axis {axis}"
            raise broadcasting.mismatch(problem, parts[0].shape, part.shape)
        shared = frame
    turned = [views.moved(part, axis, 0) for part in parts]
    return [framed(part, frame_of(part).part(slice(1)).then(shared)) for part in turned]


def reshape(x: Tensor, shape: Any, *, copy: bool | None = None) -> Tensor:
    """The elements in row-major order under another shape, in which one size may be -1.

    It is a view if strides allow it. `copy=True` always copies, and `copy=False` never.
    """
    given = arguments.shape(shape, lowest=-1)
    creation.device_of((creation.tensor(x), *given))
    wanted = _completed(x._shape, given)
    room: tuple[int, ...] | None
    if sizes.identical(sizes.product(x._shape), sizes.product(wanted)):
        room = _matching_room(frame_of(x), wanted)
    else:  # only the real sizes can tell
        room = tuple(map(int, wanted))
        if math.prod(room) != math.prod(map(int, x._shape)):
            raise broadcasting.mismatch("cannot reshape", x._shape, given)
        x = x._pinned()
    layout = None if room is None or copy else x._layout.reshaped(room)
    if layout is not None:
        return x._with(layout, wanted)
    if copy is False:
        raise ValueError(f"shape {x._shape} with strides {x.strides} has no view of shape {wanted}")
    return _repacked(x, wanted) if room is None else x.copy()._with(contiguous(room), wanted)


def _completed(old: Shape, given: Shape) -> Shape:
    """The shape with its -1 worked out. It reads real sizes only if the factors do not tell."""
    known = [size for size in given if not sizes.identical(size, -1)]
    if len(known) == len(given):
        return given
    (static, dims), (known_static, known_dims) = sizes.factors(old), sizes.factors(known)
    if len(given) - len(known) > 1 or not known_static:
        raise ValueError(f"cannot work out the -1 in {given} for shape {described(old)}")
    left: list[Size] = list(dims)
    for dim in known_dims:
        same = [i for i, other in enumerate(left) if other is dim]
        if same:
            del left[same[0]]
    missing = sizes.product([static // known_static, *left])
    if not sizes.identical(sizes.product([missing, *known]), sizes.product(old)):
        missing = math.prod(map(int, old)) // max(math.prod(map(int, known)), 1)
    return tuple(missing if sizes.identical(size, -1) else size for size in given)


def _runs(shape: Shape) -> list[slice]:
    """The axes, cut into runs before each `Dim`. Flattened, a run has its padding at the end."""
    starts = [0, *(axis for axis, size in enumerate(shape) if isinstance(size, Dim)), len(shape)]
    return [slice(start, stop) for start, stop in zip(starts, starts[1:], strict=False)]


def _matching_room(old: Frame, wanted: Shape) -> tuple[int, ...] | None:
    """A room for `wanted` that leaves the padding where it is in `old`. None if there is none."""
    room = list(map(bound, wanted))
    if is_static(wanted) or 0 in room:
        return tuple(room)
    if len(_runs(old.shape)) != len(_runs(wanted)):
        return None
    for index, (before, after) in enumerate(zip(_runs(old.shape), _runs(wanted), strict=True)):
        if not sizes.identical(sizes.product(old.shape[before]), sizes.product(wanted[after])):
            return None
        if index:
            inner = math.prod(room[after][1:])
            room[after.start], spare = divmod(math.prod(old.room[before]), inner)
            if spare:
                return None
    return tuple(room)


def _repacked(x: Tensor, wanted: Shape) -> Tensor:
    """Reshape by two gathers: the real elements into one axis, and that axis into `wanted`."""
    device, frame = x._storage.device, Frame(wanted, tuple(map(bound, wanted)))
    real = padding.real(frame_of(x))
    assert real is not None
    elements = indexing.get(x, framed(real, frame_of(x)))
    places: Any = 0
    for axis, size in enumerate(wanted):
        places = places * sizes.value(size) + padding.counting(device, frame, axis)
    return indexing.get(elements, places)
