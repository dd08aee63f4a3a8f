"""The small commands beside a layer's job: sorting the batch's rows, and copying an array."""

from dataclasses import dataclass

from metalrnn.refimpl.tuned.drivers.job import Array
from metalrnn.refimpl.tuned.jit import helper
from metalrnn.refimpl.tuned.native import call, load, load_int32, record_at, store


@dataclass
class SortRows:
    """Order the rows from longest to shortest. Rows of one length keep their order."""

    lengths: int  # the address of (B,) int32, which are clamped to 0..T; or 0 if all are T
    ranked: int  # that of (2, B) int64: the row that has each rank, and its length
    T: int
    B: int


@dataclass
class CopyRows:
    """Copy an array of any strides into a contiguous one."""

    source: Array
    destination: Array
    planes: int
    rows: int
    columns: int
    routine: int  # the address of the vector routine `copy`


_sort_at, _copy_at = record_at(SortRows), record_at(CopyRows)


def sort_rows(address: int) -> None:
    """A heapsort of keys with a row's padding in their high half, and its number in the low."""
    task = _sort_at(address)
    keys, B = task.ranked, task.B
    for row in range(B):
        length = min(max(load_int32(task.lengths + 4 * row), 0), task.T) if task.lengths else task.T
        store(keys + 8 * row, (task.T - length) << 32 | row)
    if not task.lengths:
        return
    for root in range(B // 2 - 1, -1, -1):
        _sift_down(keys, root, B, load(keys + 8 * root))
    for end in range(B - 1, 0, -1):
        last = load(keys + 8 * end)
        store(keys + 8 * end, load(keys))
        _sift_down(keys, 0, end, last)
    for rank in range(B):
        key = load(keys + 8 * rank)
        store(keys + 8 * rank, key & 0xFFFFFFFF)
        store(keys + 8 * (B + rank), task.T - (key >> 32))


@helper
def _sift_down(keys: int, node: int, end: int, key: int) -> None:
    """Put `key` at `node` or below, so that no key before `end` is larger than its parent."""
    while 2 * node + 1 < end:
        child = 2 * node + 1
        if child + 1 < end and load(keys + 8 * child + 8) > load(keys + 8 * child):
            child += 1
        if load(keys + 8 * child) < key:
            break
        store(keys + 8 * node, load(keys + 8 * child))
        node = child
    store(keys + 8 * node, key)


def copy_rows(address: int) -> None:
    task = _copy_at(address)
    source, destination = task.source, task.destination
    for plane in range(task.planes):
        into = destination.address + plane * destination.plane, destination.row
        start = source.address + plane * source.plane, source.row, source.element
        call(task.routine, into, start, task.rows, task.columns)
