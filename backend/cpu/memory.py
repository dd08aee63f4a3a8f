"""Aligned memory for the kernels. Some is kept for later calls: fresh pages are slow to touch."""

import contextlib
import ctypes
import mmap
from collections import deque

import numpy as np
from numpy.typing import NDArray

from metalrnn.backend import memory
from metalrnn.refimpl._native import DATA_OFFSET

Bytes = NDArray[np.uint8]

ALIGNED_BYTES = 1 << 16  # from here on, vectors that straddle cache lines cost more than aligning

_ALIGNMENT = 128
_KEPT_BLOCKS, _KEPT_BYTES = 4, 64 << 20
_LARGE_BYTES = 32 << 20  # malloc recycles smaller arrays itself
_MADV_FREE = getattr(mmap, "MADV_FREE", 8)  # a Python built on an old Linux lacks Linux's number
_word_at = ctypes.c_size_t.from_address


def _aligned_bytes(size: int) -> Bytes:
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -_word_at(id(raw) + DATA_OFFSET).value % _ALIGNMENT  # the quickest way to its address
    return raw[start : start + size]


def result_bytes(size: int) -> Bytes:
    """Garbage, for an array that the caller may keep."""
    if not _LARGE_BYTES <= size <= memory.PHYSICAL_BYTES // 32:
        return _aligned_bytes(size)
    spare = _take_dropped(size)
    return np.asarray(_Loan(_aligned_bytes(size) if spare is None else spare))[:size]


_dropped: deque[Bytes] = deque(maxlen=_KEPT_BLOCKS)


def _take_dropped(size: int) -> Bytes | None:
    """If none suits, the shapes have changed: all are freed, so as not to add to the next peak."""
    others: list[Bytes] = []
    with contextlib.suppress(IndexError):
        while not size <= (array := _dropped.pop()).size <= size + size // 8:
            others.append(array)
        _dropped.extend(reversed(others))
        return array
    return None


class _Loan:
    """The owner of a large array's memory, which it keeps for reuse when the last view is gone."""

    _advise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )
    _page, _free, _keep = mmap.PAGESIZE, _MADV_FREE, _dropped.append  # globals may go first

    def __init__(self, array: Bytes) -> None:
        self._array, self.__array_interface__ = array, array.__array_interface__

    def __del__(self) -> None:
        # The system may take the pages back if it runs short. Until then they cost no fault.
        address, page = self.__array_interface__["data"][0], self._page
        self._advise(address + -address % page, (self._array.size // page - 1) * page, self._free)
        self._keep(self._array)


class Block:
    """Aligned bytes that hold garbage, and their address."""

    def __init__(self, size: int) -> None:
        if size > memory.PHYSICAL_BYTES:
            raise memory.too_large("the scratch memory of this call", size)
        self.size, self.array = size, _aligned_bytes(size)
        self.address, self.bytes = self.array.ctypes.data, self.array.data


_spare: deque[Block] = deque(maxlen=_KEPT_BLOCKS)


def take_scratch(size: int) -> Block:
    """A block that no other call is using."""
    try:
        block = _spare.pop()
    except IndexError:
        return Block(size)
    return block if block.size >= size else Block(size)


def return_scratch(block: Block) -> None:
    if block.size <= _KEPT_BYTES:
        _spare.append(block)
