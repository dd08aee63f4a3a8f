"""Turns a call's shape into a job: its buffers' places in scratch memory, and its stages."""

import functools
import math
import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from metalrnn.backend.cpu import machine
from metalrnn.backend.cpu.choice import (
    CACHE_BYTES,
    SERIAL_SECONDS,
    Call,
    Choice,
    Pairing,
    choose,
    weight_count,
)
from metalrnn.backend.protocol import LayerSpec, Weights
from metalrnn.refimpl.tuned.drivers import job as _job
from metalrnn.refimpl.tuned.drivers.backward import backward
from metalrnn.refimpl.tuned.drivers.forward import forward
from metalrnn.refimpl.tuned.drivers.job import JOB_BYTES, LINE, Job, Matrix
from metalrnn.refimpl.tuned.drivers.pack import pack_backward, pack_forward
from metalrnn.refimpl.tuned.drivers.schedule import WORKER_RECORD_BYTES
from metalrnn.refimpl.tuned.drivers.weight_gradients import finish_gradients
from metalrnn.refimpl.tuned.native import record_dtype
from metalrnn.refimpl.tuned.vector.cell import SAVED
from metalrnn.refimpl.tuned.vector.matrix import CACHE_LINE, PANEL_VECTORS


def field_offset(field: str) -> int:
    return int(record_dtype(Job).fields[field][1])  # type: ignore[index]


CALL_FIELDS = field_offset("T")
_GRADIENT_FIELDS = field_offset("grad_x")

_METHODS = {"packed": _job.PACKED, "in_place": _job.IN_PLACE, "blas": _job.BLAS}
_PAGE = 4096  # parts the threads' memory: a core fetches ahead as far as the end of a page
_BLOCK_BYTES = 64 << 10  # of a panel. Shorter blocks cost more in starting and ending their tiles
_TASK_ROWS = 48  # rows times blocks of units
_PLAIN_CHUNKS = 64  # the most that are added one after another, if the call is short enough


class Plan(NamedTuple):
    kernel: str
    image: bytes  # the start of the scratch memory, but for the fields that change with each call
    write: Callable[..., None]  # writes those fields, and the weights after them
    counters: slice  # the part of it that each stage needs afresh
    cancelled: int
    scratch_bytes: int
    packed: int  # where in the scratch the packed weights go, unless the layer keeps them
    packed_bytes: int
    keeps_packed: bool  # if so, the first stage is needed only once
    stages: tuple[Any, ...]  # compiled drivers
    workers: int
    oversubscribed: bool  # whether the thread count is above the number of cores
    seconds: float  # roughly, on one core

    @property
    def is_short(self) -> bool:
        """If so it serves any thread count. Looking that up costs a fifth of a streaming step."""
        return self.workers == 1 and self.seconds < SERIAL_SECONDS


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
def plan(call: Call, threads: int, cores: int, preferred: frozenset[str]) -> Plan:
    choice = choose(call, threads, cores, preferred)
    job = _new_job(call, choice)
    rows = _up(call.B, job.shares)
    shard, packed = Space(), Space()
    if call.backward:
        _lay_out_backward(job, call, choice.pairing, rows, shard, packed)
    else:
        _lay_out_forward(job, choice.pairing, rows, shard, packed)
    job.shard_bytes, job.packed_bytes = shard.size + _PAGE, packed.size

    space, shards = Space(), job.directions * job.shares
    space.take(JOB_BYTES + 8 * 2 * job.directions * len(Weights._fields))
    job.cancelled, job.counter = space.take(8), space.take(8)
    job.queue_bytes = (2 + job.owners) * LINE
    job.queues = space.take(shards * job.queue_bytes)
    counters = slice(job.counter, space.size)
    tile_rows = rows * (job.chunk_steps if call.backward else _up(job.group_size, job.step_tasks))
    job.tile_bytes = _up(tile_rows * SAVED * job.vector_bytes, LINE) * LINE
    panel_bytes = _up(job.ih.late * job.ih.panel_bytes, LINE) * LINE
    job.worker_bytes = WORKER_RECORD_BYTES + job.tile_bytes + panel_bytes + _PAGE
    job.worker_records = space.take(job.workers * job.worker_bytes)
    job.shards = space.take(shards * job.shard_bytes)

    machine.script_player()  # now, so that a repeat of this call has nothing to compile
    stages = _stages(job, call)
    packs = stages[0] in (pack_forward, pack_backward)
    keeps_packed = packs and call.frozen
    packed_bytes = job.directions * job.packed_bytes
    packed_start = space.take(packed_bytes if packs and not keeps_packed else 0)
    return Plan(
        kernel=choice.kernel,
        image=array("q", words_of(job)).tobytes().ljust(counters.stop, b"\0"),
        write=_call_fields(call).pack_into,
        counters=counters,
        cancelled=job.cancelled,
        scratch_bytes=space.size,
        packed=packed_start,
        packed_bytes=packed_bytes,
        keeps_packed=keeps_packed,
        stages=tuple(map(machine.driver, stages)),
        workers=job.workers,
        oversubscribed=threads > cores,
        seconds=call.seconds,
    )


def _stages(job: Job, call: Call) -> Sequence[Callable[[int], None]]:
    in_place = job.method == _job.IN_PLACE
    if not call.backward:
        return [forward] if in_place else [pack_forward, forward]
    # A tile reads whole vectors, so a last panel that ends inside one is always packed.
    ragged = any(matrix.depth % job.vector_size for matrix in (job.ih, job.hh, job.hr))
    stages = [backward] if in_place and not ragged else [pack_backward, backward]
    if not job.finishes_sums or (call.grad_x and job.directions == 2):
        stages.append(finish_gradients)
    return stages


def _call_fields(call: Call) -> struct.Struct:
    """A forward pass leaves the gradients' fields, which come last, at zero."""
    unused = 0 if call.backward else JOB_BYTES - _GRADIENT_FIELDS
    weights = (1 + call.backward) * call.spec.directions * len(Weights._fields)
    return struct.Struct(f"{(JOB_BYTES - CALL_FIELDS - unused) // 8}q{unused}x{8 * weights}s")


def words_of(record: Any) -> Iterator[int]:
    for value in vars(record).values():
        if isinstance(value, int):
            yield value
        else:
            yield from words_of(value)


def _new_job(call: Call, choice: Choice) -> Job:
    spec, target = call.spec, machine.target(call.spec.dtype.itemsize)
    owners = _up(choice.workers, spec.directions * choice.shares)
    ih, hh, hr = _matrices(spec)
    used_once = choice.shares == 1 and choice.chunk_steps == call.T and not call.frozen
    ih.late = used_once and choice.method == "packed"
    zeros, one = machine.constants(spec.dtype)
    return Job(
        B=call.B,
        H=spec.hidden_size,
        P=spec.output_size,
        directions=spec.directions,
        projected=spec.proj_size > 0,
        memory_is_h=spec.cell == "gru",
        ih=ih,
        hh=hh,
        hr=hr,
        routines=machine.routines(spec.cell, target),
        itemsize=target.itemsize,
        vector_bytes=target.vector_bytes,
        vector_size=target.lanes,
        tile_vectors=target.tile_vectors,
        unroll=target.unroll,
        grain=target.tile_vectors if target.tile_vectors < PANEL_VECTORS else 1,
        zeros=zeros,
        one=one,
        method=_METHODS[choice.method],
        out_of_cache=weight_count(spec) * target.itemsize > owners * CACHE_BYTES,
        depth_block=_BLOCK_BYTES // (PANEL_VECTORS * target.vector_bytes),
        chunk_steps=choice.chunk_steps,
        shares=choice.shares,
        workers=choice.workers,
        owners=owners,
        shard_workers=choice.shard_workers,
        paired=choice.pairing is not None,
    )


def _matrices(spec: LayerSpec) -> tuple[Matrix, Matrix, Matrix]:
    place, H = Weights._fields.index, spec.hidden_size
    return (
        Matrix(place("weight_ih"), place("bias_ih") * spec.bias, spec.gates, H, spec.input_size),
        Matrix(place("weight_hh"), place("bias_hh") * spec.bias, spec.gates, H, spec.output_size),
        Matrix(place("weight_hr"), 0, 1, spec.proj_size, H if spec.proj_size else 0),
    )


def _row(job: Job, size: int) -> int:
    """An odd number of whole cache lines, so that a column does not crowd into a few cache sets."""
    return (_up(size * job.itemsize, CACHE_LINE) | 1) * CACHE_LINE


def _lay_out_forward(
    job: Job, pairing: Pairing | None, rows: int, shard: Space, packed: Space
) -> None:
    for matrix in job.ih, job.hh, job.hr:
        vectors = PANEL_VECTORS if matrix is job.hr else matrix.gates
        matrix.panel_units = vectors * job.vector_size // matrix.gates
        matrix.panels = _up(matrix.units, matrix.panel_units)
        matrix.panel_bytes = (1 + matrix.depth) * vectors * job.vector_bytes
        matrix.packed = packed.take(0 if matrix.late else matrix.panels * matrix.panel_bytes)
    # A task's results fit in the first-level cache. Two for each owner leave one to steal.
    tasks = max(
        _up(job.hh.panels * rows, _TASK_ROWS * job.owners), 2 if job.shard_workers > 1 else 1
    )
    _divide_step(job, pairing, tasks * job.owners)
    job.carried = shard.take(job.paired * job.hh.panels * PANEL_VECTORS * job.vector_bytes)

    tokens, gates = rows * job.chunk_steps, job.ih.gates
    job.h_row, job.memory_row = _row(job, job.P), _row(job, job.H)
    job.h, job.memory = shard.take(2 * rows * job.h_row), shard.take(rows * job.memory_row)
    job.ih.inputs_row, job.hr.inputs_row = _row(job, job.ih.depth), _row(job, job.H)
    job.ih.inputs = shard.take(tokens * job.ih.inputs_row)
    job.hr.inputs = shard.take(job.projected * rows * job.hr.inputs_row)
    if job.method == _job.BLAS:
        job.from_x_row, job.from_x_block = _row(job, gates * job.H), job.vector_bytes
        job.from_x = shard.take(tokens * job.from_x_row)
    else:
        job.from_x_row = gates * job.vector_bytes
        job.from_x_block = tokens * job.from_x_row
        job.from_x = shard.take(job.hh.panels * job.from_x_block)


def _lay_out_backward(
    job: Job, call: Call, pairing: Pairing | None, rows: int, shard: Space, packed: Space
) -> None:
    tokens, matrices = rows * job.chunk_steps, (job.ih, job.hh, job.hr)
    job.h_row, job.memory_row = _row(job, job.P), _row(job, job.H)
    job.h, job.memory = shard.take(rows * job.h_row), shard.take(rows * job.memory_row)
    job.carried = shard.take(job.paired * job.h_row)
    job.transposed_row = _row(job, tokens)
    job.transposed = shard.take((max(job.ih.depth, job.H) + 1) * job.transposed_row)
    job.ih.panel_bytes = job.depth_block * PANEL_VECTORS * job.vector_bytes  # if it is packed late
    if job.method == _job.BLAS or job.ih.late:
        job.from_x_row = _row(job, job.ih.depth)
        job.from_x = shard.take(tokens * job.from_x_row)

    for matrix in matrices:
        columns = job.P if matrix is job.hr else matrix.gates * matrix.units  # hr's holds grad_y
        matrix.inputs_row, matrix.grads_row = _row(job, matrix.depth + 1), _row(job, columns)
        matrix.inputs = shard.take(tokens * matrix.inputs_row)
        shared = matrix is job.hh and not job.memory_is_h  # an LSTM's two products are only added
        matrix.grads = job.ih.grads if shared else shard.take(tokens * matrix.grads_row)
        if matrix is not job.ih or (call.grad_x and job.method != _job.BLAS):
            vectors = _up(matrix.depth, job.vector_size)
            grains = _up(vectors, job.grain)
            # Paired panels decide the bits, and so must not depend on the number of cores.
            parts = pairing.parts if pairing and matrix is job.hh else job.owners
            matrix.panels = min(grains, _up(vectors, PANEL_VECTORS * parts) * parts)
            packed_rows = 0 if matrix.late else matrix.gates * matrix.units
            matrix.packed = packed.take(packed_rows * vectors * job.vector_bytes)
    _divide_step(job, pairing, job.hh.panels)
    _lay_out_sums(job, _up(call.T, job.chunk_steps), shard)


def _divide_step(job: Job, pairing: Pairing | None, unpaired_tasks: int) -> None:
    job.groups, job.group_size, job.step_tasks = 1, job.hh.panels, unpaired_tasks
    if pairing:
        job.group_size = _up(job.hh.panels, pairing.groups * pairing.parts) * pairing.parts
        job.groups, job.step_tasks = _up(job.hh.panels, job.group_size), job.owners


def _lay_out_sums(job: Job, chunks: int, shard: Space) -> None:
    job.finishes_sums = job.shares == 1 and chunks <= _PLAIN_CHUNKS and job.method != _job.BLAS
    row = PANEL_VECTORS * job.vector_bytes
    for matrix in job.ih, job.hh, job.hr:
        panels = _up(matrix.gates * matrix.units * job.itemsize, row)
        if job.finishes_sums and chunks == 1:
            matrix.direct = matrix.depth - matrix.depth % (PANEL_VECTORS * job.vector_size)
        size = (matrix.depth + 1 - matrix.direct) * row
        matrix.sums_row, matrix.sums_panel = row, size
        if job.method == _job.BLAS:
            matrix.sums_row, matrix.sums_panel = panels * row, row
        elif job.finishes_sums and chunks == job.shard_workers == 1:
            panels, matrix.sums_panel = 1, 0  # each is written out before the next is begun
        matrix.sums = shard.take(panels * size)
    job.sums_bytes = shard.size - job.ih.sums
    if chunks > _PLAIN_CHUNKS:
        job.fold_chunks = max(_PLAIN_CHUNKS // 2, math.isqrt(chunks))
        job.totals = shard.take(job.sums_bytes) - job.ih.sums
