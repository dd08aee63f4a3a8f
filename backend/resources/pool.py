"""A bounded pool of memory. Asking a driver or the system costs more than a small kernel does."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

from metalrnn.backend.resources import locks
from metalrnn.backend.resources.finalisers import when_dropped

Block = TypeVar("Block")

_SMALLEST = 256
_PAGE = 16384  # an idle block counts as at least this many bytes, which bounds their number


class Lease(Generic[Block]):
    """A block in use. It goes back to its pool with the last reference."""

    __slots__ = ("_token", "block")

    def __init__(self, pool: "Pool[Block]", size: int, block: Block) -> None:
        self.block = block
        self._token = when_dropped(pool.give_back, size, block)


class Pool(Generic[Block]):
    """Keeps up to `limit` bytes of idle blocks, and drops the sizes that were used longest ago.

    With a limit of 0 nothing is kept, and every block has exactly the size that was asked for.
    `create` raises MemoryError when the device is full. Safe to use from many threads.
    """

    def __init__(
        self, create: Callable[[int], Block], destroy: Callable[[Block], object], limit: int
    ) -> None:
        self.limit = limit
        self.idle_bytes = 0
        self._create = create
        self._destroy = destroy
        self._idle: OrderedDict[int, list[Block]] = OrderedDict()  # by size, the stalest first
        # Reentrant, since the garbage collector may end a lease while this thread holds it.
        self._lock = locks.renewed()

    def take(self, nbytes: int) -> Lease[Block]:
        """A block of at least `nbytes`, and never an empty one."""
        return Lease(self, *self.acquire(nbytes))

    def acquire(self, nbytes: int) -> tuple[int, Block]:
        """As `take`, but gives the size and the block, which the caller must `give_back`."""
        size = _size_class(nbytes)
        if size > self.limit:
            size = max(nbytes, 1)
        with self._lock:
            if blocks := self._idle.get(size):
                self.idle_bytes -= max(size, _PAGE)
                return size, blocks.pop()
        try:
            return size, self._create(size)
        except MemoryError:
            self.trim(0)
            return size, self._create(size)

    def give_back(self, size: int, block: Block) -> None:
        cost = max(size, _PAGE)
        if cost > self.limit:
            self._destroy(block)
            return
        with self._lock:
            blocks = self._idle.setdefault(size, [])
            self._idle.move_to_end(size)
            self.idle_bytes += cost  # before `append`, since Ctrl-C can strike as a call returns
            blocks.append(block)
            if self.idle_bytes > self.limit:
                self.trim(self.limit)

    def trim(self, nbytes: int) -> None:
        """Free idle blocks until at most `nbytes` are left."""
        with self._lock:
            for size in list(self._idle):
                blocks = self._idle[size]
                while blocks and self.idle_bytes > nbytes:
                    self.idle_bytes -= max(size, _PAGE)
                    self._destroy(blocks.pop())


@functools.lru_cache(1024)
def _size_class(nbytes: int) -> int:
    """Round up to one of eight sizes between two powers of two, so that near sizes share blocks."""
    if nbytes <= _SMALLEST:
        return _SMALLEST
    step = max(_SMALLEST, 1 << (nbytes.bit_length() - 4))
    return -(-nbytes // step) * step
