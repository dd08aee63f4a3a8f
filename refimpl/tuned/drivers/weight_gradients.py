"""The gradients of the weights: summed by each shard, and then over the shards in a fixed order.

A shard sums their transposes, inputs.T @ grads, so that a small input size wastes no vector lanes.
If one chunk is the whole call, whole panels of grads.T @ inputs go straight to the caller instead.
Rounding errors stay small over millions of steps because the sum has levels: registers, the shard's
`sums`, and for a long call its `totals`.
"""

from metalrnn.refimpl.tuned.drivers.job import BLAS, Job, Matrix, Worker, job_at
from metalrnn.refimpl.tuned.drivers.pack import vectors_in
from metalrnn.refimpl.tuned.drivers.product import multiply, multiply_by_blas, region
from metalrnn.refimpl.tuned.drivers.schedule import next_number, next_task, share
from metalrnn.refimpl.tuned.drivers.shard import copy, gradient_address, tokens_before
from metalrnn.refimpl.tuned.jit import helper
from metalrnn.refimpl.tuned.native import call
from metalrnn.refimpl.tuned.vector.matrix import PANEL_VECTORS, TILE_ROWS

_ELEMENTS_A_TASK = 1 << 15


@helper
def is_trained(job: Job, matrix: Matrix, direction: int) -> bool:
    """Whether the caller wants this weight's gradient. A layer without the weight wants none."""
    return gradient_address(job, direction, matrix.weight) != 0


@helper
def _wanted_rows(job: Job, matrix: Matrix, direction: int) -> tuple[int, int]:
    """The columns of the gradient that the caller wants from `sums`. The last is the bias's."""
    weight = is_trained(job, matrix, direction)
    bias = matrix.bias != 0 and gradient_address(job, direction, matrix.bias) != 0
    return matrix.direct if weight else matrix.depth, matrix.depth + bias


@helper
def _panels(job: Job, matrix: Matrix) -> int:
    return (vectors_in(job, matrix.gates * matrix.units) + PANEL_VECTORS - 1) // PANEL_VECTORS


@helper
def add_chunk(job: Job, me: Worker, rows: int, chunk: int, last: bool) -> None:
    """The phases that add a chunk's rows to the shard's sums."""
    period = job.fold_chunks or job.T
    started = chunk % period != 0
    for matrix in (job.ih, job.hh, job.hr):
        low, high = _wanted_rows(job, matrix, me.direction)
        direct = matrix.direct != 0 and is_trained(job, matrix, me.direction)
        if low < high and job.method == BLAS:
            while next_task(job, me, 1, 0):
                _add_by_blas(job, me, matrix, rows, started)
        elif low < high or direct:
            while next_task(job, me, job.owners, 0):
                _transpose_inputs(job, me, matrix, rows)
            while next_task(job, me, _panels(job, matrix), chunk & 1):
                if direct:
                    _write_directly(job, me, matrix, rows)
                if low < high:
                    _add_panel(job, me, matrix, rows, started)
                if last and job.finishes_sums:  # while the panel is in the cache
                    _finish_panel(job, matrix, me.direction, me.task)

    due = job.fold_chunks != 0 and (last or (chunk + 1) % period == 0)
    while next_task(job, me, job.owners if due else 0, 0):
        low, high = share(job.sums_bytes // job.itemsize, job.owners, me.task)
        sums = me.shard + job.ih.sums + low * job.itemsize
        if chunk < period:
            copy(job, (sums + job.totals, 0), (sums, 0), 1, high - low)
        else:
            call(job.routines.add, sums + job.totals, 0, sums, 0, 1, high - low)


@helper
def _add_by_blas(job: Job, me: Worker, matrix: Matrix, rows: int, started: bool) -> None:
    low, high = _wanted_rows(job, matrix, me.direction)
    out = (me.shard + matrix.sums + low * matrix.sums_row, matrix.sums_row)
    inputs = (me.shard + matrix.inputs + low * job.itemsize, matrix.inputs_row)
    grads = (me.shard + matrix.grads, matrix.grads_row)
    shape = (high - low, matrix.gates * matrix.units, rows)
    multiply_by_blas(job, me, out, inputs, grads, shape, (True, False), started)


@helper
def _transpose_inputs(job: Job, me: Worker, matrix: Matrix, rows: int) -> None:
    """Tiles reach their full speed only on operands that they can read in order."""
    columns = matrix.depth + 1 - matrix.direct
    low, high = share(vectors_in(job, columns), job.owners, me.task)
    first, end = low * job.vector_size, min(high * job.vector_size, columns)
    out = (me.shard + job.transposed + first * job.transposed_row, job.transposed_row)
    inputs = (me.shard + matrix.inputs + (matrix.direct + first) * job.itemsize, matrix.inputs_row)
    call(job.floats.transpose, out, inputs, rows, max(end - first, 0))


@helper
def _write_directly(job: Job, me: Worker, matrix: Matrix, rows: int) -> None:
    """A panel's rows of the weight's gradient, in its `direct` columns."""
    size, width = job.itemsize, PANEL_VECTORS * job.vector_size
    first = me.task * width
    height = min(width, matrix.gates * matrix.units - first)
    grads = (me.tile, rows * size)
    source = (me.shard + matrix.grads + first * size, matrix.grads_row)
    call(job.floats.transpose, grads, source, rows, height)

    row = matrix.depth * size
    start = gradient_address(job, me.direction, matrix.weight) + first * row
    for column in range(0, matrix.direct, width):
        out = (start + column * size, row)
        inputs = (me.shard + matrix.inputs + column * size, matrix.inputs_row)
        ahead = region(start + width * (row + column * size), width * width * size)  # the next task
        shape = (height, PANEL_VECTORS, rows)
        multiply(job, out, (job.zeros, 0), grads, inputs, (job.floats, 0), shape, ahead, 0)


@helper
def _add_panel(job: Job, me: Worker, matrix: Matrix, rows: int, started: bool) -> None:
    low, high = _wanted_rows(job, matrix, me.direction)
    first = me.task * PANEL_VECTORS
    vectors = min(PANEL_VECTORS, vectors_in(job, matrix.gates * matrix.units) - first)
    panel = grads = (me.shard + matrix.grads + first * job.vector_bytes, matrix.grads_row)
    if job.out_of_cache and high - low > TILE_ROWS:  # the rows of large layers lie pages apart
        panel = (me.tile, vectors * job.vector_bytes)
        copy(job, panel, grads, rows, vectors * job.vector_size)

    row, skipped = matrix.sums_row, low - matrix.direct
    out = (me.shard + matrix.sums + me.task * matrix.sums_panel + skipped * row, row)
    inputs = (me.shard + job.transposed + skipped * job.transposed_row, job.transposed_row)
    ahead = region(out[0] + TILE_ROWS * row, (high - low) * row)  # the sums of the next tile
    addend = out if started else (job.zeros, 0)
    multiply(
        job, out, addend, inputs, panel, (job.floats, 0), (high - low, vectors, rows), ahead, 0
    )


def finish_gradients(address: int) -> None:
    """Add up the shards' results, into the caller's arrays."""
    job = job_at(address)
    task, earlier = next_number(job), 0
    for direction in range(job.directions):
        for matrix in (job.ih, job.hh, job.hr):
            panels = 0 if job.finishes_sums else _panels(job, matrix)
            while task < earlier + panels:
                _finish_panel(job, matrix, direction, task - earlier)
                task = next_number(job)
            earlier += panels

    count = tokens_before(job, job.T) * job.ih.depth if job.reverse_grad_x.address else 0
    while (task - earlier) * _ELEMENTS_A_TASK < count:
        first = (task - earlier) * _ELEMENTS_A_TASK
        out = job.grad_x.address + first * job.itemsize
        reverse = job.reverse_grad_x.address + first * job.itemsize
        call(job.routines.add, out, 0, reverse, 0, 1, min(_ELEMENTS_A_TASK, count - first))
        task = next_number(job)


@helper
def _finish_panel(job: Job, matrix: Matrix, direction: int, panel: int) -> None:
    low, high = _wanted_rows(job, matrix, direction)
    size, depth, row = job.itemsize, matrix.depth, matrix.sums_row
    first = panel * PANEL_VECTORS * job.vector_size
    columns = min(PANEL_VECTORS * job.vector_size, matrix.gates * matrix.units - first)
    shard = job.base + job.shards + direction * job.shares * job.shard_bytes
    sums = shard + matrix.sums + job.totals + panel * matrix.sums_panel
    wanted = (sums + (low - matrix.direct) * row, row)
    for other in range(1, job.shares):
        addend = (wanted[0] + other * job.shard_bytes, row)
        call(job.routines.add, wanted, addend, high - low, columns)
    if low < depth:
        out = gradient_address(job, direction, matrix.weight) + (first * depth + low) * size
        call(job.floats.transpose, out, depth * size, wanted, depth - low, columns)
    if high > depth:
        out = gradient_address(job, direction, matrix.bias) + first * size
        copy(job, (out, 0), (wanted[0] + (depth - low) * row, 0), 1, columns)
