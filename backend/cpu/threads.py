"""How many threads a CPU call uses, and whose they are."""

import ctypes
import operator
import os
from collections.abc import Callable

from metalrnn.backend.cpu import affinity
from metalrnn.backend.resources import macos

MAX_THREADS = 256

_chosen: int | None = None


def get_num_threads() -> int:
    """The most threads that a call on the "cpu" device uses.

    Unless `set_num_threads` was called, this is $METALRNN_NUM_THREADS, or else the number of cores
    that the process may run on. A Mac's efficiency cores are left out, and a container's CPU
    limit is followed.
    """
    if _chosen is not None:
        return _chosen
    if text := os.environ.get("METALRNN_NUM_THREADS", "").strip():
        return _checked(int(text) if text.isdecimal() else text, "METALRNN_NUM_THREADS")
    return min(cores(), macos.performance_cores() or affinity.quota() or MAX_THREADS)


def set_num_threads(n: int | None) -> None:
    """Set the thread count of the "cpu" device for the whole process. None restores the default."""
    global _chosen
    if n is not None and (isinstance(n, bool) or not hasattr(n, "__index__")):
        raise TypeError(f"n must be an integer or None, got {type(n).__name__}")
    _chosen = None if n is None else _checked(operator.index(n), "n")


def cores() -> int:
    """The number of cores that this process may run on."""
    return min(len(affinity.allowed_cores()), MAX_THREADS)


def count_for(team: "HostTeam | None") -> int:
    return min(team.count(), MAX_THREADS) if team else get_num_threads()


def _checked(count: int | str, name: str) -> int:
    if isinstance(count, str) or not 1 <= count <= MAX_THREADS:
        raise ValueError(f"{name} must be a whole number from 1 to {MAX_THREADS}, got {count!r}")
    return count


class HostTeam:
    """The threads of a library that calls us.

    Its OpenMP workers spin for a while after each of its own operations, and would take the cores
    from ours. So we run on them. On Apple silicon they sleep at once instead, so there our own pool
    serves, which does not have to wake them for each layer.

    Args:
        count: Gives the library's thread count.
        library: A loaded shared object that links to the library's OpenMP runtime. Without such a
            runtime, only the count is followed.
    """

    forked = False  # OpenMP's threads do not survive a fork

    def __init__(self, count: Callable[[], int], library: str | None) -> None:
        self.count = count
        if macos.is_apple_silicon():
            library = None
        # GNU's name for starting a parallel region. LLVM's and Intel's runtimes have it too.
        parallel = getattr(ctypes.CDLL(library), "GOMP_parallel", None) if library else None
        self.parallel = ctypes.cast(parallel or 0, ctypes.c_void_p).value or 0  # its address


def _after_fork() -> None:
    HostTeam.forked = True


os.register_at_fork(after_in_child=_after_fork)
