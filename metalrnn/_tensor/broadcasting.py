"""Brings tensors to one shape. Only here are two sizes compared."""

from collections.abc import Sequence
from typing import NamedTuple

from metalrnn._tensor.core import Tensor
from metalrnn._tensor.dim import Dim, Shape, Size, described, is_one, is_static
from metalrnn.backend.layout import Layout


class Frame(NamedTuple):
    """A shape, and the room that each of its axes takes."""

    shape: Shape
    room: tuple[int, ...]

    def part(self, axes: slice) -> "Frame":
        return Frame(self.shape[axes], self.room[axes])

    def then(self, *others: "Frame") -> "Frame":
        frames = (self, *others)
        return Frame(sum((f.shape for f in frames), ()), sum((f.room for f in frames), ()))


def frame_of(x: Tensor) -> Frame:
    return Frame(x._shape, x._layout.shape)


def common(frames: Sequence[Frame]) -> Frame:
    """The frame that all broadcast to. Among equal sizes a `Dim` wins, and the least room does."""
    if all(_is_same(frames[0], frame) for frame in frames[1:]):
        return frames[0]
    ndim = max(len(frame.shape) for frame in frames)
    shape: list[Size] = [1] * ndim
    room = [1] * ndim
    origins = [frames[0]] * ndim
    for frame in frames:
        for axis, (size, extent) in enumerate(zip(*frame, strict=True), ndim - len(frame.shape)):
            if is_one(shape[axis]):
                shape[axis], room[axis], origins[axis] = size, extent, frame
            elif not is_one(size):
                if size != shape[axis]:
                    raise mismatch("cannot broadcast", origins[axis].shape, frame.shape)
                shape[axis] = shape[axis] if isinstance(shape[axis], Dim) else size
                room[axis] = min(room[axis], extent)
    return Frame(tuple(shape), tuple(room))


def equal(first: Frame, second: Frame) -> Frame | None:
    """The common frame of two whose sizes are equal without broadcasting, or else None."""
    if len(first.shape) != len(second.shape) or first.shape != second.shape:
        return None
    pairs = zip(first.shape, second.shape, strict=True)
    shape = tuple(a if isinstance(a, Dim) else b for a, b in pairs)
    return Frame(shape, tuple(map(min, first.room, second.room)))


def fitting(source: Frame, target: Frame) -> Frame:
    """The target frame, cut down to the source's room. The source must broadcast to it."""
    new = len(target.shape) - len(source.shape)
    room = list(target.room)
    for axis, (size, extent) in enumerate(zip(*source, strict=True), new):
        if axis < 0 or not (is_one(size) or size == target.shape[axis]):
            raise mismatch("cannot broadcast the first to the second", source.shape, target.shape)
        if not is_one(size):
            room[axis] = min(room[axis], extent)
    return Frame(target.shape, tuple(room))


def framed(x: Tensor, frame: Frame) -> Tensor:
    """A view of x in a frame that `common`, `equal` or `fitting` has made from x's own frame."""
    if _is_same(frame_of(x), frame):
        return x
    new = len(frame.shape) - x.ndim
    strides = [0] * new
    for size, stride, target in zip(x._shape, x.strides, frame.shape[new:], strict=True):
        strides.append(0 if is_one(size) and not is_one(target) else stride)
    return x._with(Layout(frame.room, tuple(strides), x._layout.offset), frame.shape)


def _is_same(first: Frame, second: Frame) -> bool:
    """A shortcut for the commonest case. It reads no size back."""
    if first.room != second.room:
        return False
    return first.shape is second.shape or is_static(first.shape + second.shape)


def mismatch(problem: str, first: Shape, second: Shape) -> ValueError:
    return ValueError(f"{problem}: got shape {described(first)} and shape {described(second)}")
