"""Sizes that follow from bounded ones. The same steps from the same `Dim`s give the same `Dim`."""

import math
import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from metalrnn._tensor.arguments import INT64
from metalrnn._tensor.core import Tensor
from metalrnn._tensor.dim import Dim, Size, bound
from metalrnn._tensor.elementwise import apply, computed
from metalrnn.backend.resources import locks

_derived: weakref.WeakValueDictionary[tuple[Any, ...], Dim] = weakref.WeakValueDictionary()
_lock = locks.renewed()


def value(size: Size) -> Any:
    """A size as an operand: an int, or a () tensor."""
    return size._size if isinstance(size, Dim) else size


def factors(sizes: Iterable[Size]) -> tuple[int, tuple[Dim, ...]]:
    """The product of some sizes as an int and `Dim`s, oldest first. No `Dim` is a product."""
    static = 1
    bounded: list[Dim] = []
    for size in sizes:
        number, dims = (size._factors or (1, (size,))) if isinstance(size, Dim) else (size, ())
        static *= number
        bounded += dims
    return static, tuple(sorted(bounded, key=lambda dim: dim._serial)) if static else ()


def product(sizes: Iterable[Size]) -> Size:
    static, dims = factors(sizes)
    if not dims or (static == 1 and len(dims) == 1):
        return dims[0] if dims else static
    limit = static * math.prod(map(bound, dims))
    result = _derive(("product", static), dims, limit, lambda *n: math.prod(n, start=static))
    result._factors = static, dims
    return result


def total(sizes: Iterable[Size]) -> Size:
    sizes = list(sizes)
    static = sum(size for size in sizes if not isinstance(size, Dim))
    dims = tuple(sorted((n for n in sizes if isinstance(n, Dim)), key=lambda dim: dim._serial))
    if not dims or (static == 0 and len(dims) == 1):
        return dims[0] if dims else static
    return _derive(("total", static), dims, sum(map(bound, sizes)), lambda *n: sum(n, static))


def identical(first: Size, second: Size) -> bool:
    """Whether two sizes are known to be equal without reading either."""
    return first is second or (isinstance(first, int) and type(second) is int and first == second)


def simplified(item: slice, limit: int) -> slice:
    """A slice of small ints that picks the same from every size up to `limit`."""
    start, stop, step = (
        None if n is None else max(-limit - 1, min(operator.index(n), limit + 1))
        for n in (item.start, item.stop, item.step)
    )
    if step == 0:
        raise ValueError("slice step cannot be zero")
    if step is None or step > 0:
        start = None if start is None or start == 0 or start <= -limit else start
        return slice(start, None if stop is None or stop >= limit else stop, step or 1)
    return slice(None if start == -1 else start, stop, step)


def longest(item: slice, limit: int) -> int:
    """The most that a slice picks from any size up to `limit`."""
    ends = [abs(end) + extra for end in (item.start, item.stop) if end for extra in (0, 1)]
    return max(len(range(min(size, limit))[item]) for size in (limit, 1, *ends))


def sliced(dim: Dim, item: slice) -> Dim:
    """How many places a simplified slice picks."""
    if item.start is None and item.stop is None and abs(item.step) == 1:
        return dim

    def count(size: Tensor) -> Tensor:
        start, stop = ends(item, size)
        distance, step = stop - start if item.step > 0 else start - stop, abs(item.step)
        rounded_up = apply("maximum", distance + (step - 1), 0)
        return computed("divide", INT64, rounded_up, np.int64(step))

    recipe = ("slice", item.start, item.stop, item.step)
    return _derive(recipe, (dim,), longest(item, dim.bound), count)


def ends(item: slice, size: Tensor) -> tuple[Any, Any]:
    """The start and stop of `slice.indices`, on the device."""
    low, high = (0, size) if item.step > 0 else (-1, size - 1)

    def end(given: int | None, default: Any) -> Any:
        if given is None:
            return default
        return apply("maximum", size + given, low) if given < 0 else apply("minimum", high, given)

    first, last = (low, high) if item.step > 0 else (high, low)
    return end(item.start, first), end(item.stop, last)


def _derive(
    recipe: tuple[Any, ...], dims: tuple[Dim, ...], limit: int, compute: Callable[..., Any]
) -> Dim:
    new = Dim(dims[0]._device, limit, compute, dims)
    with _lock:
        return _derived.setdefault((*recipe, *(dim._serial for dim in dims)), new)
