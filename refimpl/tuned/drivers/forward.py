"""The forward time loop, for every cell type and float width."""

from metalrnn.refimpl.tuned.drivers.job import BLAS, IN_PLACE, Job, Matrix, Worker, job_at
from metalrnn.refimpl.tuned.drivers.pack import (
    forward_panel,
    panel_parts,
    stored_scales,
    strips,
    transpose_into_panel,
    vectors_in,
)
from metalrnn.refimpl.tuned.drivers.paired import group_panels, multiply_paired, next_panels
from metalrnn.refimpl.tuned.drivers.product import (
    NOTHING,
    Region,
    multiply,
    multiply_by_blas,
    multiply_low,
    part_of,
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
    chunk_edge,
    copy,
    every_c_start,
    go_to,
    length,
    local_state,
    read_rows,
    saved_block,
    stored_rows,
    weight_address,
    write_rows,
    zero,
    zero_reset_locals,
    zero_reset_rows,
)
from metalrnn.refimpl.tuned.jit import helper
from metalrnn.refimpl.tuned.native import call
from metalrnn.refimpl.tuned.vector.matrix import LOW_ROWS, PANEL_VECTORS


def forward(address: int) -> None:
    job = job_at(address)
    number = next_number(job)
    if number >= job.workers:
        return
    me = new_worker(job, number)
    while join_shard(job, me):
        while next_task(job, me, 1, 0):
            _load_state(job, me)
        first = me.carries = 0
        while first < job.T and not cancelled(job):
            end = chunk_edge(job, me, first, 1)
            _run_chunk(job, me, first, end)
            first = end
        close_shard(job, me)
        while next_task(job, me, 1, 0):
            _store_state(job, me)


@helper
def _h(job: Job, me: Worker, step: int) -> int:
    """The h that enters a step."""
    return me.shard + job.h + (step & 1) * me.rows * job.h_row


@helper
def _load_state(job: Job, me: Worker) -> None:
    start, rows = (me.direction, 0), (0, me.rows)
    h = (_h(job, me, 0), job.h_row)
    read_rows(job, me, h, job.h0, start, rows, job.P)
    read_rows(job, me, local_state(job, me, 0, 0), job.c0, start, rows, job.c_states * job.H)
    if job.reads_h:
        copy(job, local_state(job, me, job.c_states, 0), h, me.rows, job.H)
    if me.direction:  # a short row may join at any step
        copy(job, (_h(job, me, 1), job.h_row), h, me.rows, job.P)
    else:
        zero_reset_rows(job, me, 0, h, me.rows, job.P)
        zero_reset_locals(job, me, 0, me.rows, 0, job.H)


@helper
def _store_state(job: Job, me: Worker) -> None:
    start = (me.direction, 0)
    for r in range(me.rows):
        h = (_h(job, me, job.T if me.direction else length(job, me, r)), job.h_row)
        write_rows(job, me, h, job.h_final, start, (r, r + 1), job.P)
    c = local_state(job, me, 0, 0)
    write_rows(job, me, c, job.c_final, start, (0, me.rows), job.c_states * job.H)


@helper
def _run_chunk(job: Job, me: Worker, first: int, end: int) -> None:
    while next_task(job, me, job.owners, 0):
        _gather(job, me, first, end, me.task)
    chunk_rows = 0
    for step in range(first, end):
        go_to(job, me, step)
        chunk_rows += me.live
    while job.method == BLAS and next_task(job, me, 1, 0):
        _multiply_inputs_by_blas(job, me, chunk_rows)

    me.chunk_row = 0
    for step in range(first, end):
        go_to(job, me, step)
        if not me.live:
            continue
        # Every other step goes backwards, to start with the weights that are still in the cache.
        backwards = step & 1
        while next_panels(job, me, backwards):
            _multiply_blocks(job, me, chunk_rows)
            _update_blocks(job, me)
        while next_task(job, me, job.hr.panels, backwards):
            _project(job, me, me.task)
        me.chunk_row += me.live
        me.carries = job.paired


@helper
def _gather(job: Job, me: Worker, first: int, end: int, task: int) -> None:
    """Bring a share of the chunk's steps of x together, and zero their padding in the outputs."""
    low, high = share(end - first, job.owners, task)
    x, row = me.shard + job.ih.inputs, job.ih.inputs_row
    for index in range(high):
        go_to(job, me, first + index)
        if index >= low:
            read_rows(job, me, (x, row), job.x, (me.plane, 0), (0, me.live), job.ih.depth)
            start = (me.plane, me.direction * job.P)
            write_rows(job, me, (0, 0), job.y, start, (me.live, stored_rows(job, me)), job.P)
            if job.every_c.address:
                start, padding = every_c_start(job, me, 0, 0), (me.live, me.rows)
                write_rows(job, me, (0, 0), job.every_c, start, padding, job.c_states * job.H)
            if job.saved and me.live < stored_rows(job, me):
                _zero_saved_padding(job, me)
        x += me.live * row


@helper
def _zero_saved_padding(job: Job, me: Worker) -> None:
    """The backward pass does not read it, but a hook that compresses saved arrays does."""
    for unit in range(0, job.H, job.vector_size):
        address, row = saved_block(job, me, me.t, unit)
        values = job.saved_values * min(job.vector_size, job.H - unit)
        zero(job, (address + me.live * row, row), me.rows - me.live, values)
    if job.projected:
        address, row = saved_block(job, me, me.t, job.H)
        zero(job, (address + me.live * row, row), me.rows - me.live, job.P)


@helper
def _multiply_inputs_by_blas(job: Job, me: Worker, rows: int) -> None:
    ih, columns = job.ih, job.ih.gates * job.H
    out = (me.shard + job.from_x, job.from_x_row)
    if ih.bias:
        copy(job, out, (weight_address(job, me.direction, ih.bias), 0), rows, columns)
    x = (me.shard + ih.inputs, ih.inputs_row)
    weights = (weight_address(job, me.direction, ih.weight), ih.depth * job.itemsize)
    shape = (rows, columns, ih.depth)
    multiply_by_blas(job, me, out, x, weights, shape, (False, True), ih.bias != 0)


@helper
def _tile(job: Job, me: Worker, block: int) -> Rows:
    """The worker's own room for one of its task's blocks."""
    return me.tile + (block - me.low) * me.live * job.tile_row, job.tile_row


@helper
def _multiply_blocks(job: Job, me: Worker, chunk_rows: int) -> None:
    """W_hh h + b_hh for the task's blocks. A chunk's first step also does its W_ih x + b_ih."""
    x, h = (me.shard + job.ih.inputs, job.ih.inputs_row), (_h(job, me, me.step), job.h_row)
    with_inputs = me.chunk_row == 0 and job.method != BLAS
    block, way = (me.high - 1, -1) if me.step & 1 else (me.low, 1)
    while me.low <= block < me.high:
        panel, unit, _ = forward_panel(job, job.hh, me.direction, block)
        if with_inputs:
            from_x = (me.shard + job.from_x + block * job.from_x_block, job.from_x_row)
            ahead = _unpacked(job, me, block + way) if job.ih.late else _start_of(job, panel)
            _apply(job, me, job.ih, block, from_x, x, chunk_rows, ahead)
        # While it multiplies, a tile fetches the next weights, or else the place for its results.
        ahead = NOTHING
        if job.out_of_cache:
            matrix = job.ih if with_inputs else job.hh
            ahead = _start_of(job, forward_panel(job, matrix, me.direction, block + way)[0])
        elif job.saved:
            saved, saved_row = saved_block(job, me, me.t, unit)
            ahead = region(saved, me.live * saved_row)
        if job.paired:
            _apply_paired(job, me, block)
        else:
            _apply(job, me, job.hh, block, _tile(job, me, block), h, me.live, ahead)
        block += way


@helper
def _apply_paired(job: Job, me: Worker, block: int) -> None:
    bias, _, width = forward_panel(job, job.hh, me.direction, block)
    vectors, (row, distance) = vectors_in(job, job.hh.gates * width), strips(job, job.hh, width)
    carried = me.shard + job.carried + block * job.tile_row
    out = (_tile(job, me, block)[0], carried)
    addend = (carried if me.carries else bias, bias)
    h = (_h(job, me, me.step), _h(job, me, me.step + 1))
    scales, start = panel_parts(job, job.hh, bias, vectors)
    weights, elements = (start, row, distance), (job.hh.reader, scales)
    first, end = group_panels(job, me, me.step & 1)
    group = (first * job.vector_size, min(end * job.vector_size, job.H))
    multiply_paired(job, me, out, addend, h, weights, elements, vectors, group)


@helper
def _update_blocks(job: Job, me: Worker) -> None:
    """Take the task's blocks of units through the cell."""
    low, high = me.low, me.high
    size, first = job.itemsize, low * job.vector_size
    h = (_h(job, me, me.step + 1), job.h_row)
    y = job.y.address + me.plane * job.y.plane + me.direction * job.P * size
    if job.projected:
        h = (me.shard + job.hr.inputs, job.hr.inputs_row)
    order = (job.y.row, job.order + 8 * me.first_rank, 8 * me.rank_step)
    from_x = me.shard + job.from_x + me.chunk_row * job.from_x_row
    for half in range(2):
        for block in range(low, high):
            unit, tile = block * job.vector_size, _tile(job, me, block)
            shape = (me.live, min(job.vector_size, job.H - unit))
            saved = saved_block(job, me, me.t, unit) if job.saved else tile
            own = (local_state(job, me, 0, unit), job.H * size)
            if half == 0:
                gate = size * (job.H if job.method == BLAS else shape[1])
                inputs = (from_x + block * job.from_x_block, job.from_x_row, gate)
                call(job.routines.activate, saved, inputs, tile, own, y + unit * size, order, shape)
            else:
                out, output = (h[0] + unit * size, h[1]), 0 if job.projected else y + unit * size
                call(job.routines.advance, saved, out, own, output, order, shape)

    next_t, units = me.t + 1 - 2 * me.direction, min(high * job.vector_size, job.H) - first
    for part in range(job.c_states if job.every_c.address else 0):
        c, start = local_state(job, me, part, first), every_c_start(job, me, part, first)
        write_rows(job, me, c, job.every_c, start, (0, me.live), units)
    zero_reset_locals(job, me, next_t, me.live, first, units)
    if not job.projected:
        zero_reset_rows(job, me, next_t, (h[0] + first * size, h[1]), me.live, units)


@helper
def _start_of(job: Job, panel: int) -> Region:
    row = PANEL_VECTORS * job.hh.reader.vector_bytes
    return region(panel, job.out_of_cache * job.depth_block * row)


@helper
def _unpacked(job: Job, me: Worker, block: int) -> Region:
    """A block's rows of W_ih, for each gate."""
    row = job.ih.depth * job.ih.reader.itemsize
    size = job.vector_size * row
    weights = weight_address(job, me.direction, job.ih.weight)
    return weights + block * size, size, job.H * row, job.ih.gates


@helper
def _project(job: Job, me: Worker, panel: int) -> None:
    """A panel of h, from the cell's output."""
    _, unit, width = forward_panel(job, job.hr, me.direction, panel)
    h = (_h(job, me, me.step + 1) + unit * job.itemsize, job.h_row)
    output = (me.shard + job.hr.inputs, job.hr.inputs_row)
    _apply(job, me, job.hr, panel, h, output, me.live, NOTHING)
    write_rows(job, me, h, job.y, (me.plane, me.direction * job.P + unit), (0, me.live), width)
    if job.saved:
        saved, saved_row = saved_block(job, me, me.t, job.H)
        copy(job, (saved + unit * job.itemsize, saved_row), h, me.live, width)
    zero_reset_rows(job, me, me.t + 1 - 2 * me.direction, h, me.live, width)


@helper
def _apply(
    job: Job,
    me: Worker,
    matrix: Matrix,
    panel: int,
    out: Rows,
    left: Rows,
    rows: int,
    ahead: Region,
) -> None:
    """out (rows, gates, width) = left @ W.T + b, for one panel's units."""
    address, unit, width = forward_panel(job, matrix, me.direction, panel)
    if job.method == IN_PLACE:
        _apply_in_place(job, me, matrix, unit, width, out, left, rows)
        return
    if matrix.late:
        address = me.panel
        transpose_into_panel(job, matrix, me.direction, panel, address)
    vectors, far = vectors_in(job, matrix.gates * width), 0 if matrix.late else job.out_of_cache
    row, distance = strips(job, matrix, width)
    (scales, start), reader = panel_parts(job, matrix, address, vectors), matrix.reader
    bias, weights, elements = (address, 0), (start, row), (reader, scales)
    shape = (rows, vectors, matrix.depth)
    if rows <= LOW_ROWS:
        multiply_low(job, out, bias, left, weights, distance, elements, shape)
    elif row == vectors * reader.vector_bytes:
        multiply(job, out, bias, left, weights, elements, shape, ahead, far)
    else:  # two strips, of which the first fetches the second if it is far
        shape, second = (rows, job.tile_vectors, matrix.depth), (weights[0] + distance, row)
        early, late = part_of(ahead, 0, ahead[1] >> 1), part_of(ahead, 1, ahead[1] >> 1)
        if far:
            early, late = region(second[0], distance), part_of(ahead, 0, min(ahead[1], distance))
        multiply(job, out, bias, left, weights, elements, shape, early, far)
        at = job.tile_vectors * job.vector_bytes
        out, bias, elements = (out[0] + at, out[1]), (address + at, 0), (reader, scales + at)
        multiply(job, out, bias, left, second, elements, shape, late, far)


@helper
def _apply_in_place(
    job: Job, me: Worker, matrix: Matrix, unit: int, width: int, out: Rows, left: Rows, rows: int
) -> None:
    size, depth = job.itemsize, matrix.depth
    weights = weight_address(job, me.direction, matrix.weight)
    biases = weight_address(job, me.direction, matrix.bias)
    scales, reader = stored_scales(job, matrix, me.direction), matrix.reader
    for gate in range(matrix.gates):
        u = 0
        while u < width:
            first, count = gate * matrix.units + unit + u, min(job.vector_size, width - u)
            into = (out[0] + (gate * width + u) * size, out[1])
            bias = biases + first * size if matrix.bias else job.zeros
            own = (weights + first * depth * reader.itemsize, scales + first * size)
            call(reader.dots, into, bias, left, own, (rows, count, depth))
            u += count
