"""Turns one pass of a traced cell into a job for `refimpl/tuned/drivers/scan.py`."""

import functools
from typing import NamedTuple, get_args

from metalrnn.backend.arrays import DType
from metalrnn.backend.cpu import choice, machine
from metalrnn.backend.cpu.job_layout import (
    JobLayout,
    Space,
    head_of,
    lay_out_workspace,
    machine_fields,
    row_pitch,
)
from metalrnn.backend.traced.cell import TracedCell
from metalrnn.backend.traced.code import Pass, Product
from metalrnn.refimpl.tuned.drivers.job import Job, Matrix, Routines
from metalrnn.refimpl.tuned.drivers.scan import PART_BYTES, SCAN_BYTES, pack_scan, scan
from metalrnn.refimpl.tuned.native import build
from metalrnn.refimpl.tuned.vector import traced
from metalrnn.refimpl.tuned.vector.code import Routine
from metalrnn.refimpl.tuned.vector.matrix import PANEL_VECTORS

KERNELS = {split: f"scan_{split}" for split in get_args(choice.Split)}

_OPERATION_FLOPS = 8  # the time of an elementwise instruction on one element, about


class ScanLayout(NamedTuple):
    job: JobLayout
    sizes: list[int]  # the fields of a `Scan` from `state_pitch` to `parts`
    parts: list[tuple[list[int], Product | None]]  # those of each `Part` before `matrix`


@functools.lru_cache(512)
def scan_layout(
    cell: TracedCell,
    is_backward: bool,
    dtype: DType,
    T: int,  # at most
    B: int,
    settings: tuple[int, int],
    preferred: frozenset[str],
) -> ScanLayout:
    code = cell.code(is_backward)
    nothing = Matrix(), Matrix(), Matrix()
    routines = Routines(copy=machine.copy_routine(dtype))
    job = Job(B, 0, 0, 1, 0, 0, 0, 0, *nothing, routines, **machine_fields(dtype))
    split, seconds = _divide(job, code, T, *settings, preferred)

    packed, addresses = Space(), _routines(cell, dtype)
    parts: list[tuple[list[int], Product | None]] = []
    for number, phase in enumerate(code.phases):
        if phase.stages:
            parts.append(([addresses[is_backward, number], *[0] * 8], None))
        parts += [(_product_fields(job, product, packed), product) for product in phase.products]

    pitch, rows = row_pitch(job, code.work), -(-B // job.shares)
    space, counters = lay_out_workspace(job, SCAN_BYTES + len(parts) * PART_BYTES, rows * pitch)
    start = space.take(packed.size)
    drivers = (pack_scan, scan) if code.products else (scan,)
    rest = counters, space.size, start, packed.size, drivers, job.workers, seconds
    sizes = [code.state_pitch * job.itemsize, pitch, min(job.owners, rows), len(parts)]
    return ScanLayout(JobLayout(KERNELS[split], "packed", head_of(job), *rest), sizes, parts)


def _divide(
    job: Job, code: Pass, T: int, threads: int, cores: int, preferred: frozenset[str]
) -> tuple[choice.Split, float]:
    """Share the work out, much as `choice.choose` does. Also gives its time on one core."""

    def step_seconds(rows: int) -> float:
        products = 2 * code.multiply_adds * max(rows, choice.FEW_ROWS)
        flops = products + (_OPERATION_FLOPS * code.operations + 4096) * rows
        return flops * job.itemsize / 4 / choice.FLOPS

    seconds, weights = T * step_seconds(job.B), code.multiply_adds * job.itemsize
    threads = max(1, min(threads, cores, int(2 * seconds / choice.SERIAL_SECONDS)))
    job.shares = choice.shares_of_rows(weights, job.B, threads)
    meetings = len(code.products) + len(code.phases)
    members = int(step_seconds(job.B // job.shares) / (meetings * choice.MEMBER_SECONDS))
    job.shard_workers = max(1, min(members, threads // job.shares))
    split: choice.Split = (
        "units" if job.shard_workers > 1 else "rows" if job.shares > 1 else "serial"
    )
    if asked := [split for split, name in KERNELS.items() if name in preferred]:
        split = asked[0]
        job.shares = min(job.B, 3) if split == "rows" else 1
        job.shard_workers = 2 if split == "units" else 1
    job.owners, job.workers = job.shard_workers, job.shares * job.shard_workers
    job.out_of_cache = weights > job.owners * choice.CACHE_BYTES
    return split, seconds


def _product_fields(job: Job, product: Product, packed: Space) -> list[int]:
    vectors = -(-product.width // job.vector_size)
    each = min(PANEL_VECTORS, -(-vectors // (job.owners * job.grain)) * job.grain)
    panels, size = -(-vectors // each), job.itemsize
    start = packed.take(panels * product.depth * each * job.vector_bytes)
    places = product.array == "state", product.left * size, product.out * size
    return [0, *places, product.depth, product.width, each, panels, start]


@functools.lru_cache(256)
def _routines(cell: TracedCell, dtype: DType) -> dict[tuple[bool, int], int]:
    """The address of each phase's routine, by its pass and its number. One compile serves both."""
    routines = {
        (is_backward, number): Routine(traced.phase, (phase.stages, is_backward))
        for is_backward, code in ((False, cell.forward), (True, cell.backward))
        for number, phase in enumerate(code.phases if code else ())
        if phase.stages
    }
    addresses = build([*routines.values()], machine.target(dtype.itemsize))
    return dict(zip(routines, addresses, strict=True))
