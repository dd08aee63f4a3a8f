"""Address arithmetic: which elements of a storage a view names. The shaders' half is layout.h."""

import math
import operator
from collections.abc import Sequence
from types import EllipsisType
from typing import NamedTuple, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import NDArray

MAX_AXES = 8

BasicIndex: TypeAlias = SupportsIndex | slice | EllipsisType | None


class Layout(NamedTuple):
    """Element (i, j, ...) is at `offset + i * strides[0] + j * strides[1] + ...`, in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements lie side by side in row-major order, at whatever offset."""
        expected = 1
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if size != 1 and stride != expected:
                return 0 in self.shape
            expected *= size
        return True

    def span(self) -> tuple[int, int]:
        """The lowest address and one past the highest. They are equal for an empty view."""
        if 0 in self.shape:
            return self.offset, self.offset
        reach = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low = sum(r for r in reach if r < 0)
        return self.offset + low, self.offset + sum(reach) - low + 1

    def permuted(self, axes: Sequence[int]) -> "Layout":
        shape = tuple(self.shape[axis] for axis in axes)
        return Layout(shape, tuple(self.strides[axis] for axis in axes), self.offset)

    def broadcast(self, shape: tuple[int, ...]) -> "Layout":
        """The view repeated along new leading axes, and along its axes of size 1."""
        new = len(shape) - len(self.shape)
        axes = zip(self.shape, self.strides, shape[new:], strict=True)
        strides = (0,) * new + tuple(stride if old == size else 0 for old, stride, size in axes)
        return Layout(shape, strides, self.offset)

    def reshaped(self, shape: tuple[int, ...]) -> "Layout | None":
        """The same elements in row-major order under another shape, if strides can say that."""
        if self.size <= 1:
            return contiguous(shape, self.offset)
        (runs,) = merged([self], keep_order=True)
        pending = list(zip(runs.shape, runs.strides, strict=True))
        strides, left, stride = [], 1, 1
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, stride = pending.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return Layout(shape, tuple(reversed(strides)), self.offset)

    def addresses(self) -> NDArray[np.int64]:
        """The address of every element."""
        result = np.array(self.offset, np.int64)
        for size, stride in zip(self.shape, self.strides, strict=True):
            result = result[..., None] + np.arange(size) * stride
        return result

    def overlaps_itself(self) -> bool:
        """Whether two elements share an address."""
        reach = 0
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride <= reach:  # the axes interleave, or worse: count to find out
                low, high = self.span()
                return self.size > high - low or np.unique(self.addresses()).size < self.size
            reach += (size - 1) * stride
        return False

    def indexed(self, key: BasicIndex | tuple[BasicIndex, ...]) -> "Layout":
        """The view that NumPy's basic indexing gives."""
        shape: list[int] = []
        strides: list[int] = []
        offset, axis = self.offset, 0
        for item in spelled_out(key, len(self.shape)):
            if item is None:
                shape.append(1)
                strides.append(0)
                continue
            size, stride = self.shape[axis], self.strides[axis]
            if isinstance(item, slice):
                picked = range(size)[item]
                shape.append(len(picked))
                # A step that is never taken may be too large for a shader's 32 bits.
                strides.append(stride * picked.step if len(picked) > 1 else stride)
                offset += stride * picked.start if picked else 0
            else:
                index = operator.index(item)
                if not -size <= index < size:
                    raise IndexError(
                        f"index {index} is out of range for axis {axis} of size {size}"
                    )
                offset += stride * (index % size)
            axis += 1
        return Layout(tuple(shape), tuple(strides), offset)


def contiguous(shape: tuple[int, ...], offset: int = 0) -> Layout:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size or 1
    return Layout(shape, tuple(reversed(strides)), offset)


def merged(layouts: Sequence[Layout], keep_order: bool = False) -> list[Layout]:
    """Views of one shape, on the fewest axes (one at least) that pair up the same elements.

    Unless `keep_order` is set, the axes are first sorted to suit the first view's memory.
    """
    shape = layouts[0].shape
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    if not keep_order:
        axes.sort(key=lambda axis: -abs(layouts[0].strides[axis]))
    sizes: list[int] = []
    columns: list[list[int]] = []  # for each axis, every view's stride
    for axis in axes:
        size, strides = shape[axis], [layout.strides[axis] for layout in layouts]
        if sizes and columns[-1] == [stride * size for stride in strides]:
            size *= sizes.pop()
            columns.pop()
        sizes.append(size)
        columns.append(strides)
    if not sizes:
        return [Layout((1,), (0,), layout.offset) for layout in layouts]
    return [
        Layout(tuple(sizes), strides, layout.offset)
        for layout, strides in zip(layouts, zip(*columns, strict=True), strict=True)
    ]


def transposition(destination: Layout, source: Layout, unit: int = 1) -> list[int] | None:
    """For merged views that are dense along different axes, an order that puts those two last.

    The source's comes first. `unit` is the stride of a dense axis.
    """
    last = len(source.shape) - 1
    if destination.strides[last] != unit or abs(source.strides[last]) <= unit:
        return None
    if unit not in source.strides:
        return None
    dense = source.strides.index(unit)
    return [*range(dense), *range(dense + 1, last), dense, last]


def product_terms(a: Layout, b: Layout) -> tuple[Layout, Layout]:
    """Matrices (..., M, K) and (..., K, N) as the factors (..., M, N, K) of their product."""
    *batch, M, K = a.shape
    shape = (*batch, M, b.shape[-1], K)
    left = (*a.strides[:-1], 0, a.strides[-1])
    right = (*b.strides[:-2], 0, b.strides[-1], b.strides[-2])
    return Layout(shape, left, a.offset), Layout(shape, right, b.offset)


def lookup_views(direct: Layout, table: Layout, positions: Layout) -> list[Layout]:
    """For pairing `direct[j]` with `table[positions[j]]`: the three views in direct's shape.

    The table's view names its row 0, to which a kernel adds a position times the row stride.
    """
    rest = (0,) * (len(direct.shape) - 1)
    return [
        direct,
        Layout(direct.shape, (0, *table.strides[1:]), table.offset),
        Layout(direct.shape, (*positions.strides, *rest), positions.offset),
    ]


def spelled_out(
    key: BasicIndex | tuple[BasicIndex, ...], ndim: int
) -> list[SupportsIndex | slice | None]:
    """An index with its ellipsis, written or implied, replaced by whole slices."""
    items = key if isinstance(key, tuple) else (key,)
    used = sum(item is not None and item is not Ellipsis for item in items)
    ellipses = sum(item is Ellipsis for item in items)
    if used > ndim:
        raise IndexError(f"too many indices: got {used} for {ndim} axes")
    if ellipses > 1:
        raise IndexError(f"an index can have one ellipsis, got {ellipses}")
    result: list[SupportsIndex | slice | None] = []
    for item in items if ellipses else (*items, Ellipsis):
        if isinstance(item, EllipsisType):
            result += [slice(None)] * (ndim - used)
        else:
            result.append(item)
    return result
