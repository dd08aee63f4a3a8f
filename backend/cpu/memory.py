"""The host's memory: aligned, and pooled, since fresh pages are slow to touch."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metalrnn.backend.resources import memory
from metalrnn.backend.resources.pool import Lease, Pool

ALIGNED_BYTES = 1 << 16  # arrays this large are aligned: split cache lines would cost more
# Results of this size or more are pooled, since malloc is apt to give their pages back to the
# system. For smaller ones, a lease would cost more time than it saves.
POOLED_BYTES = 1 << 20

_ALIGNMENT = 128


def _public_address(array: NDArray[Any]) -> int:
    return int(array.ctypes.data)


def _address_reader() -> Callable[[NDArray[Any]], int]:
    """Reading an array's C struct is five times as quick as `ctypes.data`. A probe checks it."""
    word_at, offset = ctypes.c_size_t.from_address, object.__basicsize__

    def from_struct(array: NDArray[Any]) -> int:
        return word_at(id(array) + offset).value

    probe = np.empty(3)[1:]
    works = sys.implementation.name == "cpython" and from_struct(probe) == _public_address(probe)
    return from_struct if works else _public_address


address_of = _address_reader()  # of an array's first element


def _aligned_bytes(size: int) -> NDArray[np.uint8]:
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -address_of(raw) % _ALIGNMENT
    return raw[start : start + size]


class Block:
    """Aligned bytes that hold garbage, and their address."""

    def __init__(self, size: int) -> None:
        if size > memory.PHYSICAL_BYTES:
            raise memory.too_large("the scratch memory of this call", size)
        self.size, self.array = size, _aligned_bytes(size)
        self.address, self.bytes = address_of(self.array), self.array.data


# For a call's scratch, and for large arrays that the caller has dropped.
pool = Pool(Block, lambda block: None, limit=min(memory.PHYSICAL_BYTES // 32, 1 << 30))


def result_bytes(size: int) -> NDArray[np.uint8]:
    """Aligned, uninitialised bytes for a result. The caller may keep them as long as it likes."""
    if not POOLED_BYTES <= size <= pool.limit:
        return _aligned_bytes(size)
    return np.asarray(_Owner(pool.take(size)))[:size]


class _Owner:
    """The base of an array's views. The block goes back to the pool with the last of them."""

    __slots__ = ("__array_interface__", "_lease")

    def __init__(self, lease: Lease[Block]) -> None:
        self._lease, self.__array_interface__ = lease, lease.block.array.__array_interface__
