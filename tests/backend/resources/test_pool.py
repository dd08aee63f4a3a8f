"""The buffer pool reuses memory, and stays within its bound."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from metalrnn.backend.resources.pool import Pool

MB = 2**20


class Heap:
    """Hands out distinct blocks, up to a capacity in bytes."""

    def __init__(self, capacity=2**40):
        self.capacity = capacity
        self.sizes = {}

    def create(self, nbytes):
        if self.used() + nbytes > self.capacity:
            raise MemoryError
        block = object()
        self.sizes[block] = nbytes
        return block

    def used(self):
        return sum(list(self.sizes.values()))

    def pool(self, limit):
        return Pool(self.create, self.sizes.pop, limit)


def test_a_block_is_reused_for_a_near_size_but_never_while_in_use():
    pool = Heap().pool(MB)
    first = pool.take(100_000)
    block = first.block
    assert pool.take(100_000).block is not block
    del first
    assert pool.take(100_001).block is block


def test_idle_memory_is_bounded_and_rounding_wastes_an_eighth_at_most(rng):
    heap = Heap()
    pool = heap.pool(MB)
    for nbytes in (2 ** rng.uniform(0, 21, 2000)).astype(int).tolist():
        lease = pool.take(nbytes)
        assert nbytes <= heap.sizes[lease.block] <= max(nbytes + 256, nbytes * 1.125)
        del lease
        assert heap.used() <= MB


def test_the_number_of_idle_blocks_is_bounded():
    heap = Heap()
    pool = heap.pool(MB)
    leases = [pool.take(1) for _ in range(1000)]
    del leases
    assert len(heap.sizes) == 64


def test_the_stalest_size_is_dropped_first():
    heap = Heap()
    pool = heap.pool(MB)
    for nbytes in (MB // 4, MB // 2, MB // 4, 3 * MB // 8):
        pool.take(nbytes)
    assert sorted(heap.sizes.values()) == [MB // 4, 3 * MB // 8]


def test_idle_blocks_are_freed_before_memory_runs_out():
    heap = Heap(capacity=MB)
    pool = heap.pool(MB)
    pool.take(MB // 2)
    lease = pool.take(MB)
    assert list(heap.sizes) == [lease.block]
    with pytest.raises(MemoryError):
        pool.take(1)


def test_without_a_limit_blocks_are_exact_and_freed_at_once():
    heap = Heap()
    lease = heap.pool(0).take(1001)
    assert heap.used() == 1001
    del lease
    assert heap.used() == 0


def test_threads_never_share_a_block():
    heap, in_use = Heap(), {}
    pool = heap.pool(MB // 16)

    def work(thread):
        for n in range(2000):
            lease = pool.take(n % 3 * 20_000)
            assert in_use.setdefault(lease.block, thread) == thread
            assert lease.block in heap.sizes
            del in_use[lease.block]

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert heap.used() <= pool.idle_bytes <= MB // 16


def test_a_lease_that_outlives_the_pools_module_ends_quietly():
    script = (
        "import atexit; from metalrnn.backend.resources import pool;"
        "lease = pool.Pool(bytearray, print, 2**20).take(8);"
        "atexit.register(setattr, pool, '_PAGE', None)"  # as Python clears a module at exit
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
