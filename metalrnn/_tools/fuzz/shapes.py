"""The shape that each operation should give, bounded sizes included."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np


class Bounded(NamedTuple):
    """The model of a `metalrnn.Dim`."""

    origin: int  # the step that made it, or the size that it was cut from
    bound: int
    real: int

    def __str__(self) -> str:
        return f"<={self.bound}"


Size: TypeAlias = int | Bounded
Shape: TypeAlias = tuple[Size, ...]


class Refusal(Exception):
    """The step is well formed, but its data must make the target raise `expected`."""

    def __init__(self, expected: type[Exception]) -> None:
        self.expected = expected


def real(size: Size) -> int:
    return size.real if isinstance(size, Bounded) else size


def capacity(size: Size) -> int:
    return size.bound if isinstance(size, Bounded) else size


def is_static(shape: Shape) -> bool:
    return all(isinstance(size, int) for size in shape)


def given(*inputs: Shape, shape: tuple[int, ...], **options: Any) -> Shape:
    return shape


def first(a: Shape, *others: Shape, **options: Any) -> Shape:
    return a


def scalar(*inputs: Shape) -> Shape:
    broadcast(*inputs)
    return ()


def broadcast(*inputs: Shape) -> Shape:
    columns = itertools.zip_longest(*map(reversed, inputs), fillvalue=1)
    return tuple(_agreed([s for s in sizes if s != 1] or [1]) for sizes in columns)[::-1]


def of_view(call: Callable[..., Any]) -> Callable[..., Shape]:
    """A view's shape rule: NumPy makes the view, with a distinct size for each bounded one."""

    def rule(a: Shape, **options: Any) -> Shape:
        unused = itertools.count(max((s for s in a if isinstance(s, int)), default=0) + 2)
        stand_ins = {size: next(unused) for size in a if isinstance(size, Bounded)}
        sizes = [stand_ins[size] if isinstance(size, Bounded) else size for size in a]
        view = call(np, np.broadcast_to(False, sizes), **options)
        originals = {number: size for size, number in stand_ins.items()}
        return tuple(originals.get(size, size) for size in view.shape)

    return rule


def sliced(a: Shape, axis: int, start: int, step: int) -> Shape:
    size = a[axis]
    bound, count = (len(range(start, whole, step)) for whole in (capacity(size), real(size)))
    cut = Bounded(size.origin, bound, count) if isinstance(size, Bounded) else count
    return (*a[:axis], cut, *a[axis + 1 :])


def reduced(a: Shape, axis: int | tuple[int, ...] | None = None, keepdims: bool = False) -> Shape:
    axes = range(len(a)) if axis is None else (axis,) if isinstance(axis, int) else axis
    return tuple(1 if i in axes else s for i, s in enumerate(a) if keepdims or i not in axes)


def joined(*parts: Shape, axis: int) -> Shape:
    a = parts[0]
    return (*a[:axis], sum(real(part[axis]) for part in parts), *a[axis + 1 :])


def stacked(*parts: Shape, axis: int) -> Shape:
    return (*parts[0][:axis], len(parts), *parts[0][axis:])


def taken(a: Shape, indices: Shape, axis: int) -> Shape:
    return (*a[:axis], *indices, *a[axis + 1 :])


def product(a: Shape, b: Shape) -> Shape:
    _agreed([a[-1], b[-2:][0]])
    return (*broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _agreed(sizes: list[Size]) -> Size:
    if len(set(map(real, sizes))) > 1:
        raise Refusal(ValueError)
    return sizes[0]
