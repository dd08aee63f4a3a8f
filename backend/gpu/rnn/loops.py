"""The variants of the time loop, and what a step of each costs."""

import functools
from typing import Literal, NamedTuple, TypeAlias

from metalrnn.backend.cell import Cell
from metalrnn.backend.gpu.choice import size_class
from metalrnn.backend.gpu.gemm import Gemm, Tile
from metalrnn.backend.gpu.hardware import Hardware
from metalrnn.backend.gpu.runtime import ceil_div, round_up
from metalrnn.backend.preference import PURE, SHORT_LAUNCHES, preferred
from metalrnn.backend.spec import LayerSpec
from metalrnn.backend.weight_types import WeightType
from metalrnn.shaders import Shader, variant

Pass: TypeAlias = Literal["forward", "backward"]


class Resident(NamedTuple):
    """One row of the batch to a group, with weights in registers: see resident.h."""

    size: int  # the largest H
    lanes: int  # threads to a hidden unit
    kept: int  # words of weights in each thread's registers: 16 bytes each
    ahead: int = 1  # how many steps early it loads a step's inputs
    narrow: bool = False  # whether it is for the narrow types, and so only for the forward pass


class Tiled(NamedTuple):
    """Any size, with several rows of the batch to a group: see tiled.h."""

    rows: int


class Matrices(NamedTuple):
    """The tiled loop on SIMD-group matrices, for large batches: see tiled_simdgroup.h."""

    tile: Tile


class Spread(NamedTuple):
    """Any size, with each step spread over the GPU in a launch of its own: see spread.h."""

    rows: int  # of the batch, for each thread
    down: int  # threads over a group's rows
    across: int  # threads over its quads of columns
    lanes: int  # neighbouring threads that share the depth
    ahead: int = 2  # how many trips early it loads its operands
    threads: int = 256
    side_by_side: int = 2  # groups that should share a core's registers


Shape: TypeAlias = Resident | Tiled | Matrices | Spread


RESIDENT = [
    Resident(32, 2, 16, 4),
    Resident(64, 2, 32, 4),
    Resident(64, 4, 16, 2),
    Resident(96, 2, 48),
    Resident(128, 2, 16),
    Resident(128, 2, 48),
    Resident(256, 1, 16),
    Resident(256, 2, 12),
]
NARROW_RESIDENT = [
    Resident(128, 2, 16, narrow=True),
    Resident(256, 1, 16, narrow=True),
    Resident(256, 2, 16, narrow=True),
]
NARROW_UNITS = 65  # smaller layers gain too little to have tuning of their own
TILED = [Tiled(1), Tiled(4), Tiled(8)]
# The forward pass's product is wide and shallow, and the backward pass's narrow and deep.
SPREAD = {
    "forward": [
        Spread(1, 1, 8, 1),
        Spread(4, 1, 4, 2, threads=128, side_by_side=1),
        Spread(4, 2, 8, 1),
        Spread(8, 2, 16, 1, ahead=1),
    ],
    "backward": [
        Spread(1, 1, 2, 4),
        Spread(4, 1, 2, 4, side_by_side=1),
        Spread(4, 2, 2, 8),
        Spread(8, 1, 8, 1, ahead=1),
    ],
}
MATRICES = Matrices(Tile(32, 64, 16, 128, 16, "simdgroup", 0.7))
TILED_THREADS = 256
TUNED_SIZES = (32, 64, 96, 128, 192, 256, 384, 512, 1024)

GROUPS_A_CORE = 2  # of the tiled loops, side by side
CELL_INSTRUCTIONS = 160
_IN_FLIGHT = 128  # bytes of weights that a thread loads before it has to wait for them
_WIDENING = 5  # multiply-adds in the time that widening an int8 takes; 16 bits take half that


class Loop(NamedTuple):
    """A variant, and how it takes on one layer and batch size."""

    shader: Shader
    resident: bool
    spread: bool
    groups: int
    slices: int  # the groups that share a step of the same rows
    padded_H: int
    padded_P: int
    parts: int  # as in pack.h
    step_seconds: float  # on the GPU
    # It may spill registers, or no GPU that we can time has it: only a timing should choose it.
    unproven: bool = False
    packed_type: WeightType = WeightType.WIDE  # of W_hh: the layer's, or else packing widens it
    stacks: bool = True  # whether it can take layers side by side, as in stack.h

    @property
    def portable(self) -> bool:
        return not self.resident and ("CORE", "simdgroup") not in self.shader.macros

    def seconds(self, hardware: Hardware, spec: LayerSpec, T: float) -> float:
        launches = 1 + T * phases(spec) if self.spread else 1
        singly = min(launches, 4)  # about so many of a series go at the full price
        launching = singly * hardware.launch_seconds + (launches - singly) * hardware.series_seconds
        return launching + (8 if self.unproven else 1) * T * self.step_seconds


def phases(spec: LayerSpec) -> int:
    """The products in a step, each of which needs all of the one before."""
    return 2 if spec.proj_size else 1


def padded_sizes(spec: LayerSpec) -> tuple[int, int]:
    """H and P in the portable loops, so that rows of the packed weights start on a cache line."""
    return round_up(spec.hidden_size, 32), round_up(spec.output_size, 32)


def shaders(which: Pass, cell: Cell) -> list[Shader]:
    shapes: list[Shape] = [*TILED, *SPREAD[which], *_resident_shapes(which, cell), MATRICES]
    return [variant_of(which, cell, shape) for shape in shapes]


def problem(which: Pass, spec: LayerSpec, B: int) -> str:
    """The class of a call, by what bears on the choice of loop."""
    cell = f"projected {spec.cell.name}" if spec.proj_size else spec.cell.name
    units = next((size for size in TUNED_SIZES if spec.hidden_size <= size), "any")
    if spec.matrix_type and spec.hidden_size >= NARROW_UNITS:
        cell += f" in {_itemsize(spec)}-byte weights"
    return f"{which} {cell} H<={units} B*D<={size_class(B * spec.directions, 4)}"


def candidates(hardware: Hardware, which: Pass, spec: LayerSpec, B: int) -> list[Loop]:
    """The variants that can run the call."""
    return _candidates(hardware, which, spec, B, preferred())


@functools.lru_cache(256)
def _candidates(hardware: Hardware, which: Pass, spec: LayerSpec, B: int, *_: object) -> list[Loop]:
    """The unnamed argument only keys the cache."""
    loops = [_tiled(hardware, which, spec, B, shape) for shape in TILED]
    loops += [_spread(hardware, which, spec, B, shape) for shape in SPREAD[which]]
    if not spec.proj_size:
        fitting = [
            shape
            for shape in _resident_shapes(which, spec.cell)
            if spec.hidden_size <= shape.size and (spec.matrix_type or not shape.narrow)
        ]
        loops += [_resident(hardware, which, spec, B, shape) for shape in fitting]
    return [*loops, _matrices(hardware, which, spec, B)]


@functools.cache
def _resident_shapes(which: Pass, cell: Cell) -> list[Resident]:
    """A thread keeps no more weights than it has, which can make two shapes the same."""
    if cell.slots not in (1, 4):
        return []

    def words(shape: Resident) -> int:
        return shape.size * cell.slots // (4 * shape.lanes)

    shapes = [shape._replace(kept=min(shape.kept, words(shape))) for shape in RESIDENT]
    if which == "forward":
        shapes += [shape for shape in NARROW_RESIDENT if shape.kept < words(shape)]
    return list(dict.fromkeys(shapes))


def _itemsize(spec: LayerSpec) -> int:
    """The bytes of a recurrent weight, in a loop that does not have it widened."""
    return spec.matrix_type.dtype(spec.dtype).itemsize


def variant_of(which: Pass, cell: Cell, shape: Shape) -> Shader:
    if isinstance(shape, Tiled):
        return variant(
            f"{which}_tiled", TILED_THREADS, cell.header, CELL=cell.name, ROWS=shape.rows
        )
    if isinstance(shape, Matrices):
        M, N, depth, threads, across, core, *_ = shape.tile
        tile = {"ROWS": M, "TILE_N": N, "DEPTH": depth, "ACROSS": across}
        return variant(f"{which}_tiled", threads, cell.header, CELL=cell.name, CORE=core, **tile)
    if isinstance(shape, Spread):
        macros = {name.upper(): size for name, size in shape._asdict().items()}
        return variant(
            f"{which}_spread", macros.pop("THREADS"), cell.header, CELL=cell.name, **macros
        )
    # The backward pass has four loads a step, and loses by starting them more than two steps early.
    ahead = shape.ahead if which == "forward" else min(shape.ahead, 2)
    holding = {"SIZE": shape.size, "LANES": shape.lanes, "KEPT": shape.kept, "AHEAD": ahead}
    if shape.narrow:
        holding["NARROW"] = 1
    return variant(
        f"{which}_resident", shape.size * shape.lanes, cell.header, CELL=cell.name, **holding
    )


def _resident(hardware: Hardware, which: Pass, spec: LayerSpec, B: int, shape: Resident) -> Loop:
    H, groups = spec.hidden_size, B * spec.directions
    slots, threads = spec.cell.slots, shape.size * shape.lanes
    itemsize = _itemsize(spec) if shape.narrow else 4
    kept_depth = min(16 // itemsize * shape.kept * shape.lanes // slots, shape.size)
    # Every thread goes through the cell, and a core waits about as long as it works.
    work = 2 * (slots * shape.size * kept_depth + CELL_INSTRUCTIONS * threads)
    streamed = itemsize * slots * H * max(0, H - kept_depth)
    seconds = max(hardware.seconds(groups, work, 0), 0.7 * hardware.latency)
    missed = max(0, streamed - hardware.core_cache)
    waiting = 0.8 * hardware.latency * missed / (H * shape.lanes * _IN_FLIGHT)
    if shape.narrow:  # a thread widens every weight at every step, and loads nothing meanwhile
        waiting += hardware.seconds(groups, _WIDENING / itemsize * slots * H * H, 0)
    contention = 1 + min(0.3, 0.6 * groups / hardware.cores)  # of cores that read the same weights
    seconds += contention * max(hardware.seconds(groups, 0, streamed, repeated=True), waiting)
    may_spill = hardware.is_apple and (shape.kept > 16 or threads > 256)
    parts = shape.lanes * (4 // slots if which == "forward" else 4)
    shader = variant_of(which, spec.cell, shape)
    padded = shape.size, shape.size
    packed_type = spec.matrix_type if shape.narrow else WeightType.WIDE
    return Loop(shader, True, False, groups, 1, *padded, parts, seconds, may_spill, packed_type)


def _tiled(hardware: Hardware, which: Pass, spec: LayerSpec, B: int, shape: Tiled) -> Loop:
    H, P = spec.hidden_size, spec.output_size
    groups = spec.directions * ceil_div(B, shape.rows)
    weights = (spec.cell.slots + bool(spec.proj_size)) * H * P
    work = weights * (6 + 1.85 * shape.rows) + 3 * CELL_INSTRUCTIONS * shape.rows * H
    loaded = (spec.cell.slots * _itemsize(spec) + 4 * bool(spec.proj_size)) * H * P
    busy = hardware.seconds(groups, work, loaded, repeated=True)
    # A narrow block has fewer bytes, but at least as many blocks are under way.
    waiting = hardware.latency * 4 * weights / (TILED_THREADS * _IN_FLIGHT)
    # While a group waits for its weights, only another on the same core can work.
    seconds = max(busy, waiting) if groups > hardware.cores else busy + waiting
    waves = ceil_div(groups, GROUPS_A_CORE * hardware.cores)
    seconds += 3 * phases(spec) * hardware.latency * waves
    shader = variant_of(which, spec.cell, shape)
    padded, kind = padded_sizes(spec), spec.matrix_type
    return Loop(shader, False, False, groups, 1, *padded, 1, seconds, packed_type=kind)


def _matrices(hardware: Hardware, which: Pass, spec: LayerSpec, B: int) -> Loop:
    """A group takes all the bands of its rows; or, if launches are cheap, one band in each."""
    H, slots, tile = spec.hidden_size, spec.cell.slots * spec.hidden_size, MATRICES.tile
    width, depth = (slots, spec.output_size) if which == "forward" else (H, slots)
    shader, bands = variant_of(which, spec.cell, MATRICES), ceil_div(width, tile.N)

    def loop(slices: int, spread: bool) -> Loop:
        groups = spec.directions * ceil_div(B, tile.M) * slices
        seconds = bands // slices * Gemm(shader, tile).seconds(hardware, groups, depth)
        seconds += hardware.seconds(groups, 3 * CELL_INSTRUCTIONS * tile.M * H / slices, 0)
        return Loop(shader, False, spread, groups, slices, *padded_sizes(spec), 1, seconds, True)

    whole, by_steps = loop(1, spread=False), loop(bands, spread=True)
    if PURE in preferred():  # only the spread kernels can write one step at a time
        return whole
    pays = by_steps.step_seconds + phases(spec) * hardware.series_seconds < whole.step_seconds
    return by_steps if pays or SHORT_LAUNCHES in preferred() else whole


def _spread(hardware: Hardware, which: Pass, spec: LayerSpec, B: int, shape: Spread) -> Loop:
    H, P = spec.hidden_size, spec.output_size
    # In quads. With a projection, the groups are as many as the wider phase needs.
    slot_quads = ceil_div(spec.cell.slots * H, 4)
    forward = which == "forward"
    width, depth = (slot_quads, ceil_div(P, 4)) if forward else (ceil_div(H, 4), slot_quads)
    rows, slices = shape.rows * shape.down, ceil_div(width, shape.across)
    groups = spec.directions * ceil_div(B, rows) * slices
    trips = ceil_div(depth * shape.down * shape.across, shape.threads)
    work = shape.threads * (34 * shape.rows * trips + 3 * CELL_INSTRUCTIONS * phases(spec))
    loaded = 16 * depth * (_itemsize(spec) * shape.across + rows)
    seconds = phases(spec) * hardware.latency
    seconds += hardware.seconds(groups, work, 0) + hardware.seconds(groups, 0, loaded)
    shader = variant_of(which, spec.cell, shape)
    padded, kind = padded_sizes(spec), spec.matrix_type
    loop = Loop(shader, False, True, groups, slices, *padded, shape.lanes, seconds)
    return loop._replace(packed_type=kind, stacks=rows <= 4)
