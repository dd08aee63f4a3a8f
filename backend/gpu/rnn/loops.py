"""The variants of the time loop, and what a step of each costs."""

from typing import Literal, NamedTuple, TypeAlias

from metalrnn.backend.gpu.choice import size_class
from metalrnn.backend.gpu.hardware import Hardware
from metalrnn.backend.gpu.runtime import ceil_div, round_up
from metalrnn.backend.protocol import Cell, LayerSpec
from metalrnn.shaders import Shader, variant

Pass: TypeAlias = Literal["forward", "backward"]


class Resident(NamedTuple):
    """One row of the batch to a group, with weights in registers: see resident.h."""

    size: int  # the largest H
    lanes: int  # threads to a hidden unit
    kept: int  # quads of weights in each thread's registers
    ahead: int = 1  # how many steps early it loads a step's inputs


class Tiled(NamedTuple):
    """Any size, with several rows of the batch to a group: see tiled.h."""

    rows: int
    spread: bool  # over the whole GPU, at one launch a step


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
TILED = [Tiled(1, False), Tiled(4, False), Tiled(8, False), Tiled(4, True), Tiled(8, True)]
TILED_THREADS = 256
TUNED_SIZES = (32, 64, 96, 128, 192, 256, 384, 512, 1024)

_GROUPS_A_CORE = 2  # of the tiled loops, side by side
_CELL_INSTRUCTIONS = 160
_IN_FLIGHT = 128  # bytes of weights that a thread loads before it has to wait for them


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
    may_spill: bool = False  # registers: then only a timing should choose it

    @property
    def portable(self) -> bool:
        return not self.resident

    def seconds(self, hardware: Hardware, spec: LayerSpec, T: int) -> float:
        launches = 1 + T * phases(spec) if self.spread else 1
        caution = 8 if self.may_spill else 1
        return launches * hardware.launch_seconds + caution * T * self.step_seconds


def phases(spec: LayerSpec) -> int:
    """The products in a step, each of which needs all of the one before."""
    return 2 if spec.proj_size else 1


def shaders(which: Pass, cell: Cell) -> list[Shader]:
    shapes: list[Tiled | Resident] = [*TILED, *RESIDENT]
    return [_shader(which, cell, shape) for shape in shapes]


def problem(which: Pass, spec: LayerSpec, B: int) -> str:
    """The class of a call, by what bears on the choice of loop."""
    cell = f"projected {spec.cell}" if spec.proj_size else spec.cell
    units = next((size for size in TUNED_SIZES if spec.hidden_size <= size), "any")
    return f"{which} {cell} H<={units} B*D<={size_class(B * spec.directions, 4)}"


def candidates(hardware: Hardware, which: Pass, spec: LayerSpec, B: int) -> list[Loop]:
    """The variants that can run the call."""
    loops = [_tiled(hardware, which, spec, B, shape) for shape in TILED]
    if not spec.proj_size:
        fitting = [shape for shape in RESIDENT if spec.hidden_size <= shape.size]
        loops += [_resident(hardware, which, spec, B, shape) for shape in fitting]
    return loops


def _shader(which: Pass, cell: Cell, shape: Resident | Tiled) -> Shader:
    if isinstance(shape, Tiled):
        tiling = {"ROWS": shape.rows, "SPREAD": shape.spread}
        return variant(f"{which}_tiled", TILED_THREADS, CELL=cell, **tiling)
    # The backward pass has four loads a step, and loses by starting them more than two steps early.
    ahead = shape.ahead if which == "forward" else min(shape.ahead, 2)
    holding = {"SIZE": shape.size, "LANES": shape.lanes, "KEPT": shape.kept, "AHEAD": ahead}
    return variant(f"{which}_resident", shape.size * shape.lanes, CELL=cell, **holding)


def _resident(hardware: Hardware, which: Pass, spec: LayerSpec, B: int, shape: Resident) -> Loop:
    H, groups = spec.hidden_size, B * spec.directions
    kept_depth, threads = shape.kept * shape.lanes, shape.size * shape.lanes
    # Every thread goes through the cell, and a core waits about as long as it works.
    work = 2 * (4 * shape.size * kept_depth + _CELL_INSTRUCTIONS * threads)
    streamed = 4 * 4 * H * max(0, H - kept_depth)
    seconds = max(hardware.seconds(groups, work, 0), 0.7 * hardware.latency)
    waiting = hardware.latency * (streamed - hardware.core_cache) / (H * shape.lanes * _IN_FLIGHT)
    seconds += max(hardware.seconds(groups, 0, streamed, repeated=True), 0.8 * waiting)
    may_spill = hardware.is_apple and (shape.kept > 16 or threads > 256)
    parts = shape.lanes * (1 if which == "forward" else 4)
    shader = _shader(which, spec.cell, shape)
    return Loop(shader, True, False, groups, 1, shape.size, shape.size, parts, seconds, may_spill)


def _tiled(hardware: Hardware, which: Pass, spec: LayerSpec, B: int, shape: Tiled) -> Loop:
    H, P = spec.hidden_size, spec.output_size
    tiles = spec.directions * ceil_div(B, shape.rows)
    at_once, slices = _GROUPS_A_CORE * hardware.cores, 1
    if shape.spread:
        width = H if which == "forward" else ceil_div(P, 4)
        # Bands of a power of two quads keep the loads aligned.
        quads = size_class(ceil_div(width * tiles, at_once))
        slices = ceil_div(width, min(max(quads, 2), TILED_THREADS))
    groups, weights = tiles * slices, (3 + phases(spec)) * H * P / slices
    work = weights * (6 + 1.85 * shape.rows) + 3 * _CELL_INSTRUCTIONS * shape.rows * H / slices
    busy = hardware.seconds(groups, work, 4 * weights, repeated=not shape.spread)
    waiting = hardware.latency * 4 * weights / (TILED_THREADS * _IN_FLIGHT)
    # While a group waits for its weights, only another on the same core can work.
    seconds = max(busy, waiting) if groups > hardware.cores else busy + waiting
    seconds += 3 * phases(spec) * hardware.latency * ceil_div(groups, at_once)
    padded = round_up(H, 32), round_up(P, 32)  # rows start on a cache line
    shader = _shader(which, spec.cell, shape)
    return Loop(shader, False, shape.spread, groups, slices, *padded, 1, seconds)
