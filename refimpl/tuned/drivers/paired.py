"""The recurrent product of a shard with one row, which reads about half of W_hh in a step.

With one row, a product waits for its weights. But a step takes its groups of units in order, so
when it comes to a group, the earlier groups already have their values for the next step. The
weights from those groups therefore serve both steps, and the next step's part is carried to it.
That step takes the groups in the opposite order, and so does the same with the other weights.

Threads that split the units share each group, and meet before the next one.
"""

from metalrnn.refimpl.tuned.drivers.job import Job, Worker
from metalrnn.refimpl.tuned.drivers.product import Elements, multiply_low
from metalrnn.refimpl.tuned.drivers.schedule import next_task, share
from metalrnn.refimpl.tuned.drivers.shard import Span
from metalrnn.refimpl.tuned.jit import helper
from metalrnn.refimpl.tuned.native import prefetch
from metalrnn.refimpl.tuned.vector.matrix import CACHE_LINE

# The addresses of two rows: one for this step, and one for the next.
Pair = tuple[int, int]


@helper
def next_panels(job: Job, me: Worker, backwards: int) -> bool:
    """`next_task` for a step, whose task is the panels of W_hh from `me.low` to `me.high`."""
    if job.paired and job.owners == 1:
        return _next_whole_group(job, me, backwards)
    while me.groups_done < job.groups:
        first, end = group_panels(job, me, backwards)
        tasks = min(job.step_tasks, end - first)
        if next_task(job, me, tasks, backwards):
            low, high = share(end - first, tasks, me.task)
            me.low, me.high = first + low, first + high
            return True
        me.groups_done += 1
    me.groups_done = 0
    return False


@helper
def _next_whole_group(job: Job, me: Worker, backwards: int) -> bool:
    """With no other thread to wait for, all of a step's groups are one task."""
    if me.holds_step and me.groups_done + 1 < job.groups:
        me.groups_done += 1
    else:
        me.groups_done, me.holds_step = 0, next_task(job, me, 1, 0)
    me.low, me.high = group_panels(job, me, backwards)
    return me.holds_step != 0


@helper
def group_panels(job: Job, me: Worker, backwards: int) -> Span:
    """The panels of the current group. A step that is not paired is one group."""
    first = (job.groups - 1 - me.groups_done if backwards else me.groups_done) * job.group_size
    return first, min(first + job.group_size, job.hh.panels)


@helper
def multiply_paired(
    job: Job,
    me: Worker,
    out: Pair,  # (vectors,)
    addend: Pair,  # (vectors,). If `me.carries`, this step's includes what was carried to it
    left: Pair,  # (H,). The next step's is read only for the groups that this step has taken
    right: tuple[int, int, int],  # (H, vectors): its address, its row and its strip
    elements: Elements,
    vectors: int,
    group: Span,  # the current group's units
) -> None:
    """Finish this step's addend + left @ right, and begin the next one's."""
    (first, end), (address, row, strip), size = group, right, job.itemsize
    taken, taken_end = (end, job.H) if me.step & 1 else (0, first)
    if job.owners > 1:  # part of the last group's values is in another core's cache
        last = taken if me.step & 1 else max(taken_end - (end - first), 0)
        for offset in range(0, (end - first) * size, CACHE_LINE):
            prefetch(left[0] + first * size + offset)
            prefetch(left[1] + last * size + offset)
    if not me.carries:
        first, end = (0, end) if me.step & 1 else (first, job.H)
    own, weights = (left[0] + first * size, 0), (address + first * row, row)
    shape = (1, vectors, end - first)
    multiply_low(job, (out[0], 0), (addend[0], 0), own, weights, strip, elements, shape)

    sums, starts = (out[0], out[1] - out[0]), (out[0], addend[1] - out[0])
    both, weights = (left[0] + taken * size, left[1] - left[0]), (address + taken * row, row)
    multiply_low(job, sums, starts, both, weights, strip, elements, (2, vectors, taken_end - taken))
