"""The record that tells the drivers how to run one pass of one layer, and each thread's own.

A job lies at the start of its workspace. Its rows are sorted by length, longest first, so those
that are still running are a prefix; a row's position in that order is its *rank*. A *shard* is one
direction of a share of the rows. Shards do not depend on each other. A *chunk* is a few steps of a
shard, whose time-independent products are done together. The *local* state is the part that each
hidden unit keeps to itself: its states besides h, and then h too if the cell reads it.

Sizes are in elements. Offsets and strides (`_row`, `_panel`) are in bytes.
"""

from dataclasses import dataclass, field

from metalrnn.refimpl.tuned.native import record_at, record_dtype

LINE = 128  # counters that different threads write are this far apart, and buffers so aligned

# How a job multiplies by its weights.
PACKED, IN_PLACE, BLAS = range(3)


@dataclass
class Array:
    """One of the caller's arrays of three axes. `resets` has the first two."""

    address: int = 0  # 0 if it was not given
    plane: int = 0
    row: int = 0
    element: int = 0


@dataclass
class Reader:
    """A type of weights, and the addresses of the vector routines that read it."""

    itemsize: int = 0
    vector_bytes: int = 0
    scaled: int = 0  # whether each row has a scale
    tiles: int = 0  # a table (TILE_ROWS, PANEL_VECTORS)
    dots: int = 0
    transpose: int = 0


@dataclass
class Matrix:
    """One weight matrix, (gates * units, depth), and the buffers that go with it."""

    weight: int = 0  # its index among a direction's five weights
    bias: int = 0  # likewise; 0 if it has none
    gates: int = 0
    units: int = 0
    depth: int = 0
    reader: Reader = field(default_factory=Reader)  # its bias is always in floats

    # Packed, forward: (panels, 1 + depth, gates, panel_units), the bias first; see `strips`. Any
    # scales are one more row, after the bias.
    # Packed, backward: (panels, gates * units, an even share of the depth in whole grains).
    packed: int = 0  # from the start of a direction's packed weights
    panels: int = 0
    panel_units: int = 0
    panel_bytes: int = 0
    late: int = 0  # whether it is needed just once, and so packed piecemeal into `Worker.panel`

    # In a shard, for a chunk's rows.
    inputs: int = 0  # (rows, depth + 1): what it multiplies, then in the backward pass a one
    inputs_row: int = 0
    grads: int = 0  # (rows, gates * units): the gradient of the product
    grads_row: int = 0
    direct: int = 0  # this many of its gradient's first columns go straight to the caller's array
    sums: int = 0  # (depth + 1 - direct, gates * units), in panels: the rest, and the bias's
    sums_row: int = 0
    sums_panel: int = 0


@dataclass
class Routines:
    """Addresses of the vector routines."""

    copy: int = 0
    add: int = 0
    activate: int = 0
    advance: int = 0
    differentiate: int = 0
    gemm: int = 0  # the BLAS's


@dataclass
class Job:
    # The layer, and the batch.
    B: int
    H: int
    P: int
    directions: int
    projected: int
    c_states: int  # these three are the `Cell`'s
    reads_h: int
    saved_values: int
    ih: Matrix
    hh: Matrix
    hr: Matrix

    # The machine.
    routines: Routines
    floats: Reader  # for all operands but narrow weights
    itemsize: int
    vector_bytes: int
    vector_size: int
    tile_vectors: int
    unroll: int
    grain: int  # backward panels are a multiple of this many vectors wide, so as to fill tiles
    zeros: int  # the address of a panel's row of zeros
    one: int  # the address of a one

    # The plan.
    method: int = PACKED
    out_of_cache: int = 0  # whether the weights are too large to stay in a core's cache
    depth_block: int = 0  # the rows of a panel that are multiplied at a time
    chunk_steps: int = 0  # while all rows are running
    fold_chunks: int = 0  # `sums` is moved to `totals` after this many chunks; 0 for never
    finishes_sums: int = 0  # whether a shard's last chunk writes the weights' gradients itself
    shares: int = 0  # of the rows
    workers: int = 0
    owners: int = 0  # workers that a shard's tasks are dealt to; others can only steal
    shard_workers: int = 0  # workers that may join a shard
    groups: int = 0  # of the panels of W_hh, which a step takes in turn
    group_size: int = 0  # in panels; the last may have fewer
    step_tasks: int = 0  # in each group
    paired: int = 0  # whether each shard has one row, and takes W_hh as in `paired.py`

    # From the start of the job.
    counter: int = 0  # numbers the workers, or the tasks of a driver that has no shards
    queues: int = 0
    queue_bytes: int = 0
    worker_records: int = 0  # each is followed by the worker's tile and panel
    tile_row: int = 0  # room for a block's gates, for its saved values, or for a panel's results
    tile_bytes: int = 0
    worker_bytes: int = 0
    shards: int = 0
    shard_bytes: int = 0
    packed_bytes: int = 0  # of one direction

    # From the start of a shard.
    h: int = 0  # forward (2, rows, P): read one, write the other. Backward (rows, P): its gradient
    h_row: int = 0
    local: int = 0  # (rows, c_states + reads_h, H), or its gradient
    local_row: int = 0
    carried: int = 0  # if paired: the next step's product with W_hh, so far
    from_x: int = 0  # (blocks, chunk rows, gates, width): W_ih x + b_ih. Backward: grad_x
    from_x_block: int = 0
    from_x_row: int = 0
    transposed: int = 0  # (depth + 1 - direct, chunk rows): one matrix's inputs
    transposed_row: int = 0
    sums_bytes: int = 0  # of all three matrices, which follow each other
    totals: int = 0  # how far each total is from its sum

    # The rest is the call's own. These are addresses, and 0 for what is absent.
    T: int = 0
    base: int = 0  # of the job itself
    cancelled: int = 0  # of a flag. Once it is set, each worker leaves after its current task
    packed: int = 0  # of the packed weights
    order: int = 0  # (B,) int64: the row that has each rank
    lengths: int = 0  # (B,) int64, by rank
    starts: int = 0  # (T + 1,) int32, if the input is packed: see `Boundaries`
    saved: int = 0
    resets: Array = field(default_factory=Array)
    x: Array = field(default_factory=Array)
    h0: Array = field(default_factory=Array)
    c0: Array = field(default_factory=Array)
    y: Array = field(default_factory=Array)  # these four are their gradients in the backward pass
    h_final: Array = field(default_factory=Array)
    c_final: Array = field(default_factory=Array)
    every_c: Array = field(default_factory=Array)  # each step's c: see `Planner.forward`
    grad_x: Array = field(default_factory=Array)
    reverse_grad_x: Array = field(default_factory=Array)  # the second direction's share of it
    grad_h0: Array = field(default_factory=Array)
    grad_c0: Array = field(default_factory=Array)
    # There follow the addresses of (directions, 5) weights, and in the backward pass those of their
    # gradients.


@dataclass
class Worker:
    """What one thread knows as it goes through a job."""

    number: int
    tile: int  # the address of its own (rows, `Job.tile_row`)
    panel: int  # the address of its own room for packed weights
    visited: int  # shards

    # Its shard, whose row r has the rank `first_rank + r * rank_step`.
    shard: int  # an address
    direction: int
    first_rank: int
    rank_step: int
    rows: int

    # Its position in the shard's queue.
    queue: int  # an address
    owner: int
    task: int
    earlier: int  # the tasks of all the phases before this one
    unreported: int  # tasks that it has taken, and not yet counted as done
    stealing: int

    # Its step.
    step: int  # counted in the shard's own direction
    t: int
    plane: int  # its index in x, y and their gradients: t, or in packed input its first token
    live: int  # the rows that take it
    chunk_row: int  # where they start in the chunk
    groups_done: int
    holds_step: int  # whether its task is all the groups
    low: int  # its task's first panel of W_hh
    high: int  # and the end
    carries: int  # whether the step before has left `Job.carried` for it


JOB_BYTES = record_dtype(Job).itemsize
job_at = record_at(Job)
worker_at = record_at(Worker)
