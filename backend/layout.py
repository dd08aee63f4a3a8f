"""Address arithmetic: which elements of a storage a view names. The shaders' half is layout.h."""

import math
import operator
from collections.abc import Sequence
from types import EllipsisType
from typing import NamedTuple, SupportsIndex, TypeAlias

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
