"""The device protocol on NumPy arrays."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metalrnn.backend import events
from metalrnn.backend.arrays import DTYPES, DType
from metalrnn.backend.cpu import choice, gates, machine, ops, planner, thread_pool, threads
from metalrnn.backend.cpu.commands import Executable
from metalrnn.backend.cpu.copy import copy, fill
from metalrnn.backend.cpu.memory import ALIGNED_BYTES, Block, address_of, pool, result_bytes
from metalrnn.backend.layout import Layout
from metalrnn.backend.program import Program
from metalrnn.backend.resources import memory
from metalrnn.backend.resources.numba_cache import NumbaCache
from metalrnn.backend.spec import LayerSpec
from metalrnn.refimpl.tuned import jit
from metalrnn.refimpl.tuned.drivers.commands import STACK_BYTES

MAX_AXIS = 2**31 - 1  # lengths are 32-bit
LONG_SECONDS = 0.2  # of one core: a call that may take longer can be interrupted

_CALL_SECONDS = 1e-5
_ONE_THREAD = 0, 0, 0

jit.store = NumbaCache()


class CpuDevice:
    """With a `team`, the kernels run on a host library's threads, and follow its thread count."""

    name = "cpu"
    dtypes = frozenset(DTYPES)

    copy = staticmethod(copy)
    fill = staticmethod(fill)
    lstm_gates = staticmethod(gates.forward)
    lstm_gates_backward = staticmethod(gates.backward)

    def __init__(self, team: threads.HostTeam | None = None) -> None:
        self.description = machine.description()
        self.ops = ops.CpuOps()
        self.planner = planner.CpuPlanner(team)
        self.settings = self.planner.settings
        self._team = team

    def bind(self, arrays: Sequence[NDArray[Any] | None]) -> tuple[list[Layout | None], list[int]]:
        layouts: list[Layout | None] = [None] * len(arrays)
        addresses = [0] * len(arrays)
        for index, array in enumerate(arrays):
            if array is not None:
                layouts[index] = _layout(array.shape, array.strides, array.itemsize)
                addresses[index] = address_of(array)
        return layouts, addresses

    def new_outputs(self, program: Program) -> tuple[list[NDArray[Any]], list[int]]:
        arrays = [*map(operator.call, program.executable.new_outputs)]
        return arrays, [*map(address_of, arrays)]

    def run(self, program: Program, bindings: Sequence[int], owners: object) -> None:
        code: Executable = program.executable
        launch = _ONE_THREAD if code.workers == 1 else thread_pool.launch(self._team, code.workers)
        if code.scratch_bytes <= STACK_BYTES and code.seconds < LONG_SECONDS:
            table = code.table(0, *launch, 0, *bindings)
            code.run(code.address, table, len(table))
        else:
            size, scratch = pool.acquire(code.scratch_bytes)
            _run_in(scratch, code, code.table(0, *launch, scratch.address, *bindings), owners)
            pool.give_back(size, scratch)
        if events.is_profiling():
            for command in program.commands:
                if command.kernel:
                    events.launched(self.name, command.kernel)

    def check_array(self, shape: tuple[int, ...], dtype: DType, what: str = "an array") -> int:
        if (nbytes := math.prod(shape) * dtype.itemsize) > memory.PHYSICAL_BYTES:
            raise memory.too_large(f"{what} of shape {shape}", nbytes)
        return nbytes

    def empty(self, shape: tuple[int, ...], dtype: DType) -> NDArray[Any]:
        if (nbytes := self.check_array(shape, dtype)) < ALIGNED_BYTES:
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, result_bytes(nbytes))

    def upload(self, data: NDArray[Any], dtype: DType) -> NDArray[Any]:
        result = self.empty(data.shape, dtype)
        result[...] = data
        return result

    def borrow(self, data: NDArray[Any], dtype: DType) -> NDArray[Any]:
        return data if data.dtype == dtype and data.flags.aligned else self.upload(data, dtype)

    def download(self, array: NDArray[Any]) -> NDArray[Any]:
        events.read_back()
        return array

    def view(self, storage: NDArray[Any], layout: Layout) -> NDArray[Any]:
        if 0 in layout.shape:
            return np.empty(layout.shape, storage.dtype)
        width = storage.itemsize
        strides = [stride * width for stride in layout.strides]
        return np.ndarray(layout.shape, storage.dtype, storage, layout.offset * width, strides)

    def check_size(self, spec: LayerSpec, T: int, B: int, training: bool) -> None:
        if T > MAX_AXIS or B > MAX_AXIS:
            raise ValueError(f"x is too large: T={T:,} and B={B:,}, and the limit is {MAX_AXIS:,}")
        width = spec.directions * spec.output_size
        if training:
            width += spec.input_size + self.planner.saved_width(spec)
        if (nbytes := T * B * width * spec.dtype.itemsize) > memory.PHYSICAL_BYTES:
            raise memory.too_large(f"x is too large: a layer at T={T:,} and B={B:,}", nbytes)

    def estimate_seconds(self, spec: LayerSpec, T: int, B: int, training: bool) -> float:
        workers = min(*self.settings(), spec.directions * max(B // 8, 2))
        return _CALL_SECONDS + choice.core_seconds(spec, T, B) * (3 if training else 1) / workers

    def kernels(self) -> list[str]:
        between_jobs = "dropout", "window_copy", "window_boundaries"
        return [*planner.kernels(), *gates.KERNELS, *between_jobs, *ops.kernels()]


def _run_in(scratch: Block, code: Executable, table: bytes, owners: object) -> None:
    def run(in_use: object = (scratch, owners)) -> None:
        """`in_use` keeps the kernels' memory alive, even if an interrupted caller has left."""
        code.run(code.address, table, len(table))

    scratch.bytes[:8] = bytes(8)  # `Table.cancelled`
    if code.seconds < LONG_SECONDS:
        run()
    else:
        thread_pool.run_interruptibly(run, cancel=lambda: scratch.bytes.__setitem__(0, 1))


@functools.lru_cache(1024)
def _layout(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> Layout:
    return Layout(shape, tuple(stride // itemsize for stride in strides), 0)
