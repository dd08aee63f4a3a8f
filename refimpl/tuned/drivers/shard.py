"""A shard's rows: which of them take a step, and where they lie in the caller's arrays."""

from metalrnn.refimpl.tuned.drivers.job import JOB_BYTES, Array, Job, Worker
from metalrnn.refimpl.tuned.jit import helper
from metalrnn.refimpl.tuned.native import call, load, load_byte, load_int32

# A matrix's address, and the bytes from one row to the next.
Rows = tuple[int, int]
# A first row, and the end.
Span = tuple[int, int]


@helper
def batch_row(job: Job, me: Worker, r: int) -> int:
    return load(job.order + 8 * (me.first_rank + r * me.rank_step))


@helper
def length(job: Job, me: Worker, r: int) -> int:
    if not job.lengths:
        return job.T
    return load(job.lengths + 8 * (me.first_rank + r * me.rank_step))


@helper
def live_rows(job: Job, me: Worker, t: int) -> int:
    """How many of the shard's rows have a step t."""
    if not job.lengths:
        return me.rows
    low, high = 0, me.rows
    while low < high:
        middle = (low + high) >> 1
        if length(job, me, middle) > t:
            low = middle + 1
        else:
            high = middle
    return low


@helper
def tokens_before(job: Job, t: int) -> int:
    """The rows that a (T, B, size) array has before time t."""
    return load_int32(job.starts + 4 * t) if job.starts else t * job.B


@helper
def stored_rows(job: Job, me: Worker) -> int:
    """How many of the shard's rows the arrays hold at its step. Those past `live` are padding."""
    return me.live if job.starts else me.rows


@helper
def go_to(job: Job, me: Worker, step: int) -> None:
    me.step = step
    me.t = job.T - 1 - step if me.direction else step
    me.live = live_rows(job, me, me.t)
    me.plane = tokens_before(job, me.t) if job.starts and 0 <= me.t < job.T else me.t


@helper
def chunk_edge(job: Job, me: Worker, edge: int, way: int) -> int:
    """The other edge of the chunk that starts at one, going 1 or -1 through the steps.

    It has room for `chunk_steps` steps of all the rows, and so for more steps of fewer.
    """
    if not job.lengths:
        return min(max(edge + way * job.chunk_steps, 0), job.T)
    room = job.chunk_steps * me.rows
    while 0 <= edge + way <= job.T:
        go_to(job, me, min(edge, edge + way))
        room -= max(me.live, 1)  # padding has to be zeroed
        if room < 0:
            break
        edge += way
    return edge


@helper
def _is_reset(job: Job, me: Worker, r: int, t: int) -> bool:
    """Whether a row enters its step t with a zero state."""
    reset = t + me.direction
    if t < 0 or reset >= length(job, me, r):
        return False
    step = job.resets.address + reset * job.resets.plane
    return load_byte(step + batch_row(job, me, r) * job.resets.row) != 0


@helper
def zero_reset_rows(job: Job, me: Worker, t: int, state: Rows, rows: int, columns: int) -> None:
    if job.resets.address:
        for r in range(rows):
            if _is_reset(job, me, r, t):
                zero(job, (state[0] + r * state[1], 0), 1, columns)


@helper
def local_state(job: Job, me: Worker, part: int, unit: int) -> Rows:
    """One part of the shard's local state, from a unit on."""
    return me.shard + job.local + (part * job.H + unit) * job.itemsize, job.local_row


@helper
def zero_reset_locals(job: Job, me: Worker, t: int, rows: int, unit: int, units: int) -> None:
    if job.resets.address:
        for part in range(job.c_states + job.reads_h):
            zero_reset_rows(job, me, t, local_state(job, me, part, unit), rows, units)


@helper
def read_rows(
    job: Job, me: Worker, out: Rows, array: Array, start: tuple[int, int], rows: Span, columns: int
) -> None:
    """out[r] = array[index, b, column:], from `start` (index, column), for the shard's `rows`.

    The array has any strides, and gives zeros if it is absent.
    """
    (index, column), (r, end) = start, rows
    if not array.address:
        zero(job, (out[0] + r * out[1], out[1]), end - r, columns)
        return
    row, step = array.row, array.element
    origin = array.address + index * array.plane + column * step
    run = 1 if job.lengths else end - r  # rows that are not sorted lie evenly
    while r < end:
        source = (origin + batch_row(job, me, r) * row, row, step)
        call(job.routines.copy, out[0] + r * out[1], out[1], source, run, columns)
        r += run


@helper
def write_rows(
    job: Job,
    me: Worker,
    source: Rows,
    array: Array,
    start: tuple[int, int],
    rows: Span,
    columns: int,
) -> None:
    """The reverse of `read_rows`, into a contiguous array, if any. A `source` at 0 gives zeros."""
    if not array.address:
        return
    (index, column), (r, end) = start, rows
    row = array.row
    origin = array.address + index * array.plane + column * job.itemsize
    run = 1 if job.lengths else end - r
    while r < end:
        out = (origin + batch_row(job, me, r) * row, row)
        if source[0]:
            copy(job, out, (source[0] + r * source[1], source[1]), run, columns)
        else:
            zero(job, out, run, columns)
        r += run


@helper
def add_rows(
    job: Job, me: Worker, out: Rows, array: Array, start: tuple[int, int], rows: int, columns: int
) -> None:
    """As `read_rows`, but it adds to `out`, from an array whose elements lie side by side."""
    origin = array.address + start[0] * array.plane + start[1] * job.itemsize
    for r in range(rows):
        source = origin + batch_row(job, me, r) * array.row
        call(job.routines.add, out[0] + r * out[1], 0, source, 0, 1, columns)


@helper
def every_c_start(job: Job, me: Worker, part: int, unit: int) -> tuple[int, int]:
    """Where `Job.every_c` has one part of the step's local state, from a unit on."""
    return me.plane, (me.direction * job.c_states + part) * job.H + unit


@helper
def copy(job: Job, out: Rows, source: Rows, rows: int, columns: int) -> None:
    call(job.routines.copy, out, source, job.itemsize, rows, columns)


@helper
def zero(job: Job, out: Rows, rows: int, columns: int) -> None:
    call(job.routines.copy, out, job.zeros, 0, 0, rows, columns)


@helper
def saved_block(job: Job, me: Worker, t: int, unit: int) -> Rows:
    """The shard's rows of what step t keeps for the block of units that starts at `unit`.

    A step and direction keep (B, values, width) for each block in turn, by rank, and then the
    projected h (B, P) if there is one, which is found at `unit` H. In packed input, B is the
    step's own number of rows.
    """
    size = job.saved_values * min(job.vector_size, job.H - unit) if unit < job.H else job.P
    width = job.saved_values * job.H + job.projected * job.P
    before = tokens_before(job, t)
    start = before * job.directions * width
    start += (me.direction * width + job.saved_values * unit) * (tokens_before(job, t + 1) - before)
    address = job.saved + (start + me.first_rank * size) * job.itemsize
    return address, me.rank_step * size * job.itemsize


@helper
def weight_address(job: Job, direction: int, index: int) -> int:
    return load(job.base + JOB_BYTES + 8 * (5 * direction + index))


@helper
def gradient_address(job: Job, direction: int, index: int) -> int:
    return weight_address(job, job.directions + direction, index)
