"""The emulator's device buffers."""

import contextlib
import ctypes
import mmap
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Unused addresses on both sides of a buffer, so that an overrun does not land in another one.
_MARGIN = 2**19


class _Memory(ctypes.Structure):
    """What the checker knows of a buffer, as in checker.h."""

    _fields_ = (
        ("base", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
        ("written", ctypes.c_void_p),
        ("unwritten", ctypes.c_size_t),
    )


class Buffer(np.ndarray[Any, np.dtype[np.uint8]]):
    """Zero-filled bytes that the host shares. An array, for the sake of the buffer protocol."""

    handle: int  # the address of its _Memory
    _memory: _Memory
    _written: NDArray[np.bool_]

    def __new__(cls, nbytes: int) -> "Buffer":
        pages = mmap.mmap(-1, nbytes + 2 * _MARGIN, flags=mmap.MAP_PRIVATE)
        # Linux may back neighbouring buffers with one huge page, margins and all.
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                pages.madvise(mmap.MADV_NOHUGEPAGE)
        self = super().__new__(cls, nbytes, np.uint8, pages, _MARGIN)
        self._memory = _Memory(base=self.ctypes.data, size=nbytes)
        self.handle = ctypes.addressof(self._memory)
        return self

    def reset(self, nbytes: int, filled: bool) -> None:
        """Let kernels use only the first `nbytes`. Unless `filled`, they must write before reading.

        metalcompute has no such method.
        """
        self._memory.size = nbytes
        self._memory.unwritten = 0 if filled else nbytes
        if self._memory.unwritten:
            self._written = np.zeros(nbytes, np.bool_)
            self._memory.written = ctypes.addressof(ctypes.c_char.from_buffer(self._written.data))

    def poison_unwritten(self, copy: NDArray[np.uint8], start: int) -> None:
        """In a copy of the bytes from `start` on, turn those that nothing wrote into NaNs."""
        if self._memory.unwritten:
            copy[~self._written[start : start + len(copy)]] = 0xFF
