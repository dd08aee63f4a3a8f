"""Turns a pass's sizes into a job: where its buffers lie in its workspace, and its drivers."""

import functools
import math
from array import array
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from metalrnn.backend.arrays import DType
from metalrnn.backend.cpu import machine
from metalrnn.backend.cpu.choice import (
    CACHE_BYTES,
    Choice,
    Method,
    Pairing,
    Problem,
    choose,
    weight_count,
)
from metalrnn.backend.spec import LayerSpec, Weights
from metalrnn.refimpl.tuned.drivers.backward import backward
from metalrnn.refimpl.tuned.drivers.forward import forward
from metalrnn.refimpl.tuned.drivers.job import BLAS, IN_PLACE, JOB_BYTES, LINE, PACKED, Job, Matrix
from metalrnn.refimpl.tuned.drivers.pack import pack_backward, pack_forward
from metalrnn.refimpl.tuned.drivers.schedule import WORKER_RECORD_BYTES
from metalrnn.refimpl.tuned.drivers.weight_gradients import finish_gradients
from metalrnn.refimpl.tuned.native import record_dtype
from metalrnn.refimpl.tuned.vector.matrix import CACHE_LINE, PANEL_VECTORS

_HEAD_WORDS = record_dtype(Job).fields["T"][1] // 8  # type: ignore[index]
_METHODS = {"packed": PACKED, "in_place": IN_PLACE, "blas": BLAS}
_PAGE = 4096  # separates threads' memory: a core fetches ahead as far as the end of a page
_BLOCK_BYTES = 64 << 10  # of a panel. Shorter blocks cost more in starting and ending their tiles
_TASK_ROWS = 48  # the size of a forward task: its rows times its blocks of units
_PLAIN_CHUNKS = 64  # up to this many chunks, their gradients are added in one running sum


class JobLayout(NamedTuple):
    kernel: str
    method: Method
    head: bytes  # the `Job`'s fields before `T`; the planner adds the rest
    counters: range  # the bytes of the workspace that each driver needs at zero
    workspace_bytes: int
    packed: int  # where in the workspace the packed weights go, unless they are prepacked
    packed_bytes: int
    drivers: tuple[Callable[[int], None], ...]
    workers: int
    seconds: float  # roughly, on one core


class Space:
    """Hands out aligned offsets."""

    def __init__(self) -> None:
        self.size = 0

    def take(self, size: int) -> int:
        start = self.size
        self.size += _up(size, LINE) * LINE
        return start


def _up(count: int, unit: int) -> int:
    return -(-count // unit)


@functools.lru_cache(maxsize=512)
def job_layout(problem: Problem, threads: int, cores: int, preferred: frozenset[str]) -> JobLayout:
    choice = choose(problem, threads, cores, preferred)
    job = _new_job(problem, choice)
    rows = _up(problem.B, job.shares)
    shard, packed = Space(), Space()
    if problem.backward:
        _lay_out_backward(job, problem, choice.pairing, rows, shard, packed)
    else:
        _lay_out_forward(job, choice.pairing, rows, shard, packed)
    job.packed_bytes = packed.size
    tile_rows = rows * (
        job.chunk_steps if problem.backward else _up(job.group_size, job.step_tasks)
    )
    job.tile_bytes = _up(tile_rows * job.tile_row, LINE) * LINE
    weights_bytes = 8 * 2 * job.directions * len(Weights._fields)
    space, counters = lay_out_workspace(job, weights_bytes, shard.size)

    drivers = _drivers(job, problem)
    packs = drivers[0] in (pack_forward, pack_backward)
    packed_bytes = job.directions * job.packed_bytes
    packed_start = space.take(packed_bytes if packs else 0)
    sizes = space.size, packed_start, packed_bytes
    running = drivers, job.workers, problem.seconds
    return JobLayout(choice.kernel, choice.method, head_of(job), counters, *sizes, *running)


def lay_out_workspace(job: Job, tail_bytes: int, shard_bytes: int) -> tuple[Space, range]:
    """Place the job, what follows it, its queues, workers and shards. Also gives the counters."""
    space, shards = Space(), job.directions * job.shares
    space.take(JOB_BYTES + tail_bytes)
    job.counter = space.take(8)
    job.queue_bytes = (2 + job.owners) * LINE
    job.queues = space.take(shards * job.queue_bytes)
    counters = range(job.counter, space.size)
    panel_bytes = _up(job.ih.late * job.ih.panel_bytes, LINE) * LINE
    job.worker_bytes = WORKER_RECORD_BYTES + job.tile_bytes + panel_bytes + _PAGE
    job.worker_records = space.take(job.workers * job.worker_bytes)
    job.shard_bytes = shard_bytes + _PAGE
    job.shards = space.take(shards * job.shard_bytes)
    return space, counters


def head_of(job: Job) -> bytes:
    return array("q", islice(_words(job), _HEAD_WORDS)).tobytes()


def machine_fields(dtype: DType) -> dict[str, Any]:
    """Those of a `Job` that depend only on the CPU and the type."""
    target, (zeros, one) = machine.target(dtype.itemsize), machine.constants(dtype)
    return {
        "floats": machine.reader(dtype),
        "itemsize": target.itemsize,
        "vector_bytes": target.vector_bytes,
        "vector_size": target.lanes,
        "tile_vectors": target.tile_vectors,
        "unroll": target.unroll,
        "grain": target.tile_vectors if target.tile_vectors < PANEL_VECTORS else 1,
        "zeros": zeros,
        "one": one,
        "depth_block": _BLOCK_BYTES // (PANEL_VECTORS * target.vector_bytes),
    }


def _drivers(job: Job, problem: Problem) -> tuple[Callable[[int], None], ...]:
    in_place = job.method == IN_PLACE
    if not problem.backward:
        return (forward,) if in_place or problem.prepacked else (pack_forward, forward)
    # A tile reads whole vectors, so a last panel that ends inside one is always packed.
    ragged = any(matrix.depth % job.vector_size for matrix in (job.ih, job.hh, job.hr))
    drivers = [backward] if in_place and not ragged else [pack_backward, backward]
    if not job.finishes_sums or (problem.grad_x and job.directions == 2):
        drivers.append(finish_gradients)
    return tuple(drivers)


def _words(record: Any) -> Iterator[int]:
    for value in vars(record).values():
        if isinstance(value, int):
            yield value
        else:
            yield from _words(value)


def _new_job(problem: Problem, choice: Choice) -> Job:
    spec, target = problem.spec, machine.target(problem.spec.dtype.itemsize)
    owners = _up(choice.workers, spec.directions * choice.shares)
    ih, hh, hr = _matrices(spec)
    used_once = choice.shares == 1 and choice.chunk_steps == problem.T and not problem.prepacked
    ih.late = used_once and choice.method == "packed"
    return Job(
        B=problem.B,
        H=spec.hidden_size,
        P=spec.output_size,
        directions=spec.directions,
        projected=spec.proj_size > 0,
        c_states=spec.cell.c_states,
        reads_h=spec.cell.reads_h,
        saved_values=spec.cell.saved,
        tile_row=max(spec.cell.gates, spec.cell.saved, PANEL_VECTORS) * target.vector_bytes,
        ih=ih,
        hh=hh,
        hr=hr,
        routines=machine.routines(spec.cell, target),
        **machine_fields(spec.dtype),
        method=_METHODS[choice.method],
        out_of_cache=weight_count(spec) * hh.reader.itemsize > owners * CACHE_BYTES,
        chunk_steps=choice.chunk_steps,
        shares=choice.shares,
        workers=choice.workers,
        owners=owners,
        shard_workers=choice.shard_workers,
        paired=choice.pairing is not None,
    )


def _matrices(spec: LayerSpec) -> tuple[Matrix, Matrix, Matrix]:
    index, H, gates = Weights._fields.index, spec.hidden_size, spec.cell.gates
    reader, other = (machine.reader(spec.dtype, t) for t in (spec.matrix_type, spec.other_type))
    return (
        Matrix(index("weight_ih"), index("bias_ih") * spec.bias, gates, H, spec.input_size, reader),
        Matrix(
            index("weight_hh"), index("bias_hh") * spec.bias, gates, H, spec.output_size, reader
        ),
        Matrix(index("weight_hr"), 0, 1, spec.proj_size, H if spec.proj_size else 0, other),
    )


def row_pitch(job: Job, size: int) -> int:
    """An odd number of whole cache lines, so that a column does not crowd into a few cache sets."""
    return (_up(size * job.itemsize, CACHE_LINE) | 1) * CACHE_LINE


def _lay_out_forward(
    job: Job, pairing: Pairing | None, rows: int, shard: Space, packed: Space
) -> None:
    for matrix in job.ih, job.hh, job.hr:
        vectors = PANEL_VECTORS if matrix is job.hr else matrix.gates
        matrix.panel_units = vectors * job.vector_size // matrix.gates
        matrix.panels = _up(matrix.units, matrix.panel_units)
        reader = matrix.reader
        size = (1 + reader.scaled) * job.vector_bytes + matrix.depth * reader.vector_bytes
        matrix.panel_bytes = _up(vectors * size, job.vector_bytes) * job.vector_bytes
        matrix.packed = packed.take(0 if matrix.late else matrix.panels * matrix.panel_bytes)
    # A task's results fit in the first-level cache. Two for each owner leave one to steal.
    tasks = max(
        _up(job.hh.panels * rows, _TASK_ROWS * job.owners), 2 if job.shard_workers > 1 else 1
    )
    _divide_step(job, pairing, tasks * job.owners)
    job.carried = shard.take(job.paired * job.hh.panels * job.tile_row)

    tokens, gates = rows * job.chunk_steps, job.ih.gates
    job.h_row, job.local_row = (
        row_pitch(job, job.P),
        row_pitch(job, (job.c_states + job.reads_h) * job.H),
    )
    job.h, job.local = shard.take(2 * rows * job.h_row), shard.take(rows * job.local_row)
    job.ih.inputs_row, job.hr.inputs_row = row_pitch(job, job.ih.depth), row_pitch(job, job.H)
    job.ih.inputs = shard.take(tokens * job.ih.inputs_row)
    job.hr.inputs = shard.take(job.projected * rows * job.hr.inputs_row)
    if job.method == BLAS:
        job.from_x_row, job.from_x_block = row_pitch(job, gates * job.H), job.vector_bytes
        job.from_x = shard.take(tokens * job.from_x_row)
    else:
        job.from_x_row = gates * job.vector_bytes
        job.from_x_block = tokens * job.from_x_row
        job.from_x = shard.take(job.hh.panels * job.from_x_block)


def _lay_out_backward(
    job: Job, problem: Problem, pairing: Pairing | None, rows: int, shard: Space, packed: Space
) -> None:
    tokens, matrices = rows * job.chunk_steps, (job.ih, job.hh, job.hr)
    job.h_row, job.local_row = (
        row_pitch(job, job.P),
        row_pitch(job, (job.c_states + job.reads_h) * job.H),
    )
    job.h, job.local = shard.take(rows * job.h_row), shard.take(rows * job.local_row)
    job.carried = shard.take(job.paired * job.h_row)
    job.transposed_row = row_pitch(job, tokens)
    job.transposed = shard.take((max(job.ih.depth, job.H) + 1) * job.transposed_row)
    job.ih.panel_bytes = job.depth_block * PANEL_VECTORS * job.vector_bytes  # if it is packed late
    if job.method == BLAS or job.ih.late:
        job.from_x_row = row_pitch(job, job.ih.depth)
        job.from_x = shard.take(tokens * job.from_x_row)

    for matrix in matrices:
        columns = job.P if matrix is job.hr else matrix.gates * matrix.units  # W_hr's has grad_y
        matrix.inputs_row, matrix.grads_row = (
            row_pitch(job, matrix.depth + 1),
            row_pitch(job, columns),
        )
        matrix.inputs = shard.take(tokens * matrix.inputs_row)
        # Where the two products are only added, they have one gradient.
        shared = matrix is job.hh and not problem.spec.cell.split_gates
        matrix.grads = job.ih.grads if shared else shard.take(tokens * matrix.grads_row)
        if matrix is not job.ih or (problem.grad_x and job.method != BLAS):
            vectors = _up(matrix.depth, job.vector_size)
            grains = _up(vectors, job.grain)
            # Paired panels decide the bits, and so must not depend on the number of cores.
            parts = pairing.parts if pairing and matrix is job.hh else job.owners
            matrix.panels = min(grains, _up(vectors, PANEL_VECTORS * parts) * parts)
            packed_rows = 0 if matrix.late else matrix.gates * matrix.units
            matrix.packed = packed.take(packed_rows * vectors * job.vector_bytes)
    _divide_step(job, pairing, job.hh.panels)
    _lay_out_sums(job, _up(problem.T, job.chunk_steps), shard)


def _divide_step(job: Job, pairing: Pairing | None, unpaired_tasks: int) -> None:
    job.groups, job.group_size, job.step_tasks = 1, job.hh.panels, unpaired_tasks
    if pairing:
        job.group_size = _up(job.hh.panels, pairing.groups * pairing.parts) * pairing.parts
        job.groups, job.step_tasks = _up(job.hh.panels, job.group_size), job.owners


def _lay_out_sums(job: Job, chunks: int, shard: Space) -> None:
    job.finishes_sums = job.shares == 1 and chunks <= _PLAIN_CHUNKS and job.method != BLAS
    row = PANEL_VECTORS * job.vector_bytes
    for matrix in job.ih, job.hh, job.hr:
        panels = _up(matrix.gates * matrix.units * job.itemsize, row)
        if job.finishes_sums and chunks == 1:
            matrix.direct = matrix.depth - matrix.depth % (PANEL_VECTORS * job.vector_size)
        size = (matrix.depth + 1 - matrix.direct) * row
        matrix.sums_row, matrix.sums_panel = row, size
        if job.method == BLAS:
            matrix.sums_row, matrix.sums_panel = panels * row, row
        elif job.finishes_sums and chunks == job.shard_workers == 1:
            panels, matrix.sums_panel = 1, 0  # each is written out before the next is begun
        matrix.sums = shard.take(panels * size)
    job.sums_bytes = shard.size - job.ih.sums
    if chunks > _PLAIN_CHUNKS:
        job.fold_chunks = max(_PLAIN_CHUNKS // 2, math.isqrt(chunks))
        job.totals = shard.take(job.sums_bytes) - job.ih.sums
