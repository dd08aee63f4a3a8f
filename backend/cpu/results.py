"""Memory for arrays that the caller may keep. Fresh pages are slow to touch, so it is reused."""

import contextlib
import ctypes
import mmap
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metalrnn.backend.cpu.memory import Bytes, aligned_bytes, release_scratch
from metalrnn.backend.protocol import DType
from metalrnn.backend.resources import memory
from metalrnn.backend.resources.finalisers import when_dropped
from metalrnn.backend.resources.pool import Pool

ALIGNED_BYTES = 1 << 16  # from here on, vectors that straddle cache lines cost more than aligning
POOLED_BYTES = 1 << 20  # malloc is apt to give their pages back. Leases would slow smaller calls

_POOL_BYTES = 64 << 20
_LARGE_BYTES = _POOL_BYTES // 2  # these would empty the pool, and have a list of their own
_MADV_FREE = getattr(mmap, "MADV_FREE", 8)  # a Python built on an old Linux lacks Linux's number

_pool = Pool(aligned_bytes, lambda array: None, _POOL_BYTES)
_dropped: deque[Bytes] = deque(maxlen=4)
_advise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


def empty(shape: tuple[int, ...], dtype: DType, nbytes: int) -> NDArray[Any]:
    if nbytes < ALIGNED_BYTES:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, result_bytes(nbytes))


def result_bytes(size: int) -> Bytes:
    """Aligned garbage."""
    if POOLED_BYTES <= size < _LARGE_BYTES:
        lease = _pool.take(size)
        return np.asarray(_Owner(lease.block, lease))[:size]
    if not _LARGE_BYTES <= size <= memory.PHYSICAL_BYTES // 32:
        return aligned_bytes(size)
    spare = _take_dropped(size)
    array = aligned_bytes(size) if spare is None else spare
    return np.asarray(_Owner(array, when_dropped(_keep_dropped, array)))[:size]


def release_kept() -> None:
    """Free all that is kept for later calls, scratch included."""
    release_scratch()
    _pool.trim(0)
    _dropped.clear()


class _Owner:
    """The base of an array's views. Its token holds the memory, and gives it back when they go."""

    __slots__ = ("__array_interface__", "_token")

    def __init__(self, array: Bytes, token: object) -> None:
        self._token, self.__array_interface__ = token, array.__array_interface__


def _take_dropped(size: int) -> Bytes | None:
    """If none suits, the shapes have changed: all are freed, so as not to add to the next peak."""
    others: list[Bytes] = []
    with contextlib.suppress(IndexError):
        while not size <= (array := _dropped.pop()).size <= size + size // 8:
            others.append(array)
        _dropped.extend(reversed(others))
        return array
    return None


def _keep_dropped(array: Bytes) -> None:
    """The system may take the pages back if it runs short. Until then they cost no fault."""
    address, page = array.ctypes.data, mmap.PAGESIZE
    _advise(address + -address % page, (array.size // page - 1) * page, _MADV_FREE)
    _dropped.append(array)
