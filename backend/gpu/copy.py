"""Copies between views of any strides, and fills."""

import functools

from metalrnn.backend.arrays import View
from metalrnn.backend.gpu.elements import Grid, elementwise, launch, pack_shape, pack_view
from metalrnn.backend.gpu.runtime import Runtime, ceil_div, pack
from metalrnn.backend.layout import Layout, merged, transposition
from metalrnn.backend.preference import preferred
from metalrnn.shaders import Shader, variant

_WORDS = {1: "uchar", 2: "ushort", 4: "uint", 8: "ulong"}  # by width in bytes
_THREADS = 256
_WORDS_A_THREAD = 4
_TILE = 32
_SMALLEST_TILED = 8  # in a narrower plane, most of a tile's threads would be idle


def variants() -> list[Shader]:
    return [shader(width) for shader in (_strided, _transposed) for width in _WORDS]


def copy(runtime: Runtime, destination: View, source: View) -> None:
    if destination.dtype != source.dtype:
        elementwise(runtime, "copy", destination, source)
    elif 0 not in destination.layout.shape:
        shared = source.buffer is destination.buffer
        grid = plan(destination, source, shared)
        launch(runtime, *grid, (destination, None if shared else source))


def plan(destination: View, source: View, shared: bool) -> Grid:
    """The grid that copies between non-empty views of one type. `shared`: both in one buffer."""
    return _plan(destination.layout, source.layout, source.dtype.itemsize, shared, preferred())


def fill(runtime: Runtime, destination: View, value: float) -> None:
    elementwise(runtime, "copy", destination, destination.dtype.type(value))


def _strided(width: int) -> Shader:
    return variant("strided_copy", _THREADS, WORD=_WORDS[width], WORDS=_WORDS_A_THREAD)


def _transposed(width: int) -> Shader:
    return variant("transposed_copy", _THREADS, WORD=_WORDS[width], TILE=_TILE)


@functools.lru_cache(maxsize=256)
def _plan(to: Layout, source: Layout, width: int, shared: bool, wanted: frozenset[str]) -> Grid:
    to, source = merged([to, source])
    order = transposition(to, source)
    if order is not None and _strided(width).name not in wanted:
        side = min(to.shape[axis] for axis in order[-2:])
        if side >= _SMALLEST_TILED or _transposed(width).name in wanted:
            return _plan_tiles(to.permuted(order), source.permuted(order), width, shared)
    while width < max(_WORDS) and _strided(width).name not in wanted:
        wide_to, wide_source = _in_pairs(to), _in_pairs(source)
        if wide_to is None or wide_source is None:
            break
        to, source, width = wide_to, wide_source, 2 * width
    params = pack(to.size, shared) + pack_shape(to) + pack_view(to) + pack_view(source)
    work = _THREADS * _WORDS_A_THREAD
    return Grid(_strided(width), ceil_div(to.size, work), work, params)


def _plan_tiles(to: Layout, source: Layout, width: int, shared: bool) -> Grid:
    rows, columns = to.shape[-2:]
    to_planes, source_planes = merged([view.indexed((..., 0, 0)) for view in (to, source)])
    params = pack(rows, columns, shared, to.strides[-2], source.strides[-1])
    params += pack_shape(to_planes) + pack_view(to_planes) + pack_view(source_planes)
    groups = to_planes.size * ceil_div(rows, _TILE) * ceil_div(columns, _TILE)
    return Grid(_transposed(width), groups, _TILE * _TILE, params)


def _in_pairs(view: Layout) -> Layout | None:
    """The view as aligned words of twice the width, or None if its layout does not allow that."""
    *outer, inner = view.strides
    if inner != 1 or any(n % 2 for n in (view.shape[-1], view.offset, *outer)):
        return None
    shape = (*view.shape[:-1], view.shape[-1] // 2)
    return Layout(shape, (*(stride // 2 for stride in outer), 1), view.offset // 2)
