"""Backpropagation through time, for every cell type and float width.

A chunk's steps leave the gradients of their gates in the shard. The chunk's share of grad_x and of
the weights' gradients is taken from there at once, while they are still in the cache.
"""

from metalrnn.refimpl.tuned.drivers.job import BLAS, Job, Matrix, Worker, job_at
from metalrnn.refimpl.tuned.drivers.pack import backward_panel, copy_padded, vectors_in
from metalrnn.refimpl.tuned.drivers.paired import group_panels, multiply_paired, next_panels
from metalrnn.refimpl.tuned.drivers.product import (
    NOTHING,
    Region,
    multiply,
    multiply_by_blas,
    region,
)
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
    Span,
    add_rows,
    chunk_edge,
    copy,
    every_c_start,
    go_to,
    live_rows,
    local_state,
    read_rows,
    saved_block,
    stored_rows,
    tokens_before,
    weight_address,
    write_rows,
    zero,
    zero_reset_locals,
    zero_reset_rows,
)
from metalrnn.refimpl.tuned.drivers.weight_gradients import add_chunk, is_trained
from metalrnn.refimpl.tuned.jit import helper
from metalrnn.refimpl.tuned.native import call


def backward(address: int) -> None:
    job = job_at(address)
    number = next_number(job)
    if number >= job.workers:
        return
    me = new_worker(job, number)
    while join_shard(job, me):
        while next_task(job, me, 1, 0):
            _start_shard(job, me)
        end, chunk = job.T, 0
        while end > 0 and not cancelled(job):
            first = chunk_edge(job, me, end, -1)
            while next_task(job, me, job.owners, 0):
                _gather(job, me, first, end, me.task)
            rows = _run_steps(job, me, first, end)
            tasks = 1 if job.method == BLAS else job.owners if job.ih.late else job.ih.panels
            while next_task(job, me, tasks if job.grad_x.address else 0, 0):
                _input_gradient(job, me, me.task, (first, end), rows)
            add_chunk(job, me, rows, chunk, first == 0)
            end, chunk = first, chunk + 1
        close_shard(job, me)
        while next_task(job, me, 1, 0):
            _store_state(job, me)


@helper
def _start_shard(job: Job, me: Worker) -> None:
    start, all_rows = (me.direction, 0), (0, me.rows)
    read_rows(job, me, (me.shard + job.h, job.h_row), job.h_final, start, all_rows, job.P)
    read_rows(
        job, me, local_state(job, me, 0, 0), job.c_final, start, all_rows, job.c_states * job.H
    )
    zero(job, local_state(job, me, job.c_states, 0), me.rows, job.reads_h * job.H)
    rows = me.rows * job.chunk_steps
    for matrix in (job.ih, job.hh, job.hr):
        # A column of ones makes the bias's gradient one more row of the weight's.
        if matrix.bias:
            ones = (me.shard + matrix.inputs + matrix.depth * job.itemsize, matrix.inputs_row)
            copy(job, ones, (job.one, 0), rows, 1)
        columns = matrix.gates * matrix.units
        padding = (me.shard + matrix.grads + columns * job.itemsize, matrix.grads_row)
        zero(job, padding, rows, vectors_in(job, columns) * job.vector_size - columns)


@helper
def _store_state(job: Job, me: Worker) -> None:
    start, rows = (me.direction, 0), (0, me.rows)
    grad_h, grad_c = (me.shard + job.h, job.h_row), local_state(job, me, 0, 0)
    if job.reads_h:
        call(job.routines.add, grad_h, local_state(job, me, job.c_states, 0), me.rows, job.H)
    write_rows(job, me, grad_h, job.grad_h0, start, rows, job.P)
    write_rows(job, me, grad_c, job.grad_c0, start, rows, job.c_states * job.H)


@helper
def _inputs(me: Worker, matrix: Matrix, chunk_row: int) -> Rows:
    return me.shard + matrix.inputs + chunk_row * matrix.inputs_row, matrix.inputs_row


@helper
def _grads(me: Worker, matrix: Matrix, chunk_row: int) -> Rows:
    return me.shard + matrix.grads + chunk_row * matrix.grads_row, matrix.grads_row


@helper
def _gather(job: Job, me: Worker, first: int, end: int, task: int) -> None:
    """Bring together what a share of the chunk's steps were given, latest step first.

    x and h are read only for the gradients of the matrices that multiplied them.
    """
    needs_x = is_trained(job, job.ih, me.direction)
    needs_h = is_trained(job, job.hh, me.direction) or is_trained(job, job.hr, me.direction)
    low, high = share(end - first, job.owners, task)
    me.chunk_row = 0
    for index in range(high):
        go_to(job, me, end - 1 - index)
        if index >= low:
            x, grad_y = _inputs(me, job.ih, me.chunk_row), _grads(me, job.hr, me.chunk_row)
            if needs_x:
                read_rows(job, me, x, job.x, (me.plane, 0), (0, me.live), job.ih.depth)
            read_rows(job, me, grad_y, job.y, (me.plane, me.direction * job.P), (0, me.live), job.P)
            if needs_h:
                _recover_h(job, me)
        me.chunk_row += me.live


@helper
def _recover_h(job: Job, me: Worker) -> None:
    """Find the h that entered a step. Keeping it would take more memory."""
    h = _inputs(me, job.hh, me.chunk_row)
    before = me.t - 1 + 2 * me.direction
    carried = min(me.live, live_rows(job, me, before)) if me.step else 0
    if job.projected:
        if carried:
            copy(job, h, saved_block(job, me, before, job.H), carried, job.P)
        _recover_output(job, me, me.t, _inputs(me, job.hr, me.chunk_row), me.live)
    elif carried:
        _recover_output(job, me, before, h, carried)
    read_rows(job, me, h, job.h0, (me.direction, 0), (carried, me.live), job.P)
    zero_reset_rows(job, me, me.t, h, me.live, job.P)


@helper
def _recover_output(job: Job, me: Worker, t: int, out: Rows, rows: int) -> None:
    for block in range(vectors_in(job, job.H)):
        unit = block * job.vector_size
        into, width = (out[0] + unit * job.itemsize, out[1]), min(job.vector_size, job.H - unit)
        unused = (0, 0, 0, 0, 0, 0, 0)  # the local state, y and its order
        call(job.routines.advance, saved_block(job, me, t, unit), into, unused, rows, width)


@helper
def _run_steps(job: Job, me: Worker, first: int, end: int) -> int:
    """Go back through a chunk, and give its number of rows.

    A panel of grad_h needs all the gates of the later step, but its own units need nothing else.
    So one task carries the later step's gradient to a panel, and takes that panel through this one.
    """
    me.chunk_row = me.carries = later_rows = 0
    last = first - 1 if first or job.grad_h0.address else 0  # the last carry gives only grad_h0
    for step in range(end - 1, last - 1, -1):
        go_to(job, me, step)
        if step < first:
            me.live = 0  # only the carry is left
        if later_rows or me.live:
            while next_panels(job, me, step & 1):
                for panel in range(me.low, me.high):
                    _carry_and_step(job, me, panel, later_rows)
        while next_task(job, me, job.hr.panels if me.live else 0, 0):
            _, unit, units = backward_panel(job, job.hr, me.direction, me.task)
            tile = (me.tile, job.tile_row)
            rows = (me.chunk_row, me.chunk_row + me.live)
            _multiply_back(job, me, job.hr, me.task, tile, rows, NOTHING)
            _differentiate(job, me, unit, units, tile, (job.zeros, 0))
        me.carries = job.paired * later_rows * me.live
        later_rows = me.live
        me.chunk_row += me.live
    return me.chunk_row


@helper
def _carry_and_step(job: Job, me: Worker, panel: int, later_rows: int) -> None:
    _, unit, units = backward_panel(job, job.hh, me.direction, panel)
    grad_h = (me.shard + job.h + unit * job.itemsize, job.h_row)
    later = (me.chunk_row - later_rows, me.chunk_row)
    if job.paired and later_rows and me.live:
        _multiply_back_paired(job, me, panel, grad_h[0])
    else:
        _multiply_back(job, me, job.hh, panel, grad_h, later, _saved_ahead(job, me, unit, units))
    zero_reset_rows(job, me, me.t + 1 - 2 * me.direction, grad_h, later_rows, units)

    start, row = _grads(me, job.hr, me.chunk_row)
    grad_y = (start + unit * job.itemsize, row)
    if job.projected:
        call(job.routines.add, grad_y, grad_h, me.live, units)
    elif me.live:
        _differentiate(job, me, unit, units, grad_h, grad_y)


@helper
def _saved_ahead(job: Job, me: Worker, unit: int, units: int) -> Region:
    """What some units saved one chunk earlier. Unless prefetched, it stalls the next gather."""
    if me.step < job.chunk_steps:
        return NOTHING
    t = me.t + job.chunk_steps * (2 * me.direction - 1)
    address, row = saved_block(job, me, t, unit)
    return (
        address,
        me.live * row,
        (tokens_before(job, t + 1) - tokens_before(job, t)) * job.saved_values * job.vector_bytes,
        vectors_in(job, units),
    )


@helper
def _differentiate(job: Job, me: Worker, first: int, units: int, grad_h: Rows, more: Rows) -> None:
    """Take some units back through the cell. The gradient of their output is `grad_h + more`."""
    size = job.itemsize
    from_x, row = _grads(me, job.ih, me.chunk_row)
    from_h, _ = _grads(me, job.hh, me.chunk_row)
    for part in range(job.c_states if job.every_c.address else 0):
        grad_c, start = local_state(job, me, part, first), every_c_start(job, me, part, first)
        add_rows(job, me, grad_c, job.every_c, start, me.live, units)
    for block in range(vectors_in(job, units)):
        u = block * job.vector_size
        call(
            job.routines.differentiate,
            saved_block(job, me, me.t, first + u),
            (grad_h[0] + u * size, grad_h[1], more[0] + u * size, more[1]),
            (local_state(job, me, 0, first + u), job.H * size),
            (from_x + (first + u) * size, from_h + (first + u) * size, row, job.H * size),
            (me.live, min(job.vector_size, units - u)),
        )
    zero_reset_locals(job, me, me.t, me.live, first, units)


@helper
def _multiply_back(
    job: Job, me: Worker, matrix: Matrix, panel: int, out: Rows, rows: Span, ahead: Region
) -> None:
    """out = (the gradient of a product) @ W, for one panel of W's columns."""
    weights, _, columns = backward_panel(job, matrix, me.direction, panel)
    shape = (rows[1] - rows[0], vectors_in(job, columns), matrix.gates * matrix.units)
    grads = _grads(me, matrix, rows[0])
    multiply(
        job, out, (job.zeros, 0), grads, weights, (job.floats, 0), shape, ahead, job.out_of_cache
    )


@helper
def _multiply_back_paired(job: Job, me: Worker, panel: int, grad_h: int) -> None:
    """The later step's gradient, to a panel of grad_h. Each gate has its own rows of W_hh."""
    (weights, row), unit, units = backward_panel(job, job.hh, me.direction, panel)
    out = (grad_h, me.shard + job.carried + unit * job.itemsize)
    addend = (out[1] if me.carries else job.zeros, job.zeros)
    first, end = group_panels(job, me, me.step & 1)
    _, last_unit, last_units = backward_panel(job, job.hh, me.direction, end - 1)
    group = (backward_panel(job, job.hh, me.direction, first)[1], last_unit + last_units)
    for gate in range(job.hh.gates):
        current = _grads(me, job.hh, me.chunk_row)[0] + gate * job.H * job.itemsize
        grads = (current - job.hh.grads_row, current)
        right = (weights + gate * job.H * row, row, job.tile_vectors * job.vector_bytes)
        vectors = vectors_in(job, units)
        multiply_paired(job, me, out, addend, grads, right, (job.floats, 0), vectors, group)
        addend = out


@helper
def _multiply_unpacked(job: Job, me: Worker, task: int, rows: int) -> Span:
    """A share of the columns of a chunk's grad_x, which it gives. It reads W_ih once, in order."""
    ih, size = job.ih, job.itemsize
    low, high = share(ih.panels, job.owners, task)
    weights, row = weight_address(job, me.direction, ih.weight), ih.depth * size
    # The part of the next block to fetch with each panel.
    part = job.depth_block * row // max(high - low, 1)
    start, end = ih.depth, 0
    for first in range(0, ih.gates * job.H, job.depth_block):
        if cancelled(job):  # with many rows, this task is a long one
            break
        depth, block = min(job.depth_block, ih.gates * job.H - first), weights + first * row
        grads = (me.shard + ih.grads + first * size, ih.grads_row)
        for panel in range(low, high):
            (_, packed_row), column, columns = backward_panel(job, ih, me.direction, panel)
            packed, shape = (me.panel, packed_row), (rows, vectors_in(job, columns), depth)
            copy_padded(job, packed, (block + column * size, row), depth, columns)
            out = (me.shard + job.from_x + column * size, job.from_x_row)
            ahead = region(block + job.depth_block * row + (panel - low) * part, part)
            addend = out if first else (job.zeros, 0)
            multiply(job, out, addend, grads, packed, (job.floats, 0), shape, ahead, 0)
            start, end = min(start, column), column + columns
    return start, max(start, end)


@helper
def _input_gradient(job: Job, me: Worker, task: int, steps: Span, rows: int) -> None:
    """Some columns of a chunk's grad_x: all of them, an owner's share, or a panel."""
    ih = job.ih
    if job.method == BLAS:
        out, column, columns = (me.shard + job.from_x, job.from_x_row), 0, ih.depth
        weights = (weight_address(job, me.direction, ih.weight), columns * job.itemsize)
        shape = (rows, columns, ih.gates * job.H)
        multiply_by_blas(job, me, out, _grads(me, ih, 0), weights, shape, (False, False), False)
    elif ih.late:
        column, end = _multiply_unpacked(job, me, task, rows)
        out, columns = (me.shard + job.from_x + column * job.itemsize, job.from_x_row), end - column
    else:
        out = (me.tile, job.tile_row)
        _, column, columns = backward_panel(job, ih, me.direction, task)
        _multiply_back(job, me, ih, task, out, (0, rows), NOTHING)

    grad_x = job.reverse_grad_x if me.direction else job.grad_x
    for step in range(steps[1] - 1, steps[0] - 1, -1):
        go_to(job, me, step)
        write_rows(job, me, out, grad_x, (me.plane, column), (0, me.live), columns)
        write_rows(
            job, me, (0, 0), grad_x, (me.plane, column), (me.live, stored_rows(job, me)), columns
        )
        out = (out[0] + me.live * out[1], out[1])
