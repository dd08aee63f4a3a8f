"""Runs a native job on several threads: a host library's if it has some, else our own.

A job is `entry(address)`. Any number of threads may call it, and when all of them have returned
it is done.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import resource
import threading
from collections.abc import Callable
from typing import Any

from metalrnn.backend.cpu import threads
from metalrnn.backend.cpu.memory import Block
from metalrnn.refimpl.tuned.drivers import thread_pool
from metalrnn.refimpl.tuned.drivers.job import LINE
from metalrnn.refimpl.tuned.jit import callback

_THREAD_BYTES = 32 << 20  # ample for a thread's first frames, and for a stack that no limit sizes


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
    failures: list[Exception] = []
    finished = threading.Event()

    def run_and_report() -> None:
        try:
            work()
        except Exception as failure:
            failures.append(failure)
        finished.set()

    thread = threading.Thread(target=run_and_report, name="metalrnn-call", daemon=True)
    try:
        if threading.current_thread() is not threading.main_thread() or not _started(thread):
            return work()
        while not finished.wait(0.1):  # the signal may have gone to another thread
            pass
    except BaseException:
        cancel()
        if thread.is_alive():
            thread.join()
        raise
    if failures:
        raise failures[0]


def _started(thread: threading.Thread) -> bool:
    """False if the process may have no more threads. The work then goes on with fewer."""
    stack_bytes = max(resource.getrlimit(resource.RLIMIT_STACK)[0], 0)
    with contextlib.suppress(RuntimeError, OSError):
        # `start` waits for ever if the thread gets a stack, but no memory for its first frame.
        mmap.mmap(-1, stack_bytes + _THREAD_BYTES, mmap.MAP_PRIVATE).close()
        thread.start()
        return True
    return False


class _ThreadPool:
    def __init__(self) -> None:
        self._memory = Block(thread_pool.CONDITIONS + threads.MAX_THREADS * LINE)
        self._memory.array[:] = 0
        libc = ctypes.CDLL(None)
        libc.pthread_mutex_init(ctypes.c_void_p(self._memory.address + thread_pool.MUTEX), None)
        for offset in range(thread_pool.CONDITIONS, self._memory.size, LINE):
            libc.pthread_cond_init(ctypes.c_void_p(self._memory.address + offset), None)
        self._threads = 0
        self._growing = threading.Lock()

    def launch(self, helpers: int) -> tuple[int, int, int]:
        if self._threads < helpers:
            self._grow(helpers)
        offer, _ = _entries()
        return offer.address, helpers, self._memory.address

    def _grow(self, size: int) -> None:
        _entries()  # any compile happens on the caller's thread
        with self._growing:
            while self._threads < size:
                name, number = f"metalrnn-{self._threads}", (self._threads,)
                if not _started(threading.Thread(None, self._serve, name, number, daemon=True)):
                    return
                self._threads += 1

    def _serve(self, number: int) -> None:
        _entries()[1].ctypes(self._memory.address, number)


@functools.cache
def _entries() -> tuple[Any, Any]:
    offer = callback(thread_pool.offer, "void(int64, int64, int64, int64)")
    return offer, callback(thread_pool.serve, "void(int64, int64)")


def _after_fork() -> None:
    global _own
    _own = _ThreadPool()


_own = _ThreadPool()
os.register_at_fork(after_in_child=_after_fork)
