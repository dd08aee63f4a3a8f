"""Hands a job's tasks to whichever threads turn up.

A lane is a series of phases, each a fixed list of tasks. Every worker in the lane runs the same
loops, and at each phase asks `next_task` until it says that the phase is over. A worker takes its
own slot's tasks first, which keeps the same weights in its cache, and then other slots'. It waits
for tasks to be done, never for threads to arrive: a slow or absent thread holds nobody up, and one
that comes late runs through the finished phases and joins in. Who does a task changes no bit.

A queue is a line each for the workers who joined, the tasks done, and each slot's next task. Tasks
are numbered on from phase to phase, so nothing is ever reset.
"""

from metalrnn.refimpl._jit import helper
from metalrnn.refimpl._job import LINE, Job, Worker, worker_at
from metalrnn.refimpl._native import atomic_add, atomic_load, atomic_replace, libc, nanoseconds

WORKER_RECORD_BYTES = 3 * LINE  # with room for the arguments of a call of the BLAS

_JOINED, _DONE, _SLOTS = 0, LINE, 2 * LINE
_QUICK_POLLS = 500  # most waits are short, and reading the clock would add to them
_STEAL_AFTER_NS = 1_000  # a task's owner is usually about to take it, and has its weights in cache
_YIELD_AFTER_NS = 20_000  # the thread that we wait for may need our core
_NO_TASK = 1 << 40

yield_core = libc("sched_yield")


@helper
def cancelled(job: Job) -> bool:
    return atomic_load(job.base + job.cancelled) != 0


@helper
def next_number(job: Job) -> int:
    """0, 1, 2 and so on, each to one caller. In a cancelled job, more than any count of tasks."""
    return _NO_TASK if cancelled(job) else atomic_add(job.base + job.counter, 1)


@helper
def share(count: int, parts: int, index: int) -> tuple[int, int]:
    """The start and the end of one of some even parts."""
    return (count * index + parts - 1) // parts, (count * (index + 1) + parts - 1) // parts


@helper
def enlist(job: Job, number: int) -> Worker:
    address = job.base + job.worker_records + number * job.worker_bytes
    me = worker_at(address)
    me.number, me.tile, me.visited = number, address + WORKER_RECORD_BYTES, 0
    me.panel, me.groups_done, me.holds_step = me.tile + job.tile_bytes, 0, 0
    return me


@helper
def join_lane(job: Job, me: Worker) -> bool:
    """Move to the next lane that has a free seat, if there is one."""
    lanes = job.directions * job.shares
    while me.visited < lanes:
        lane = (me.number * lanes // job.workers + me.visited) % lanes
        me.visited += 1
        me.queue = job.base + job.queues + lane * job.queue_bytes
        seat = atomic_add(me.queue + _JOINED, 1)
        if seat < job.seats:
            me.slot, me.earlier, me.unreported, me.stealing = seat % job.slots, 0, 0, 0
            me.lane = job.base + job.lanes + lane * job.lane_bytes
            me.direction, part = lane // job.shares, lane % job.shares
            first, end = share(job.B, job.shares, part)
            me.rows = end - first
            # Rows of different lengths are dealt out in turn, so that lanes have equal work.
            me.first_rank, me.rank_step = first, 1
            if job.lengths:
                me.first_rank, me.rank_step = part, job.shares
                me.rows = (job.B - part + job.shares - 1) // job.shares
            return True
    return False


@helper
def close_lane(job: Job, me: Worker) -> None:
    """Spare the other workers a visit to a finished lane."""
    atomic_add(me.queue + _JOINED, job.seats)


@helper
def next_task(job: Job, me: Worker, tasks: int, backwards: int) -> bool:
    """Take one of this phase's tasks as `me.task`, or else wait until they are all done."""
    if not tasks:
        return False
    if _take(job, me, me.slot, tasks, backwards):
        return True
    if me.unreported:
        atomic_add(me.queue + _DONE, me.unreported)
        me.unreported = 0
    started, searched = 0, False
    for _ in range(0 if me.stealing else _QUICK_POLLS):
        if atomic_load(me.queue + _DONE) >= me.earlier + tasks:
            break
    while atomic_load(me.queue + _DONE) < me.earlier + tasks and not cancelled(job):
        now = nanoseconds()
        started = started or now
        if not searched and (me.stealing or now - started > _STEAL_AFTER_NS):
            for other in range(1, job.slots):
                if _take(job, me, (me.slot + other) % job.slots, tasks, backwards):
                    me.stealing = 1
                    return True
            searched = True
        if now - started > _YIELD_AFTER_NS:
            yield_core()
    me.earlier += tasks
    me.stealing = atomic_load(me.queue + _JOINED) < job.slots  # an empty slot has no owner to await
    return False


@helper
def _take(job: Job, me: Worker, slot: int, tasks: int, backwards: int) -> bool:
    first, end = share(tasks, job.slots, slot)
    cursor = me.queue + _SLOTS + slot * LINE
    while not cancelled(job):
        seen = atomic_load(cursor)
        task = max(seen - me.earlier, first)
        if task >= end:
            break
        if atomic_replace(cursor, seen, me.earlier + task + 1):
            me.unreported += 1
            me.task = first + end - 1 - task if backwards else task
            return True
    return False
