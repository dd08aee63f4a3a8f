"""A program's commands as the native code that `refimpl/tuned/drivers/commands.py` runs."""

import struct
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from metalrnn.backend.arrays import View
from metalrnn.backend.cpu import machine
from metalrnn.backend.cpu.job_layout import Space
from metalrnn.backend.cpu.memory import ALIGNED_BYTES, result_bytes
from metalrnn.backend.layout import Layout
from metalrnn.backend.program import Builder
from metalrnn.refimpl.tuned.drivers.commands import SCRATCH, TABLE_BYTES

# One word of a record. A view stands for its address, and None for 0.
Field: TypeAlias = int | float | View | None

BYTE = np.dtype(np.uint8)
CANCELLED = View(SCRATCH, BYTE, Layout((), (), 0))  # `Table.cancelled`


class Work(NamedTuple):
    """A record, and the drivers to call on it."""

    workspace: View  # the record is copied to its start
    drivers: Sequence[Callable[[int], None]]
    fields: Sequence[Field]
    head: bytes = b""  # the words of the record that come before `fields`
    workers: int = 1
    counters: range = range(0)  # the bytes of the workspace that each driver needs at zero
    seconds: float = 0.0  # roughly, on one core


class Executable(NamedTuple):
    code: "array[int]"
    address: int  # of the code
    run: Callable[[int, bytes, int], None]  # `run_commands`
    table: Callable[..., bytes]  # of the fields of a `Table`, and the bindings
    scratch_bytes: int
    workers: int
    seconds: float
    new_outputs: list[Callable[[], NDArray[Any]]]  # each makes one, as a NumPy array


def executable(builder: Builder, outputs: Sequence[View]) -> Executable:
    offsets, scratch_bytes = _scratch_offsets(builder)
    works: list[Work] = [command.work for command in builder.commands]
    code = array("q", [len(works)])
    for work in works:
        words, relocations = _relocatable(work, offsets)
        image_bytes, counters = len(work.head) + 8 * len(words), work.counters
        code.extend((offsets[work.workspace.buffer], len(work.drivers), image_bytes))  # a `Header`
        code.extend((len(relocations) // 2, work.workers, counters.start, len(counters)))
        code.extend(machine.driver(driver).address for driver in work.drivers)
        code.frombytes(work.head)
        code.extend(words + relocations)
    return Executable(
        code,
        code.buffer_info()[0],
        machine.command_runner(),
        struct.Struct(f"{TABLE_BYTES // 8 + builder.first_scratch}q").pack,
        scratch_bytes,
        max((work.workers for work in works), default=1),
        sum(work.seconds for work in works),
        [*map(_array_maker, outputs)],
    )


def _array_maker(view: View) -> Callable[[], NDArray[Any]]:
    (shape, strides, _), dtype = view.layout, view.dtype
    nbytes = view.layout.size * dtype.itemsize
    if nbytes < ALIGNED_BYTES and view.layout.is_contiguous:
        return partial(np.empty, shape, dtype)
    in_bytes = [stride * dtype.itemsize for stride in strides]
    return lambda: np.ndarray(shape, dtype, result_bytes(nbytes), 0, in_bytes)


def _scratch_offsets(builder: Builder) -> tuple[dict[int, int], int]:
    """Each scratch buffer's offset in one block, and its size. A dead buffer's room is reused."""
    space = Space()
    space.take(TABLE_BYTES + 8 * builder.first_scratch)
    rooms: dict[int, tuple[int, int]] = {}  # the size and the offset, by buffer
    free: list[tuple[int, int]] = []
    for born, dead in builder.lifetimes():
        for buffer in born:
            size = builder.sizes[buffer]
            if fitting := [room for room in free if size <= room[0] <= 2 * size]:
                rooms[buffer] = min(fitting)
                free.remove(rooms[buffer])
            else:
                rooms[buffer] = size, space.take(size)
        free += [rooms[buffer] for buffer in dead]
    return {buffer: offset for buffer, (_, offset) in rooms.items()}, space.size


def _relocatable(work: Work, offsets: dict[int, int]) -> tuple[list[int], list[int]]:
    """The words of the fields, and their relocations."""
    words: list[Any] = []
    relocations: list[int] = []
    for field in work.fields:
        if isinstance(field, View):
            buffer = field.buffer
            relocations += len(work.head) + 8 * len(words), SCRATCH if buffer in offsets else buffer
            words.append(offsets.get(buffer, 0) + field.layout.offset * field.dtype.itemsize)
        elif isinstance(field, float):
            words.append(int(np.float64(field).view(np.int64)))
        else:
            words.append(field or 0)
    return words, relocations
