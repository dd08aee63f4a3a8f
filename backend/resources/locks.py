"""Locks that a forked child finds free. The thread that held one does not exist there."""

import contextlib
import logging  # noqa: F401  Its fork hook must run after ours: threads that we wait for may log.
import os
import sys
import threading
from typing import Any, cast

# The longest that a fork waits for a lock: another library's hook may have stopped its holder.
_PATIENCE_SECONDS = 60

_all: list[Any] = []
_awaited: list[Any] = []
_forking = threading.local()


class _ReplaceableLock:
    """For a Python whose own locks cannot be reset. It is slower to take."""

    def __init__(self) -> None:
        self._at_fork_reinit()

    def _at_fork_reinit(self) -> None:
        lock = threading.RLock()
        self.acquire, self.release = lock.acquire, lock.release

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *exception: object) -> None:
        self.release()


def renewed() -> threading.RLock:
    """A reentrant lock, for work that a child can do again if a fork cuts it short."""
    lock = threading.RLock()
    _all.append(lock if hasattr(lock, "_at_fork_reinit") else _ReplaceableLock())
    return cast(threading.RLock, _all[-1])


def awaited() -> threading.RLock:
    """A reentrant lock that a fork waits for, for work that cannot be left half done."""
    _awaited.append(lock := renewed())
    return lock


# Held round imports inside functions. A child would wait for ever for a half-imported module.
importing = awaited()


def _before_fork() -> None:
    held = _forking.held = contextlib.ExitStack()
    for lock in _awaited:
        if lock.acquire(timeout=_PATIENCE_SECONDS):
            held.callback(lock.release)
    # Numba's and LLVM's own locks are private. Without them, a fork does not wait for a compile.
    with contextlib.suppress(KeyError, AttributeError):
        held.enter_context(sys.modules["numba.core.compiler_lock"].global_compiler_lock)
        held.enter_context(sys.modules["llvmlite.binding.ffi"].lib._lock)  # also taken alone


def _in_parent() -> None:
    _forking.held.close()


def _in_child() -> None:
    _forking.held.close()
    for lock in _all:
        if lock.acquire(blocking=False):  # free, or held by the thread that forked
            lock.release()
        else:
            lock._at_fork_reinit()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
