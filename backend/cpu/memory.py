"""Aligned memory for the kernels. A little of it is kept, since fresh pages are slow to touch."""

import ctypes
from collections import deque

import numpy as np
from numpy.typing import NDArray

from metalrnn.backend import memory

ALIGNMENT = 128
_KEPT_BLOCKS, _KEPT_BYTES = 4, 64 << 20


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % ALIGNMENT  # the quickest way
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
