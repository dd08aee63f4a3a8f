"""Hands a job's tasks to whichever threads turn up.

A shard is a series of phases, each a fixed list of tasks that is dealt out to some owners. Every
worker in the shard runs the same loops, and at each phase asks `next_task` until it says that the
phase is over. A worker takes the tasks that it owns first, which keeps the same weights in its
cache, and then steals. It waits for tasks to be done, never for threads to arrive: a slow or absent
thread holds nobody up, and one that comes late runs through the finished phases and joins in. The
results do not depend on which thread does a task.

A queue has a cache line each for the workers who joined, the tasks done, and each owner's next
task. Tasks are numbered on from phase to phase, so nothing is ever reset.
"""

import sys

from metalrnn.refimpl.tuned.drivers.job import LINE, Job, Worker, worker_at
from metalrnn.refimpl.tuned.jit import helper
from metalrnn.refimpl.tuned.native import atomic_add, atomic_load, atomic_replace, libc, nanoseconds

WORKER_RECORD_BYTES = 3 * LINE  # with room for the arguments of a call of the BLAS

_JOINED, _DONE, _OWNERS = 0, LINE, 2 * LINE
_QUICK_POLLS = 500  # most waits are short, and reading the clock would add to them
_STEAL_AFTER_NS = 1_000  # a task's owner is usually about to take it, and has its weights in cache
_NO_TASK = 1 << 40

# Darwin's yield also drops the thread's priority, so there it is kept for waits that are far longer
# than a step.
_YIELD_DELAY_NS = 1_000_000 if sys.platform == "darwin" else 0
_YIELD_AFTER_NS = 20_000  # the thread that we wait for may need our core

_sched_yield = libc("sched_yield")


@helper
def yield_core(waited_ns: int) -> None:
    """Let another thread have the core, in a wait that has lasted up to `waited_ns`."""
    if waited_ns >= _YIELD_DELAY_NS:
        _sched_yield()


@helper
def cancelled(job: Job) -> bool:
    return atomic_load(job.cancelled) != 0


@helper
def next_number(job: Job) -> int:
    """0, 1, 2 and so on, each to one caller. In a cancelled job, more than any count of tasks."""
    return _NO_TASK if cancelled(job) else atomic_add(job.base + job.counter, 1)


@helper
def share(count: int, parts: int, index: int) -> tuple[int, int]:
    """The start and the end of one of some even parts."""
    return (count * index + parts - 1) // parts, (count * (index + 1) + parts - 1) // parts


@helper
def new_worker(job: Job, number: int) -> Worker:
    address = job.base + job.worker_records + number * job.worker_bytes
    me = worker_at(address)
    me.number, me.tile, me.visited = number, address + WORKER_RECORD_BYTES, 0
    me.panel, me.groups_done, me.holds_step = me.tile + job.tile_bytes, 0, 0
    return me


@helper
def join_shard(job: Job, me: Worker) -> bool:
    """Move to the next shard that has room for another worker, if there is one."""
    shards = job.directions * job.shares
    while me.visited < shards:
        shard = (me.number * shards // job.workers + me.visited) % shards
        me.visited += 1
        me.queue = job.base + job.queues + shard * job.queue_bytes
        arrival = atomic_add(me.queue + _JOINED, 1)
        if arrival < job.shard_workers:
            me.owner, me.earlier, me.unreported, me.stealing = arrival % job.owners, 0, 0, 0
            me.shard = job.base + job.shards + shard * job.shard_bytes
            me.direction, part = shard // job.shares, shard % job.shares
            first, end = share(job.B, job.shares, part)
            me.rows = end - first
            # Rows of different lengths are dealt out in turn, so that shards have equal work.
            me.first_rank, me.rank_step = first, 1
            if job.lengths:
                me.first_rank, me.rank_step = part, job.shares
                me.rows = (job.B - part + job.shares - 1) // job.shares
            return True
    return False


@helper
def close_shard(job: Job, me: Worker) -> None:
    """Spare the other workers a visit to a finished shard."""
    atomic_add(me.queue + _JOINED, job.shard_workers)


@helper
def next_task(job: Job, me: Worker, tasks: int, backwards: int) -> bool:
    """Take one of this phase's tasks as `me.task`, or else wait until they are all done."""
    if not tasks:
        return False
    if _take(job, me, me.owner, tasks, backwards):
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
            for other in range(1, job.owners):
                if _take(job, me, (me.owner + other) % job.owners, tasks, backwards):
                    me.stealing = 1
                    return True
            searched = True
        if now - started > _YIELD_AFTER_NS:
            yield_core(now - started)
    me.earlier += tasks
    me.stealing = atomic_load(me.queue + _JOINED) < job.owners  # no use waiting for an absent owner
    return False


@helper
def _take(job: Job, me: Worker, owner: int, tasks: int, backwards: int) -> bool:
    first, end = share(tasks, job.owners, owner)
    cursor = me.queue + _OWNERS + owner * LINE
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
