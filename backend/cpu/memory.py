"""Aligned memory for the kernels. Scratch is kept for later calls: fresh pages are slow."""

import ctypes
from collections import deque

import numpy as np
from numpy.typing import NDArray

from metalrnn.backend.resources import memory
from metalrnn.refimpl.tuned.native import DATA_OFFSET

Bytes = NDArray[np.uint8]

_ALIGNMENT = 128
_KEPT_BLOCKS, _KEPT_BYTES = 4, 64 << 20
_word_at = ctypes.c_size_t.from_address


def aligned_bytes(size: int) -> Bytes:
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -_word_at(id(raw) + DATA_OFFSET).value % _ALIGNMENT  # the quickest way to its address
    return raw[start : start + size]


class Block:
    """Aligned bytes that hold garbage, and their address."""

    def __init__(self, size: int) -> None:
        if size > memory.PHYSICAL_BYTES:
            raise memory.too_large("the scratch memory of this call", size)
        self.size, self.array = size, aligned_bytes(size)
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


def release_scratch() -> None:
    _spare.clear()
