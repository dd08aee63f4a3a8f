"""The gradients of the weights: summed by each lane, and then over the lanes in a fixed order.

A lane sums their transposes, inputs.T @ grads, so that a small input size wastes no vector lanes.
Rounding errors stay small over millions of steps because the sum has levels: registers, the lane's
`sums`, and for a long call its `totals`.
"""

from metalrnn.refimpl._jit import helper
from metalrnn.refimpl._job import BLAS, Job, Matrix, Worker, job_at
from metalrnn.refimpl._lane import copy, gradient_array
from metalrnn.refimpl._native import call, data
from metalrnn.refimpl._pack import vectors_in
from metalrnn.refimpl._product import DEPTH_BLOCK, multiply_block, multiply_by_blas
from metalrnn.refimpl._schedule import next_number, next_task, share
from metalrnn.refimpl._simd_matrix import PANEL_VECTORS, TILE_ROWS

_ELEMENTS_A_TASK = 1 << 15


@helper
def _wanted_rows(job: Job, matrix: Matrix, direction: int) -> tuple[int, int]:
    """The rows of a matrix's sums that the caller has asked for. The last is the bias's."""
    weight = gradient_array(job, direction, matrix.weight) != 0
    bias = matrix.bias != 0 and gradient_array(job, direction, matrix.bias) != 0
    return 0 if weight else matrix.depth, matrix.depth + bias


@helper
def _panels(job: Job, matrix: Matrix) -> int:
    return (vectors_in(job, matrix.gates * matrix.units) + PANEL_VECTORS - 1) // PANEL_VECTORS


@helper
def add_chunk(job: Job, me: Worker, rows: int, chunk: int, last: bool) -> None:
    """The phases that add a chunk's rows to the lane's sums."""
    period = job.fold_chunks or job.T
    for matrix in (job.ih, job.hh, job.hr):
        low, high = _wanted_rows(job, matrix, me.direction)
        tasks = 1 if job.method == BLAS else _panels(job, matrix)
        while next_task(job, me, tasks if low < high else 0, chunk & 1):
            _add_panel(job, me, matrix, me.task, rows, chunk % period != 0)

    due = job.fold_chunks != 0 and (last or (chunk + 1) % period == 0)
    while next_task(job, me, job.slots if due else 0, 0):
        low, high = share(job.sums_bytes // job.itemsize, job.slots, me.task)
        sums = me.lane + job.ih.sums + low * job.itemsize
        if chunk < period:
            copy(job, (sums + job.totals, 0), (sums, 0), 1, high - low)
        else:
            call(job.routines.add, sums + job.totals, 0, sums, 0, 1, high - low)


@helper
def _add_panel(job: Job, me: Worker, matrix: Matrix, panel: int, rows: int, started: bool) -> None:
    low, high = _wanted_rows(job, matrix, me.direction)
    columns = matrix.gates * matrix.units
    out = (
        me.lane + matrix.sums + panel * matrix.sums_panel + low * matrix.sums_row,
        matrix.sums_row,
    )
    inputs = me.lane + matrix.inputs + low * job.itemsize
    grads = me.lane + matrix.grads + panel * PANEL_VECTORS * job.vector_bytes
    if job.method == BLAS:
        left, right = (inputs, matrix.inputs_row), (grads, matrix.grads_row)
        shape = (high - low, columns, rows)
        multiply_by_blas(job, me, out, left, right, shape, (True, False), started)
        return
    vectors = min(PANEL_VECTORS, vectors_in(job, columns) - panel * PANEL_VECTORS)
    addend = out if started else (job.zeros, 0)
    ahead = (out[0] + TILE_ROWS * out[1], (high - low) * out[1])  # the sums of the next tile
    blocks = max((rows + DEPTH_BLOCK // 2) // DEPTH_BLOCK, 1)
    for block in range(blocks):
        first, end = share(rows, blocks, block)
        transposed = (inputs + first * matrix.inputs_row, job.itemsize, matrix.inputs_row)
        right = (grads + first * matrix.grads_row, matrix.grads_row)
        shape = (high - low, vectors, end - first)
        multiply_block(job, out, addend, transposed, right, shape, ahead)
        addend, ahead = out, (0, 0)


def finish_gradients(address: int) -> None:
    """Add up the lanes' results, into the caller's arrays."""
    job = job_at(address)
    task, earlier = next_number(job), 0
    for direction in range(job.directions):
        for matrix in (job.ih, job.hh, job.hr):
            panels = _panels(job, matrix)
            while task < earlier + panels:
                _finish_panel(job, matrix, direction, task - earlier)
                task = next_number(job)
            earlier += panels

    count = job.T * job.B * job.ih.depth if job.reverse_grad_x else 0
    while (task - earlier) * _ELEMENTS_A_TASK < count:
        first = (task - earlier) * _ELEMENTS_A_TASK
        out = data(job.grad_x) + first * job.itemsize
        reverse = data(job.reverse_grad_x) + first * job.itemsize
        call(job.routines.add, out, 0, reverse, 0, 1, min(_ELEMENTS_A_TASK, count - first))
        task = next_number(job)


@helper
def _finish_panel(job: Job, matrix: Matrix, direction: int, panel: int) -> None:
    low, high = _wanted_rows(job, matrix, direction)
    size, depth, row = job.itemsize, matrix.depth, matrix.sums_row
    first = panel * PANEL_VECTORS * job.vector_size
    columns = min(PANEL_VECTORS * job.vector_size, matrix.gates * matrix.units - first)
    lane = job.base + job.lanes + direction * job.shares * job.lane_bytes
    sums = lane + matrix.sums + job.totals + panel * matrix.sums_panel
    for other in range(1, job.shares):
        wanted = sums + low * row
        addend = (wanted + other * job.lane_bytes, row)
        call(job.routines.add, wanted, row, addend, high - low, columns)
    for vector in range(vectors_in(job, depth - low)):
        k = vector * job.vector_size
        out = data(gradient_array(job, direction, matrix.weight)) + (first * depth + k) * size
        count = min(job.vector_size, depth - k)
        call(job.routines.transpose, out, depth * size, sums + k * row, row, count, columns)
    if high > depth:
        out = data(gradient_array(job, direction, matrix.bias)) + first * size
        copy(job, (out, 0), (sums + depth * row, 0), 1, columns)
