"""Aligned memory for the kernels. A little of it is kept, since fresh pages are slow to touch."""

from collections import deque

import numpy as np

from metalrnn.backend import memory

ALIGNMENT = 128
_KEPT_BLOCKS, _KEPT_BYTES = 4, 64 << 20


class Block:
    """Aligned bytes that hold garbage."""

    def __init__(self, size: int) -> None:
        if size > memory.PHYSICAL_BYTES:
            raise memory.too_large("the scratch memory of this call", size)
        raw = np.empty(size + ALIGNMENT, np.uint8)
        start = -raw.ctypes.data % ALIGNMENT
        self.size, self.array = size, raw[start : start + size]
        self.address, self.bytes = raw.ctypes.data + start, self.array.data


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
