"""The native half of the thread pool: it offers a job to threads that spin briefly, then sleep.

The offer is open only while the caller itself works on the job, and a job can be finished by any
number of threads. So the caller never waits for a thread to wake.
"""

from metalrnn.refimpl.tuned.drivers.job import LINE
from metalrnn.refimpl.tuned.drivers.schedule import yield_core
from metalrnn.refimpl.tuned.native import (
    atomic_add,
    atomic_load,
    atomic_replace,
    atomic_store,
    call,
    libc,
    nanoseconds,
)

# Offsets in the pool's memory. It ends with a line for each thread, which has a condition
# variable of its own, so that a job wakes no more threads than it can use.
_OFFERS, _HELPERS, _ENTRY, _JOB = 0, 8, 16, 24  # `_HELPERS` is 0 while there is no offer
_BUSY, _INSIDE, MUTEX, CONDITIONS = range(LINE, 5 * LINE, LINE)
_ASLEEP = LINE - 8  # in a thread's line

_SPIN_NS = 300_000  # longer than the Python between two layers; waking costs a good part of it

_lock, _unlock = libc("pthread_mutex_lock"), libc("pthread_mutex_unlock")
_sleep, _wake = libc("pthread_cond_wait"), libc("pthread_cond_signal")


def offer(entry: int, job: int, helpers: int, pool: int) -> None:
    """Run entry(job) here and on up to `helpers` threads; alone if another caller has the pool."""
    if not atomic_replace(pool + _BUSY, 0, 1):
        call(entry, job)
        return
    atomic_store(pool + _ENTRY, entry)
    atomic_store(pool + _JOB, job)
    atomic_store(pool + _HELPERS, helpers)
    atomic_add(pool + _OFFERS, 1)
    for number in range(helpers):
        condition = pool + CONDITIONS + number * LINE
        if atomic_load(condition + _ASLEEP):
            _lock(pool + MUTEX)
            _unlock(pool + MUTEX)  # if it was falling asleep it is now waiting, and will hear us
            _wake(condition)
    call(entry, job)
    atomic_store(pool + _HELPERS, 0)
    started = 0
    while atomic_load(pool + _INSIDE):
        now = nanoseconds()
        started = started or now
        yield_core(now - started)
    atomic_store(pool + _BUSY, 0)


def serve(pool: int, number: int) -> None:
    """The life of a pool thread."""
    condition, seen, idle_since = pool + CONDITIONS + number * LINE, 0, 0
    while True:
        offers = atomic_load(pool + _OFFERS)
        if offers != seen:
            seen = offers
            atomic_add(pool + _INSIDE, 1)
            if number < atomic_load(pool + _HELPERS):
                call(atomic_load(pool + _ENTRY), atomic_load(pool + _JOB))
                idle_since = nanoseconds()
            atomic_add(pool + _INSIDE, -1)
        elif nanoseconds() - idle_since < _SPIN_NS:
            yield_core(_SPIN_NS)
        else:
            _lock(pool + MUTEX)
            atomic_store(condition + _ASLEEP, 1)
            while atomic_load(pool + _OFFERS) == seen:
                _sleep(condition, pool + MUTEX)
            atomic_store(condition + _ASLEEP, 0)
            _unlock(pool + MUTEX)
            idle_since = nanoseconds()
