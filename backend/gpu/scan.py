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

# The routes, which can be preferred by these names. A small cell always takes the first. One shader
# has all the others. So a new B compiles nothing.
RESIDENT, ONE_ROW, FOUR_ROWS, SPREAD = ROUTES = tuple(
    f"scan {name}" for name in ("resident", "by one row", "by four rows", "spread")
)

_THREADS, _ROWS = 256, 4
# Up to this many weights, as in an LSTM of 256 units, launches never grow with T.
_MOST_UNSPREAD = 1 << 18
_MOST_ROW_FLOATS = (32768 - 16 * _THREADS) // 4  # in threadgroup memory, beside the partial sums
_IN_FLIGHT = 128  # bytes of weights that a thread loads before it has to wait for them


class _Route(NamedTuple):
    name: str
    groups: int
    trips: int  # for each step
    step_seconds: float  # on the GPU


def tiled_shader(cell: TracedCell, is_backward: bool, can_spread: bool) -> Shader:
    across = _across(cell.code(is_backward))
    tile = {"DOWN": 1, "ACROSS": across, "LANES": 1, "AHEAD": 2, "SIDE_BY_SIDE": 2}
    macros = {"ROWS": _ROWS, "CAN_SPREAD": can_spread} | (tile if can_spread else {})
    return _shader(cell, is_backward, "tiled", **macros)


def resident_shader(cell: TracedCell, is_backward: bool, hardware: Hardware) -> Shader | None:
    """None unless a row fits threadgroup memory, and half of the weights fit the registers."""
    kept = 4 if hardware.is_apple else 12  # blocks of 16 weights, as in the built-in loops
    code = cell.code(is_backward)
    floats = code.work + 1 + sum(map(code.reach, metal.INPUTS))
    if floats > _MOST_ROW_FLOATS or code.multiply_adds > 2 * 16 * kept * _THREADS:
        return None
    return _shader(cell, is_backward, "resident", ROWS=1, KEPT=kept, ROW_FLOATS=floats)


def _shader(cell: TracedCell, is_backward: bool, loop: str, **macros: int) -> Shader:
    names = {"CELL": cell.name, "PASS": "Backward" if is_backward else "Forward", "LOOP": loop}
    return variant("scan", _THREADS, metal.header(cell), **names, **macros)


def _across(code: Pass) -> int:
    """The quads of columns in a spread tile. Wide products have tiles enough with more of them."""
    return 8 if any(product.width > 1024 for product in code.products) else 4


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
    shader, route = _choose(runtime.hardware, scan.cell, scan.is_backward, B)
    is_spread = route.name == SPREAD

    packed, work = _packed(builder, runtime, scan, copy), builder.scratch((B, code.work), FLOAT32)
    assert given.initial
    rows = _ROWS if route.name == FOUR_ROWS else 1
    views = given._replace(initial=given.initial[None])[1:]
    fields = pack(T, B, int(scan.runs_back), int(is_spread), rows)
    fields += params.offsets(given.lengths) + b"".join(map(params.view, views))
    trips, seconds = range(T * route.trips + is_spread), route.step_seconds / route.trips
    launches = dispatch(shader, range(route.groups), seconds, trips, is_spread)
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


def _choose(
    hardware: Hardware, cell: TracedCell, is_backward: bool, B: int
) -> tuple[Shader, _Route]:
    code, resident = cell.code(is_backward), resident_shader(cell, is_backward, hardware)
    if resident and preferred().isdisjoint(ROUTES[1:]):
        return resident, _in_one_launch(hardware, code, B, RESIDENT)  # which is an upper bound
    can_spread = cell.forward.multiply_adds > _MOST_UNSPREAD or SPREAD in preferred()
    routes = [_in_one_launch(hardware, code, B, name) for name in (ONE_ROW, FOUR_ROWS)]
    if can_spread and code.products:
        routes.append(_spread(hardware, code, B))

    def seconds(route: _Route) -> float:
        return route.step_seconds + (route.name == SPREAD) * route.trips * hardware.series_seconds

    asked = [route for route in routes if route.name in preferred()]
    return tiled_shader(cell, is_backward, can_spread), min(asked or routes, key=seconds)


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
    groups, seconds, across = B, _stages_seconds(hardware, code, B, 1), _across(code)
    for phase in code.phases[:-1]:
        slices = sum(ceil_div(quads(product.width), across) for product in phase.products)
        tiles, depth = slices * ceil_div(B, _ROWS), max(product.depth for product in phase.products)
        seconds += hardware.seconds(
            tiles, 9 * _ROWS * across * depth, 4 * depth * (4 * across + _ROWS)
        )
        groups = max(groups, tiles)
    return _Route(SPREAD, groups, 2 * (len(code.phases) - 1), seconds)
