"""The native half of the thread pool: it offers a job to threads that spin briefly, then sleep.

The offer is open only while the caller itself works on the job, and a job can be finished by any
number of threads. So the caller never waits for a thread to wake.
"""

from metalrnn.refimpl._job import LINE
from metalrnn.refimpl._native import (
    atomic_add,
    atomic_load,
    atomic_replace,
    atomic_store,
    call,
    libc,
    nanoseconds,
)
from metalrnn.refimpl._schedule import yield_core

# Offsets in the pool's memory.
_OFFERS, _HELPERS, _ENTRY, _JOB = 0, 8, 16, 24  # `_HELPERS` is 0 while there is no offer
_BUSY, _INSIDE, _ASLEEP, MUTEX, CONDITION = range(LINE, 6 * LINE, LINE)
POOL_BYTES = 6 * LINE

_SPIN_NS = 300_000  # longer than the Python between two layers; waking costs a good part of it

_lock, _unlock = libc("pthread_mutex_lock"), libc("pthread_mutex_unlock")
_sleep, _wake_all = libc("pthread_cond_wait"), libc("pthread_cond_broadcast")


def offer(pool: int, entry: int, job: int, helpers: int) -> None:
    """Run entry(job) here and on up to `helpers` threads; alone if another caller has the pool."""
    if not atomic_replace(pool + _BUSY, 0, 1):
        call(entry, job)
        return
    atomic_store(pool + _ENTRY, entry)
    atomic_store(pool + _JOB, job)
    atomic_store(pool + _HELPERS, helpers)
    atomic_add(pool + _OFFERS, 1)
    if atomic_load(pool + _ASLEEP):
        _lock(pool + MUTEX)
        _unlock(pool + MUTEX)  # whoever was falling asleep is now waiting, and will hear us
        _wake_all(pool + CONDITION)
    call(entry, job)
    atomic_store(pool + _HELPERS, 0)
    while atomic_load(pool + _INSIDE):
        yield_core()
    atomic_store(pool + _BUSY, 0)


def serve(pool: int, number: int) -> None:
    """The life of a pool thread."""
    seen, idle_since = 0, 0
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
            yield_core()
        else:
            _lock(pool + MUTEX)
            atomic_add(pool + _ASLEEP, 1)
            while atomic_load(pool + _OFFERS) == seen:
                _sleep(pool + CONDITION, pool + MUTEX)
            atomic_add(pool + _ASLEEP, -1)
            _unlock(pool + MUTEX)
            idle_since = nanoseconds()
