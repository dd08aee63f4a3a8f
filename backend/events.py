"""Counts what the devices do, for `metalrnn.profile`."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from metalrnn.backend.resources import locks

# Gets an INFO record before each compile that is not served from a cache.
compile_log = logging.getLogger("metalrnn.compile")


@dataclass(eq=False)
class Profile:
    """What ran inside a `profile()` block, on any thread.

    Attributes:
        launches: Shader launches and calls of CPU kernels.
        compiles: Kernels that this process had to build or load.
        readbacks: Times that tensor data or a bounded size was read by the host.
        kernels: Launches by (device name, kernel name).
        commits: Metal command buffers that we sent to the GPU.
        waits: Times that the host blocked on the GPU.
        gpu_seconds: The GPU's own time for the command buffers that ended, on "metal-direct".
    """

    launches: int = 0
    compiles: int = 0
    readbacks: int = 0
    kernels: Counter[tuple[str, str]] = field(default_factory=Counter)
    commits: int = 0
    waits: int = 0
    gpu_seconds: float = 0.0


_lock = locks.renewed()
_active: list[Profile] = []
_is_counted = ContextVar("is_counted", default=True)


@contextmanager
def profile() -> Iterator[Profile]:
    """Count the launches, compiles, readbacks, commits and waits of a block. Blocks may nest."""
    counts = Profile()
    with _lock:
        _active.append(counts)
    try:
        yield counts
    finally:
        with _lock:
            _active.remove(counts)


@contextmanager
def uncounted() -> Iterator[None]:
    """For checks of our own, which are not the user's work. Only their compiles count."""
    token = _is_counted.set(False)
    try:
        yield
    finally:
        _is_counted.reset(token)


def is_profiling() -> bool:
    return bool(_active) and _is_counted.get()


def launched(device: str, kernel: str, times: int = 1) -> None:
    if _active and _is_counted.get():
        with _lock:
            for counts in _active:
                counts.launches += times
                counts.kernels[device, kernel] += times


def compiled() -> None:
    _add("compiles", 1)


def read_back() -> None:
    _add("readbacks", 1)


def committed() -> None:
    _add("commits", 1)


def waited() -> None:
    _add("waits", 1)


def gpu_worked(seconds: float) -> None:
    _add("gpu_seconds", seconds)


def _add(counter: str, amount: float) -> None:
    if _active and (_is_counted.get() or counter == "compiles"):
        with _lock:
            for counts in _active:
                setattr(counts, counter, getattr(counts, counter) + amount)
