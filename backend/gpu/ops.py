"""The tensor kernels on a GPU. `metalrnn.backend.ops.Ops` says what each does."""

import math
from typing import Literal

import numpy as np

from metalrnn.backend.arrays import View
from metalrnn.backend.gpu import copy, elements, sums
from metalrnn.backend.gpu.elements import THREADS, bound, launch, pack_operand, pack_shape
from metalrnn.backend.gpu.runtime import Runtime, ceil_div, pack
from metalrnn.backend.layout import Layout, lookup_views, merged
from metalrnn.backend.ops import Check, Operand, Operation, any_float, range_error, type_codes
from metalrnn.backend.preference import SHORT_LAUNCHES, preferred
from metalrnn.backend.resources import locks
from metalrnn.shaders import Shader, variant

_NONZERO = variant("nonzero", THREADS)
_NONZERO_WORK = THREADS * 32  # a thread keeps its flags in one word
_LOCATE = variant("locate", THREADS)
_INDEXED_COPY = variant("indexed_copy", THREADS)
# The longest loop of one thread in one launch, where the work cannot be spread further.
_SERIAL_STEPS = 2**14
_BOOL, _INT32, _INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)


def variants() -> list[Shader]:
    typed = (elements.shader, sums.shader, _ordered_scatter)
    by_numbers = [shader(in_floats) for shader in typed for in_floats in (False, True)]
    return [*copy.variants(), *by_numbers, _NONZERO, _LOCATE, _INDEXED_COPY]


def _ordered_scatter(in_floats: bool) -> Shader:
    return variant("ordered_scatter", THREADS, NUMBERS=elements.numbers(in_floats))


def _shares(count: int, most: int) -> list[tuple[int, int]]:
    """The ranges of 0..count that successive launches go through: one at least."""
    if SHORT_LAUNCHES in preferred():
        most = max(1, count // 2)
    return [(first, min(first + most, count)) for first in range(0, max(count, 1), most)]


class GpuOps:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        # Where locate.metal records the first bad value since the last read, if it has run since.
        self._fault: View | None = None
        self._fault_lock = locks.renewed()
        runtime.before_read.append(self._raise_fault)

    def elementwise(self, operation: Operation, destination: View, *operands: Operand) -> None:
        elements.elementwise(self._runtime, operation, destination, *operands)

    def sum(self, destination: View, source: View) -> None:
        sums.sum_products(self._runtime, destination, source)

    def matmul(self, destination: View, a: View, b: View) -> None:
        sums.matmul(self._runtime, destination, a, b)

    def nonzero(self, mask: View) -> tuple[View, View]:
        runtime, size = self._runtime, mask.layout.size
        positions = runtime.empty((size,), _INT64)
        if not size:
            return positions, runtime.upload(np.zeros(()), _INT64)
        groups = ceil_div(size, _NONZERO_WORK)
        total, counts = runtime.empty((), _INT64), runtime.empty((groups,), _INT32)
        (layout,) = merged([mask.layout], keep_order=True)
        (code,) = type_codes([mask.dtype])
        view = pack_shape(layout) + pack_operand(mask, layout, code, None)
        arrays = (positions, total, counts, mask)
        # A group needs only the counts of the groups before it, so the last group is not counted.
        for counting, count in ((True, groups - 1), (False, groups)):
            params = pack(size, counting) + view
            launch(runtime, _NONZERO, count, _NONZERO_WORK + groups, params, arrays)
        return positions, total

    def locate(
        self, indices: View, size: Operand, real: View | None, check: Check
    ) -> tuple[View, View]:
        runtime, count = self._runtime, indices.layout.size
        positions, in_range = runtime.empty(indices.shape, _INT64), runtime.empty((), _BOOL)
        operands = (indices, size, np.True_ if real is None else real)
        layouts = merged([elements.layout_of(x, indices.shape) for x in operands], keep_order=True)
        codes = type_codes(operand.dtype for operand in operands)
        views = pack_shape(layouts[0])
        for operand, layout, code in zip(operands, layouts, codes, strict=True):
            views += pack_operand(operand, layout, code, None)
        with self._fault_lock:
            if self._fault is None:
                self._fault = runtime.upload(np.zeros(4), _INT64)
            arrays = (positions, in_range, self._fault, *(bound(x, None) for x in operands))
            for first, last in _shares(count, THREADS * _SERIAL_STEPS):
                params = pack(first, last, check == "length") + views
                runtime.launch(_LOCATE, 1, params, arrays, work=last - first)
        return positions, in_range

    def gather(self, destination: View, table: View, positions: View) -> None:
        views = lookup_views(destination.layout, table.layout, positions.layout)
        steps = pack(0, table.layout.strides[0], True)
        self._indexed_copy((destination, table, positions), views, steps)

    def scatter(
        self,
        table: View,
        positions: View,
        values: View,
        mode: Literal["distinct", "set", "add"],
    ) -> None:
        if mode == "distinct":
            source, row, lookup = lookup_views(values.layout, table.layout, positions.layout)
            steps = pack(table.layout.strides[0], 0, False)
            self._indexed_copy((table, values, positions), [row, source, lookup], steps)
        elif table.layout.size and values.layout.size:
            self._scatter_in_order(table, positions, values, adds=mode == "add")

    def may_overlap(self, a: View, b: View) -> bool:
        if a.buffer is not b.buffer:
            return False
        (a_low, a_high), (b_low, b_high) = a.layout.span(), b.layout.span()
        return max(a_low, b_low) < min(a_high, b_high)

    def _indexed_copy(
        self, arrays: tuple[View, View, View], views: list[Layout], steps: bytes
    ) -> None:
        destination, source, positions = arrays
        size, views = views[0].size, merged(views, keep_order=True)
        params = pack(size) + steps + pack_shape(views[0])
        codes = type_codes(array.dtype for array in arrays)
        for array, view, code in zip(arrays, views, codes, strict=True):
            params += pack_operand(array, view, code, destination)
        slots = (destination, bound(source, destination), positions)
        launch(self._runtime, _INDEXED_COPY, ceil_div(size, THREADS), THREADS, params, slots)

    def _scatter_in_order(self, table: View, positions: View, values: View, adds: bool) -> None:
        runtime, (count,) = self._runtime, positions.shape
        rows = merged([table[0].layout, values[0].layout])
        columns = rows[0].size
        # Every part reads all the positions, so make only as many parts as will fill the GPU.
        room = min(table.shape[0], count, ceil_div(runtime.launcher.cores * THREADS, columns))
        parts = 2 ** int(math.log2(room))
        codes = type_codes((table.dtype, values.dtype), as_bits=not adds)
        steps = (array.layout.strides[0] for array in (table, values))
        views = pack(adds, *steps) + pack_shape(rows[0])
        for array, row, code in zip((table, values), rows, codes, strict=True):
            views += pack_operand(array, row, code, table)
        shader, groups = _ordered_scatter(any_float(codes)), ceil_div(columns * parts, THREADS)
        slots = (table, bound(values, table), positions)
        for first, last in _shares(count, _SERIAL_STEPS):
            params = pack(columns, parts, first, last) + views
            work = ceil_div(THREADS * (last - first), parts)
            launch(runtime, shader, groups, work, params, slots)

    def _raise_fault(self) -> None:
        with self._fault_lock:
            fault, self._fault = self._fault, None
        if fault is not None:
            record = self._runtime.launcher.read(fault.buffer, 0, 4 * _INT64.itemsize)
            is_set, of_lengths, value, size = record.view(_INT64).tolist()
            if is_set:
                raise range_error("length" if of_lengths else "index", value, size)
