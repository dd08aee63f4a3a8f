"""The commands of one pass of a traced cell: its matrices are packed, and scan.metal runs it."""

from collections.abc import Callable
from typing import NamedTuple

from metalrnn.backend.arrays import View
from metalrnn.backend.gpu.commands import add
from metalrnn.backend.gpu.dispatch import dispatch
from metalrnn.backend.gpu.gemm import FLOAT32
from metalrnn.backend.gpu.hardware import Hardware
from metalrnn.backend.gpu.rnn import params
from metalrnn.backend.gpu.runtime import Runtime, ceil_div, pack
from metalrnn.backend.layout import Layout
from metalrnn.backend.preference import preferred
from metalrnn.backend.program import Builder
from metalrnn.backend.protocol import Scan
from metalrnn.backend.traced import metal
from metalrnn.backend.traced.cell import TracedCell
from metalrnn.backend.traced.code import Pass
from metalrnn.backend.traced.metal import quads
from metalrnn.shaders import Shader, variant

# The routes, which can be preferred by these names. One shader has them all, so that a new B
# compiles nothing.
ONE_ROW, FOUR_ROWS, SPREAD = ROUTES = "scan by one row", "scan by four rows", "scan spread"

_THREADS, _ROWS, _ACROSS = 256, 4, 4
# Up to this many weights, as in an LSTM of 256 units, launches never grow with T.
_MOST_UNSPREAD = 1 << 18
_IN_FLIGHT = 128  # bytes of weights that a thread loads before it has to wait for them


class _Route(NamedTuple):
    name: str
    groups: int
    trips: int  # for each step
    step_seconds: float  # on the GPU


def shader(cell: TracedCell, can_spread: bool) -> Shader:
    macros = {"CELL": cell.name, "TRAINS": cell.backward is not None, "CAN_SPREAD": can_spread}
    tile = {"DOWN": 1, "ACROSS": _ACROSS, "LANES": 1, "AHEAD": 2} if can_spread else {}
    return variant("scan", _THREADS, metal.header(cell), ROWS=_ROWS, **macros, **tile)


def plan(
    builder: Builder,
    runtime: Runtime,
    scan: Scan,
    copy: Callable[[Builder, View, View | None], None],
) -> None:
    code, given, (T, B, _) = scan.cell.code(scan.is_backward), scan.given, scan.result.shape
    for array in given[1:]:
        if array:
            runtime.check_array(array.shape[-2:], FLOAT32, "an input of the loop")
    runtime.check_array((B, code.work), FLOAT32, "the loop's own memory")
    can_spread = scan.cell.forward.multiply_adds > _MOST_UNSPREAD or SPREAD in preferred()
    route = _choose(runtime.hardware, code, B, can_spread)
    is_spread = route.name == SPREAD

    packed, work = _packed(builder, runtime, scan, copy), builder.scratch((B, code.work), FLOAT32)
    assert given.initial
    rows = _ROWS if route.name == FOUR_ROWS else 1
    views = given._replace(initial=given.initial[None])[1:]
    fields = pack(T, B, int(scan.is_backward), int(scan.runs_back), int(is_spread), rows)
    fields += params.offsets(given.lengths) + b"".join(map(params.view, views))
    trips, seconds = range(T * route.trips + is_spread), route.step_seconds / route.trips
    launches = dispatch(
        shader(scan.cell, can_spread), range(route.groups), seconds, trips, is_spread
    )
    arrays = [*given, packed, scan.result, scan.final, work]
    add(builder, launches.with_params(fields), arrays, [*scan.written(), work])


def _packed(
    builder: Builder,
    runtime: Runtime,
    scan: Scan,
    copy: Callable[[Builder, View, View | None], None],
) -> View | None:
    code = scan.cell.code(scan.is_backward)
    *starts, size = metal.packed_offsets(code)
    if not size:
        return None
    runtime.check_array((size,), FLOAT32, "the cell's matrices")
    packed = builder.scratch((size,), FLOAT32)
    if size != code.multiply_adds:  # some are padded
        copy(builder, packed, None)
    for product, start in zip(code.products, starts, strict=True):
        layout = Layout((product.depth, product.width), (4 * quads(product.width), 1), start)
        copy(builder, packed.with_layout(layout), scan.matrix(product))
    return packed


def _choose(hardware: Hardware, code: Pass, B: int, can_spread: bool) -> _Route:
    routes = [_in_one_launch(hardware, code, B, name) for name in (ONE_ROW, FOUR_ROWS)]
    if can_spread and code.products:
        routes.append(_spread(hardware, code, B))

    def seconds(route: _Route) -> float:
        return route.step_seconds + (route.name == SPREAD) * route.trips * hardware.series_seconds

    return min([route for route in routes if route.name in preferred()] or routes, key=seconds)


def _stages_seconds(hardware: Hardware, code: Pass, groups: int, rows: int) -> float:
    waves = ceil_div(groups, 2 * hardware.cores)
    waiting = (len(code.stages) + len(code.products)) * hardware.latency * waves
    return waiting + hardware.seconds(groups, 4 * rows * code.operations, 0)


def _in_one_launch(hardware: Hardware, code: Pass, B: int, name: str) -> _Route:
    """The products cost what they do in the tiled loops."""
    rows, weights = _ROWS if name == FOUR_ROWS else 1, code.multiply_adds
    groups = ceil_div(B, rows)
    busy = hardware.seconds(groups, weights * (6 + 1.85 * rows), 4 * weights, repeated=True)
    waiting = hardware.latency * 4 * weights / (_THREADS * _IN_FLIGHT)
    return _Route(name, groups, 1, busy + waiting + _stages_seconds(hardware, code, groups, rows))


def _spread(hardware: Hardware, code: Pass, B: int) -> _Route:
    groups, seconds = B, _stages_seconds(hardware, code, B, 1)
    for phase in code.phases[:-1]:
        slices = sum(ceil_div(quads(product.width), _ACROSS) for product in phase.products)
        tiles, depth = slices * ceil_div(B, _ROWS), max(product.depth for product in phase.products)
        seconds += hardware.seconds(
            tiles, 9 * _ROWS * _ACROSS * depth, 4 * depth * (4 * _ACROSS + _ROWS)
        )
        groups = max(groups, tiles)
    return _Route(SPREAD, groups, 2 * (len(code.phases) - 1), seconds)
