"""Indexing by integer arrays and boolean masks: gathers and scatters."""

import functools
import math
import operator
from typing import Any, Literal, NamedTuple

import numpy as np

from metalrnn import _checks
from metalrnn._tensor import arguments, broadcasting, creation, padding, sizes, views, writes
from metalrnn._tensor.arguments import BOOL, INT64
from metalrnn._tensor.broadcasting import Frame, frame_of, framed
from metalrnn._tensor.core import Tensor
from metalrnn._tensor.dim import Dim, Size, bound, is_static
from metalrnn._tensor.elementwise import computed, where
from metalrnn.backend.ops import Check, range_error


class _Selection(NamedTuple):
    """An index with arrays in it, as rows of a table."""

    view: Tensor  # with the indexed axes first
    indexed: int  # the number of indexed axes
    positions: Tensor  # row-major over the room of the indexed axes; -1 for no row
    axis: int  # where the positions' axes go in the result
    in_range: list[Tensor]  # a () flag for each array of indices. Masks need none

    def frame(self) -> Frame:
        """The frame of the selected elements."""
        rest = frame_of(self.view).part(slice(self.indexed, None))
        before, after = rest.part(slice(self.axis)), rest.part(slice(self.axis, None))
        return before.then(frame_of(self.positions), after)

    def table(self, view: Tensor) -> Tensor:
        room = view._layout.shape
        return padding.with_room(view, (math.prod(room[: self.indexed]), *room[self.indexed :]))


def nonzero(x: Tensor) -> tuple[Tensor, ...]:
    """For each axis, the indices of the elements that are not zero. They share one new `Dim`."""
    if not creation.tensor(x).ndim:
        raise ValueError("x must have at least one axis, got shape ()")
    positions, indices = _compacted(x), []
    for room in x._layout.shape[:0:-1]:
        outer = computed("divide", INT64, positions, np.int64(max(room, 1)))
        indices.append(positions - outer * room)
        positions = outer
    return (positions, *reversed(indices))


def get(x: Tensor, key: Any) -> Tensor:
    items = _items(key)
    if not any(map(_is_array, items)):
        return views.indexed(x, items)
    selection, device = _select(x, items), x._storage.device
    result = creation.empty(device, *selection.frame(), x.dtype)
    positions, table = padding.flat(selection.positions), selection.table(selection.view)
    rest, axis = table._layout.shape[1:], selection.axis
    rows = padding.with_room(result, (*rest[:axis], *positions._layout.shape, *rest[axis:]))
    device.ops.gather(views.moved(rows, axis, 0)._array, table._array, positions._array)
    return result


def put(x: Tensor, key: Any, value: Any, adds: bool) -> None:
    items = _items(key)
    if not any(map(_is_array, items)):
        writes.assign(views.indexed(x, items), value)
        return
    selection = _select(x, items)
    writes.require_writable(selection.view)
    selection, values = _with_values(selection, value)
    view, positions = selection.view, selection.positions
    # If one index is out of range, every position becomes -1, so that nothing is written.
    flags = [f for f in (*selection.in_range, padding.real(frame_of(positions))) if f is not None]
    positions = padding.flat(where(functools.reduce(operator.and_, flags), positions, -1))
    mode: Literal["distinct", "set", "add"] = (
        "add" if adds else "set" if selection.in_range else "distinct"
    )
    table = selection.table(view if writes.is_plain(view) else view.copy())
    values = padding.with_room(values, (*positions._layout.shape, *table._layout.shape[1:]))
    x._storage.device.ops.scatter(table._array, positions._array, values._array, mode)
    if table._storage is not view._storage:
        changed = padding.with_room(table, view._layout.shape)
        writes.assign(view, changed._with(changed._layout, view._shape))


def located(indices: Tensor, size: Size, check: Check) -> tuple[Tensor, Tensor]:
    """`Ops.locate` on the real elements."""
    device, frame = indices._storage.device, frame_of(indices)
    real = padding.real(frame)
    flags = None if real is None else framed(real, frame)._array
    limit = size._size._array if isinstance(size, Dim) else np.int64(size)
    positions, in_range = device.ops.locate(indices._array, limit, flags, check)
    return creation.adopted(device, positions, frame.shape), creation.adopted(device, in_range, ())


def index_array(value: Any, kinds: str, error: type[Exception]) -> Any:
    """A tensor or a host array whose type is of one of NumPy's `kinds`."""
    _checks.unmasked("an index", value)
    array = value if isinstance(value, Tensor) else np.asarray(value)
    if not hasattr(value, "dtype") and not array.size:  # NumPy takes an empty list for floats
        array = np.asarray(value, np.int64)
    if array.dtype.kind not in kinds:
        expected = "integers or booleans" if "b" in kinds else "integers"
        got = f"dtype {array.dtype}" if array.ndim else repr(value)
        raise error(f"indices must be {expected}, got {got}")
    return array


def _items(key: Any) -> tuple[Any, ...]:
    return tuple(map(_item, key if isinstance(key, tuple) else (key,)))


def _item(item: Any) -> Any:
    is_basic = item is None or item is ... or isinstance(item, slice | int | np.integer)
    if is_basic and not isinstance(item, bool):
        return item
    return item._size if isinstance(item, Dim) else index_array(item, "biu", IndexError)


def _is_array(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray)


def _width(item: Any) -> int:
    """The axes that an item other than an ellipsis indexes."""
    if _is_array(item) and item.dtype == BOOL:
        return int(item.ndim)
    return item is not None and item is not ...


def _select(x: Tensor, items: tuple[Any, ...]) -> _Selection:
    creation.device_of((x, *items))
    basic: list[Any] = []  # the key, with whole slices for its arrays
    axes: list[int] = []  # the axes of `x[basic]` that the arrays index
    places: list[int] = []  # where the arrays and the integers stand in the key
    axis = first = 0
    for place, item in enumerate(items):
        if _is_array(item) or isinstance(item, int | np.integer):
            first = first if places else axis
            places.append(place)
        if _is_array(item):
            axes += range(axis, axis + _width(item))
            basic += [slice(None)] * _width(item)
            axis += _width(item)
        else:
            basic.append(item)
            is_kept = item is None or isinstance(item, slice)
            axis += x.ndim - sum(map(_width, items)) if item is ... else is_kept
    view = views.indexed(x, tuple(basic))
    view = views.permute_dims(view, axes + [i for i in range(view.ndim) if i not in axes])
    # NumPy's rule: indices that stand together keep their place, and others go first.
    together = places[-1] - places[0] == len(places) - 1
    return _rows(view, list(filter(_is_array, items)), first if together else 0)


def _rows(view: Tensor, arrays: list[Any], result_axis: int) -> _Selection:
    """Combine index arrays for the leading axes into one array of positions."""
    combined, in_range, axis = None, [], 0
    for array in arrays:
        end = axis + _width(array)
        if array.dtype == BOOL:
            view, positions = _masked(view, axis, creation.on(view._storage.device, array))
        else:
            size = view._shape[axis]
            positions, flag = located(_on_device(view, array, size), size, "index")
            in_range.append(flag)
        if combined is not None:
            both = combined * math.prod(view._layout.shape[axis:end]) + positions
            positions = where((combined < 0) | (positions < 0), -1, both)
        combined, axis = positions, end
    assert combined is not None
    return _Selection(view, axis, combined, result_axis, in_range)


def _on_device(x: Tensor, indices: Any, size: Size) -> Tensor:
    """Indices as an int64 tensor. Host indices past the bound are refused before they are sent."""
    if isinstance(indices, np.ndarray) and indices.size:
        for index in (int(indices.min()), int(indices.max())):
            if not -bound(size) <= index < bound(size):
                raise range_error("index", index, int(size))
    return creation.on(x._storage.device, indices, INT64)


def _masked(view: Tensor, axis: int, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The view with no more room than the mask, and the positions that the mask picks."""
    whole, end = frame_of(view), axis + mask.ndim
    covered = whole.part(slice(axis, end))
    frame = broadcasting.equal(covered, frame_of(mask))
    if frame is None:
        error = broadcasting.mismatch("a mask must match its axes", mask._shape, covered.shape)
        raise IndexError(*error.args) if is_static(mask._shape + covered.shape) else error
    narrow = whole.part(slice(axis)).then(frame, whole.part(slice(end, None)))
    return framed(view, narrow), _compacted(framed(mask, frame))


def _compacted(mask: Tensor) -> Tensor:
    """The positions of the real elements that are not zero, counted row-major over the room."""
    device = mask._storage.device
    positions, found = device.ops.nonzero(padding.padded_with(0, mask)._array)
    size = creation.adopted(device, found, ())
    dim = Dim(device, bound(sizes.product(mask._shape)), lambda: size)
    return creation.adopted(device, positions, (dim,))


def _with_values(selection: _Selection, value: Any) -> tuple[_Selection, Tensor]:
    """The selection and the values with equal room, and the positions' axes first in the values."""
    view, start, count = selection.view, selection.axis, selection.positions.ndim
    whole = selection.frame()
    source = writes.as_source(view, value, len(whole.shape))
    frame = broadcasting.fitting(frame_of(source), whole)
    source = writes.apart(creation.astype(source, view.dtype, copy=False), view)
    order = [*range(start, start + count), *range(start), *range(start + count, len(whole.shape))]
    values = views.permute_dims(framed(source, frame), order)
    leading, rest = frame_of(values).part(slice(count)), frame_of(values).part(slice(count, None))
    view = framed(view, frame_of(view).part(slice(selection.indexed)).then(rest))
    return selection._replace(view=view, positions=framed(selection.positions, leading)), values


def index_add(x: Tensor, indices: Any, values: Any, axis: int = 0) -> Tensor:
    """Add values to x at these indices of an axis, in place, and return x: the reverse of `take`.

    Values for one index are added in their order. With a bad index, nothing is written.
    """
    key = along_axis(creation.tensor(x), indices, axis)
    _, given = creation.together((x, values), weak=creation.SCALARS)
    writes.require_castable(np.result_type(x.dtype, getattr(given, "dtype", given)), x.dtype)
    put(x, key, given, adds=True)
    return x


def along_axis(x: Tensor, indices: Any, axis: int) -> tuple[Any, ...]:
    """The key that applies integer indices to one axis."""
    return (*[slice(None)] * arguments.axis(axis, x.ndim), index_array(indices, "iu", TypeError))
