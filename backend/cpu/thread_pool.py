"""Runs a native job on several threads: a host library's if it has some, else our own.

A job is `entry(address)`. Any number of threads may call it, and when all of them have returned
it is done.
"""

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

from metalrnn.backend.cpu import affinity, native_threads, threads
from metalrnn.backend.cpu.memory import Block
from metalrnn.refimpl.tuned.drivers import thread_pool
from metalrnn.refimpl.tuned.drivers.job import LINE
from metalrnn.refimpl.tuned.jit import callback


def launch(team: threads.HostTeam | None, workers: int) -> tuple[int, int, int]:
    """How native code runs a job on up to `workers` threads, the caller among them.

    Gives the address of a `function(entry, address, threads, extra)`, and its last two arguments.
    """
    # OpenMP waits for every one of its threads, even for those that have no core.
    if team and team.parallel and not team.forked and workers <= team.count() <= threads.cores():
        return team.parallel, team.count(), 0  # OpenMP would start new threads for another count
    return _own.launch(workers - 1)


def run_interruptibly(work: Callable[[], None], cancel: Callable[[], None]) -> None:
    """Do long native work on another thread, since Python sees Ctrl-C only while it runs Python."""
    if not native_threads.is_main():
        return work()
    failures: list[Exception] = []
    has_begun = has_ended = False
    running = native_threads.new_lock()
    running.acquire()

    def run_and_report() -> None:
        nonlocal has_begun, has_ended
        has_begun = True
        try:
            work()
        except Exception as failure:
            failures.append(failure)
        has_ended = True
        running.release()

    def wait() -> None:
        while not has_ended:
            running.acquire(timeout=0.1)  # the signal may have gone to another thread

    try:
        if not native_threads.start(run_and_report):
            return work()
        wait()
    except BaseException:
        cancel()
        if has_begun:
            wait()
        raise
    if failures:
        raise failures[0]


class _ThreadPool:
    def __init__(self) -> None:
        self._memory = Block(thread_pool.CONDITIONS + threads.MAX_THREADS * LINE)
        self._memory.array[:] = 0
        libc = ctypes.CDLL(None)
        libc.pthread_mutex_init(ctypes.c_void_p(self._memory.address + thread_pool.MUTEX), None)
        for offset in range(thread_pool.CONDITIONS, self._memory.size, LINE):
            libc.pthread_cond_init(ctypes.c_void_p(self._memory.address + offset), None)
        self._threads = 0
        self._growing = native_threads.new_lock()

    def launch(self, helpers: int) -> tuple[int, int, int]:
        if self._threads < helpers:
            self._grow(helpers)
        offer, _ = entries()
        return offer.address, helpers, self._memory.address

    def _grow(self, size: int) -> None:
        _, serve = entries()  # any compile happens on the caller's thread
        cores = affinity.allowed_cores()
        with self._growing:
            # With no room for another thread, the work goes on with fewer.
            while self._threads < size:
                if not native_threads.start(self._serve, serve.ctypes, self._threads, cores):
                    return
                self._threads += 1

    def _serve(self, serve: Callable[[int, int], None], number: int, cores: frozenset[int]) -> None:
        affinity.unbind(cores)
        serve(self._memory.address, number)


@functools.cache
def entries() -> tuple[Any, Any]:
    """The pool's compiled functions: `offer` and `serve`."""
    offer = callback(thread_pool.offer, "void(int64, int64, int64, int64)")
    return offer, callback(thread_pool.serve, "void(int64, int64)")


def _after_fork() -> None:
    global _own
    _own = _ThreadPool()


_own = _ThreadPool()
os.register_at_fork(after_in_child=_after_fork)
