"""Which cores the process may run on, and how much of their time a container gives it."""

import contextlib
import ctypes
import functools
import math
import os
from pathlib import Path

from metalrnn.backend.resources import locks

_CGROUP = Path("/sys/fs/cgroup")  # in a container, this is the container's own group
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # versions 2 and 1
_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def allowed_cores() -> frozenset[int]:
    """The numbers of the cores, also where OpenMP has bound this thread to a few of them."""
    if not hasattr(os, "sched_getaffinity"):
        return frozenset(range(os.cpu_count() or 1))
    return _before_binding(frozenset(os.sched_getaffinity(0)))


def unbind(cores: frozenset[int]) -> None:
    """Let a new thread run on all these cores. It has inherited the binding of its parent."""
    if hasattr(os, "sched_setaffinity"):
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, cores)


@functools.cache
def quota() -> int | None:
    """The cores' worth of time that a limit such as `docker run --cpus` allows, rounded up."""
    for names in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # "max" and -1 mean no limit
            time, period = map(int, " ".join((_CGROUP / n).read_text() for n in names).split())
            if time > 0 and period > 0:
                return math.ceil(time / period)
    return None


@functools.lru_cache(256)
def _before_binding(mask: frozenset[int]) -> frozenset[int]:
    """OpenMP divides the cores into places, and binds each thread to one, the main thread too."""
    if any(map(os.environ.get, _BINDING_VARIABLES)):
        with locks.importing:
            from threadpoolctl import ThreadpoolController
        for runtime in ThreadpoolController().select(user_api="openmp").lib_controllers:
            if mask in (places := _places(runtime.dynlib)):
                return mask.union(*places)
    return mask


def _places(openmp: ctypes.CDLL) -> list[frozenset[int]]:
    places = []
    if hasattr(openmp, "omp_get_num_places"):  # from OpenMP 4.5 on
        for place in range(openmp.omp_get_num_places()):
            cores = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
            openmp.omp_get_place_proc_ids(place, cores)
            places.append(frozenset(cores))
    return places
