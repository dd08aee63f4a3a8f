"""Compiles or loads all the CPU's kernels ahead of their first use."""

from collections.abc import Callable
from functools import partial

import numpy as np

from metalrnn.backend import cells
from metalrnn.backend.arrays import DType
from metalrnn.backend.cpu import gates, machine, thread_pool
from metalrnn.backend.cpu.copy import WORDS, copy
from metalrnn.backend.cpu.ops import CpuOps
from metalrnn.backend.preference import preferring
from metalrnn.backend.weight_types import NARROW
from metalrnn.refimpl.tuned.drivers.backward import backward
from metalrnn.refimpl.tuned.drivers.dropout import dropout
from metalrnn.refimpl.tuned.drivers.forward import forward
from metalrnn.refimpl.tuned.drivers.pack import pack_backward, pack_forward
from metalrnn.refimpl.tuned.drivers.rows import copy_rows, sort_rows
from metalrnn.refimpl.tuned.drivers.scan import pack_scan, scan
from metalrnn.refimpl.tuned.drivers.weight_gradients import finish_gradients
from metalrnn.refimpl.tuned.drivers.windows import copy_window, window_boundaries

_FLOATS = np.dtype(np.float32), np.dtype(np.float64)
_DRIVERS = (
    *(pack_forward, forward, pack_backward, backward, finish_gradients, pack_scan, scan),
    *(sort_rows, copy_rows, dropout, copy_window, window_boundaries),
)


def steps() -> list[Callable[[], object]]:
    """After all of these, no call on the built-in cells or on tensors has anything to compile."""
    targets = [machine.target(dtype.itemsize) for dtype in _FLOATS]
    return [
        machine.command_runner,
        thread_pool.entries,
        *(partial(machine.driver, driver) for driver in _DRIVERS),
        *(partial(machine.routines, c, t) for c in cells.BY_NAME.values() for t in targets),
        *(partial(machine.reader, _FLOATS[0], weights) for weights in NARROW),
        *(partial(_gates, dtype) for dtype in _FLOATS),
        *(partial(_copies, np.dtype(f"u{width}")) for width in WORDS),
        *(partial(_arithmetic, np.dtype(name)) for name in ("float64", "int64")),
        _positions,
    ]


# Numba compiles a tensor kernel for the types of its arguments, so each is given a tiny call.


def _gates(dtype: DType) -> None:
    preactivation, grad_preactivation = np.zeros((2, 2, 12), dtype)
    c_prev, h, c, grad_c_prev = np.zeros((4, 2, 3), dtype)
    gates.forward(preactivation, c_prev, h, c)
    gates.backward(preactivation, c_prev, h, c, grad_preactivation, grad_c_prev)


def _copies(dtype: DType) -> None:
    destination, source = np.zeros((2, 3, 3), dtype)
    for kernel in ("strided_copy", "transposed_copy"):
        with preferring(kernel):
            copy(destination, source.T)
    CpuOps().gather(destination, source, np.arange(3))


def _arithmetic(dtype: DType) -> None:
    destination, source = np.zeros((2, 3, 3), dtype)
    CpuOps().elementwise("copy", destination, source)
    CpuOps().scatter(destination, np.arange(3), source, "add")


def _positions() -> None:
    CpuOps().nonzero(np.ones(3, bool))
    CpuOps().locate(np.arange(3), np.int64(3), None, "length")
