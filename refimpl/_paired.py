"""The recurrent product of a lane with one row, which reads about half of W_hh in a step.

With one row, a product waits for its weights. But a step takes its groups of units in order, so
when it comes to a group, the earlier groups already have their values for the next step. The
weights from those groups therefore serve both steps, and the next step's part is carried to it.
That step takes the groups in the opposite order, and so does the same with the other weights.
"""

from metalrnn.refimpl._jit import helper
from metalrnn.refimpl._job import Job, Worker
from metalrnn.refimpl._lane import Span
from metalrnn.refimpl._product import multiply_low
from metalrnn.refimpl._schedule import next_task

# The addresses of two rows: one for this step, and one for the next.
Pair = tuple[int, int]


@helper
def next_group(job: Job, me: Worker, groups: int, backwards: int) -> bool:
    """`next_task` for a step's groups of units. Paired ones need each other, and are one task."""
    if not job.paired:
        return next_task(job, me, groups, backwards)
    if not me.groups_left:
        if not next_task(job, me, 1, 0):
            return False
        me.groups_left = groups
    me.groups_left -= 1
    me.task = me.groups_left if backwards else groups - 1 - me.groups_left
    return True


@helper
def multiply_paired(
    job: Job,
    me: Worker,
    out: Pair,  # (vectors,)
    addend: Pair,  # (vectors,). If `me.carries`, this step's includes what was carried to it
    left: Pair,  # (H,). The next step's is read only for the groups that this step has taken
    right: tuple[int, int, int],  # (H, vectors): its address, its row and its strip
    vectors: int,
    group: Span,  # the units in hand
) -> None:
    """Finish this step's addend + left @ right, and begin the next one's."""
    (first, end), (address, row, strip), size = group, right, job.itemsize
    taken, taken_end = (end, job.H) if me.step & 1 else (0, first)
    if not me.carries:
        first, end = (0, end) if me.step & 1 else (first, job.H)
    own, weights = (left[0] + first * size, 0), (address + first * row, row)
    multiply_low(job, (out[0], 0), (addend[0], 0), own, weights, strip, (1, vectors, end - first))

    sums, starts = (out[0], out[1] - out[0]), (out[0], addend[1] - out[0])
    both, weights = (left[0] + taken * size, left[1] - left[0]), (address + taken * row, row)
    multiply_low(job, sums, starts, both, weights, strip, (2, vectors, taken_end - taken))
