"""Runs a program's commands one after another, with no Python between them.

A command is a record, such as a `Job`, and the drivers that are called on it in turn. The code of a
program is the number of its commands, and then for each: a `Header`, the drivers' addresses, the
image of the record, and its relocations. A relocation is two words: an offset in the image, and the
number of a binding whose address is added to the word there.

The image is copied into the call's scratch memory before it is relocated, so threads can share the
code. The scratch starts with a `Table`, and the addresses of the bindings follow that.
"""

from dataclasses import dataclass

from metalrnn.refimpl.tuned.drivers.job import LINE
from metalrnn.refimpl.tuned.jit import helper
from metalrnn.refimpl.tuned.native import (
    atomic_load,
    call,
    libc,
    load,
    record_at,
    record_dtype,
    stack_memory,
    store,
)

SCRATCH = -1  # its number as a binding
STACK_BYTES = 64 << 10  # a scratch of this size lies on the stack: the pool would slow a stream

_copy_bytes, _set_bytes = libc("memcpy"), libc("memset")
_stack = stack_memory(STACK_BYTES, LINE)


@dataclass
class Header:
    start: int  # of the record, in the scratch
    drivers: int
    image_bytes: int
    relocations: int
    workers: int
    counters: int  # where in the record the bytes start that each driver needs at zero
    counter_bytes: int


@dataclass
class Table:
    cancelled: int
    launch: int  # launch(driver, record, threads, extra) calls a driver on several threads
    threads: int
    extra: int
    scratch: int  # its address, just before those of the other bindings; 0 for the stack


_header_at, _table_at = record_at(Header), record_at(Table)
_HEADER_BYTES, TABLE_BYTES = record_dtype(Header).itemsize, record_dtype(Table).itemsize


def run_commands(code: int, table: int, table_bytes: int) -> None:
    """`table` holds a `Table` and the bindings. The flag in the scratch is the caller's to set."""
    scratch = _table_at(table).scratch
    if not scratch:
        scratch = _stack(0)
        store(scratch, 0)
    _copy_bytes(scratch + 8, table + 8, table_bytes - 8)
    _table_at(scratch).scratch = scratch
    command = code + 8
    for _ in range(load(code)):
        if atomic_load(scratch):  # `Table.cancelled`
            return
        command = _run_command(command, scratch)


@helper
def _run_command(address: int, scratch: int) -> int:
    """Returns the address of the next command."""
    header, table = _header_at(address), _table_at(scratch)
    drivers, record = address + _HEADER_BYTES, scratch + header.start
    image = drivers + 8 * header.drivers
    relocations = image + header.image_bytes
    end = relocations + 16 * header.relocations
    _copy_bytes(record, image, header.image_bytes)
    for relocation in range(relocations, end, 16):
        word = record + load(relocation)
        store(word, load(word) + load(scratch + TABLE_BYTES + 8 * load(relocation + 8)))

    for driver in range(drivers, image, 8):
        _set_bytes(record + header.counters, 0, header.counter_bytes)
        if header.workers == 1:
            call(load(driver), record)
        else:
            call(table.launch, load(driver), record, table.threads, table.extra)
    return end
