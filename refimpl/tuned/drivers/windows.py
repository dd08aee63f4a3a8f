"""A window of steps out of a sequence and back: the twins of the shaders in shaders/windows."""

from dataclasses import dataclass

from metalrnn.refimpl.tuned.drivers.job import Array
from metalrnn.refimpl.tuned.jit import helper
from metalrnn.refimpl.tuned.native import (
    call,
    load_byte,
    load_int32,
    record_at,
    store_byte,
    store_int32,
)

READ, WRITE, ADD = range(3)


@dataclass
class Window:
    """As in backend/protocol.py."""

    T: int
    first: int
    steps: int
    rows: int
    reverse: int
    lengths: int  # addresses, and 0 for what is absent
    starts: int


@dataclass
class CopyWindow:
    window: Window
    how: int
    own: Array  # (steps, rows, F), contiguous
    sequence: Array
    F: int
    routine: int  # the address of the vector routine `add` if it adds, and else of `copy`


@dataclass
class WindowBoundaries:
    window: Window
    own_lengths: int  # the addresses of (rows,) int32 and of (steps, rows) bytes, or 0
    own_resets: int
    resets: Array


_copy_at, _boundaries_at = record_at(CopyWindow), record_at(WindowBoundaries)


@helper
def _length(window: Window, b: int) -> int:
    if not window.lengths:
        return window.T
    return min(max(load_int32(window.lengths + 4 * b), 0), window.T)


def copy_window(address: int) -> None:
    task = _copy_at(address)
    window, own, sequence = task.window, task.own, task.sequence
    for index in range(window.steps):
        for b in range(window.rows):
            step, length = window.first + index, _length(window, b)
            # Packed input stores no padding, and a job on the CPU never reads any.
            if step >= length and (window.starts or task.how != WRITE):
                continue
            t = length - 1 - step if window.reverse and step < length else step
            plane = load_int32(window.starts + 4 * t) if window.starts else t
            here = own.address + index * own.plane + b * own.row
            there = sequence.address + plane * sequence.plane + b * sequence.row
            if task.how == READ:
                call(task.routine, (here, 0), (there, 0, sequence.element), 1, task.F)
            elif task.how == WRITE:
                call(task.routine, (there, 0), (here, 0, own.element), 1, task.F)
            else:
                call(task.routine, (there, 0), (here, 0), 1, task.F)


def window_boundaries(address: int) -> None:
    task = _boundaries_at(address)
    window, resets = task.window, task.resets
    for b in range(window.rows):
        length = _length(window, b)
        if task.own_lengths:
            store_int32(task.own_lengths + 4 * b, length - window.first)
        for index in range(window.steps if task.own_resets else 0):
            # The step is at time t = length - 1 - step, and a reset at t + 1 cuts just before it.
            step, reset = window.first + index, 0
            if 0 < step < length:
                reset = load_byte(resets.address + (length - step) * resets.plane + b * resets.row)
            store_byte(task.own_resets + index * window.rows + b, reset)
