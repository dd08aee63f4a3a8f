"""The time loop of a traced cell, for either pass. Its rows and tasks are those of any job.

A step is a list of parts. Each is a phase's routine, which takes one row at a time, or a product.
A shard holds the `work` of each of its rows: backend/traced/code.py says what is in that.
"""

from dataclasses import dataclass

from metalrnn.refimpl.tuned.drivers.job import JOB_BYTES, Array, Job, Worker, job_at
from metalrnn.refimpl.tuned.drivers.pack import vectors_in
from metalrnn.refimpl.tuned.drivers.product import NOTHING, multiply, region
from metalrnn.refimpl.tuned.drivers.schedule import (
    cancelled,
    close_shard,
    join_shard,
    new_worker,
    next_number,
    next_task,
    share,
)
from metalrnn.refimpl.tuned.drivers.shard import (
    Rows,
    batch_row,
    go_to,
    length,
    read_rows,
    write_rows,
    zero,
)
from metalrnn.refimpl.tuned.jit import helper
from metalrnn.refimpl.tuned.native import call, record_at, record_dtype


@dataclass
class Scan:
    """It follows the `Job`, and its parts follow it. Offsets and pitches are in bytes."""

    runs_back: int
    state: int  # these four are widths, in elements
    totals: int
    result_width: int
    saved_width: int  # 0 unless this pass writes `saved`
    state_pitch: int
    work_pitch: int
    row_tasks: int
    parts: int
    ends: Array
    steps: Array
    fixed: Array
    initial: Array
    saved: Array
    grad_y: Array
    result: Array
    final: Array


@dataclass
class Part:
    routine: int  # its address; 0 for a product
    from_state: int
    left: int
    out: int
    depth: int
    width: int
    panel_vectors: int  # the last panel may have fewer
    panels: int
    packed: int  # (panels, depth, panel_vectors), from the start of the job's packed weights
    matrix: Array  # the caller's, as (1, depth, width)


_scan_at, _part_at = record_at(Scan), record_at(Part)
SCAN_BYTES, PART_BYTES = record_dtype(Scan).itemsize, record_dtype(Part).itemsize


@helper
def _part(job: Job, index: int) -> Part:
    return _part_at(job.base + JOB_BYTES + SCAN_BYTES + index * PART_BYTES)


@helper
def _panel(job: Job, part: Part, panel: int) -> tuple[Rows, int, int]:
    """A packed panel, its first column and its number of columns."""
    row, most = part.panel_vectors * job.vector_bytes, part.panel_vectors * job.vector_size
    address = job.packed + part.packed + panel * part.depth * row
    return (address, row), panel * most, min(most, part.width - panel * most)


def pack_scan(address: int) -> None:
    """A task is a panel."""
    job = job_at(address)
    task, earlier = next_number(job), 0
    for index in range(_scan_at(address + JOB_BYTES).parts):
        part = _part(job, index)
        while task < earlier + part.panels:
            out, first, columns = _panel(job, part, task - earlier)
            if columns % job.vector_size:
                zero(job, out, part.depth, out[1] // job.itemsize)
            row, step = part.matrix.row, part.matrix.element
            source = part.matrix.address + first * step
            if row == job.itemsize:
                call(job.floats.transpose, out, source, step, columns, part.depth)
            else:
                call(job.routines.copy, out, source, row, step, part.depth, columns)
            task = next_number(job)
        earlier += part.panels


def scan(address: int) -> None:
    job, own = job_at(address), _scan_at(address + JOB_BYTES)
    number = next_number(job)
    if number >= job.workers:
        return
    me = new_worker(job, number)
    while join_shard(job, me):
        me.direction = own.runs_back
        while next_task(job, me, 1, 0):
            _begin(job, me, own)
        for step in range(job.T):
            if cancelled(job):
                return
            go_to(job, me, step)
            for index in range(own.parts):
                part = _part(job, index)
                while next_task(job, me, part.panels or own.row_tasks, step & (part.panels > 0)):
                    if part.routine:
                        _take_rows(job, me, own, part.routine, index + 1 == own.parts)
                    else:
                        _multiply(job, me, own, part)
        close_shard(job, me)
        while next_task(job, me, 1, 0):
            _finish(job, me, own)


@helper
def _state(me: Worker, own: Scan, t: int) -> Rows:
    """The copy of the state that the step at time t reads."""
    return me.shard + (t & 1) * own.state_pitch, own.work_pitch


@helper
def _begin(job: Job, me: Worker, own: Scan) -> None:
    """Both copies take the initial state, since a short row may join at any step."""
    zero(job, (me.shard, own.work_pitch), me.rows, own.work_pitch // job.itemsize)
    for t in range(2):
        read_rows(job, me, _state(me, own, t), own.initial, (0, 0), (0, me.rows), own.state)


@helper
def _finish(job: Job, me: Worker, own: Scan) -> None:
    for r in range(me.rows):
        state = _state(me, own, 1 if own.runs_back else length(job, me, r))
        write_rows(job, me, state, own.final, (0, 0), (r, r + 1), own.state)
    totals = me.shard + 2 * own.state_pitch, own.work_pitch
    write_rows(job, me, totals, own.final, (0, own.state), (0, me.rows), own.totals)


@helper
def _row_of(array: Array, t: int, b: int) -> int:
    return array.address + t * array.plane + b * array.row


@helper
def _take_rows(job: Job, me: Worker, own: Scan, routine: int, is_last: bool) -> None:
    t, (first, end) = me.t, share(me.rows, own.row_tasks, me.task)
    for r in range(first, min(end, me.live)):
        b, at = batch_row(job, me, r), r * own.work_pitch
        call(
            routine,
            (me.shard + at, _state(me, own, t)[0] + at, _state(me, own, t + 1)[0] + at),
            (_row_of(own.ends, t, b), _row_of(own.steps, t, b), _row_of(own.fixed, t, b)),
            (_row_of(own.saved, t, b), _row_of(own.grad_y, t, b), _row_of(own.result, t, b)),
        )
    if is_last and end > me.live:
        padding = max(first, me.live), end
        write_rows(job, me, (0, 0), own.result, (t, 0), padding, own.result_width)
        write_rows(job, me, (0, 0), own.saved, (t, 0), padding, own.saved_width)


@helper
def _multiply(job: Job, me: Worker, own: Scan, part: Part) -> None:
    panel, first, columns = _panel(job, part, me.task)
    left = (_state(me, own, me.t)[0] if part.from_state else me.shard) + part.left, own.work_pitch
    out = me.shard + part.out + first * job.itemsize, own.work_pitch
    size, ahead = part.depth * panel[1], NOTHING
    if job.out_of_cache:  # odd steps take the panels from last to first
        ahead = region(panel[0] + (-size if me.step & 1 else size), size)
    shape = me.live, vectors_in(job, columns), part.depth
    multiply(job, out, (job.zeros, 0), left, panel, (job.floats, 0), shape, ahead, job.out_of_cache)
