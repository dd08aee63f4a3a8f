"""The tensor kernels on the CPU. `metalrnn.backend.ops.Ops` says what each does."""

from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from metalrnn.backend import events
from metalrnn.backend.cpu import elements
from metalrnn.backend.cpu.copy import WORDS, copy
from metalrnn.backend.cpu.elements import in_bytes, walk
from metalrnn.backend.cpu.memory import address_of
from metalrnn.backend.layout import Layout, lookup_views, merged, product_terms
from metalrnn.backend.ops import Check, Operand, Operation, range_error, type_codes
from metalrnn.backend.preference import preferred
from metalrnn.refimpl.tuned.tensors import arithmetic, copies
from metalrnn.refimpl.tuned.tensors.positions import locate, nonzero

Array: TypeAlias = NDArray[Any]

# The most terms of a sum that the BLAS is given. Adding so many equal float32s loses up to 1e-5.
_BLAS_DEPTH = 1024


def kernels() -> list[str]:
    typed = [f"{n}_{job}" for n in ("integer", "float") for job in ("elementwise", "scatter_add")]
    moves = ["strided_copy", "transposed_copy", "indexed_copy"]
    return [*moves, *typed, "blas_matmul", "nonzero", "locate"]


class CpuOps:
    def elementwise(self, operation: Operation, destination: Array, *operands: Operand) -> None:
        elements.elementwise(operation, destination, *operands)

    def sum(self, destination: Array, source: Array) -> None:
        _accumulate("copy", destination, [source], [in_bytes(source)])

    def matmul(self, destination: Array, a: Array, b: Array) -> None:
        # A product with a vector is bound by memory, and its long sums gain from float64.
        suits_blas = min(destination.shape[-2:]) > 1 or "blas_matmul" in preferred()
        if suits_blas and a.dtype == b.dtype and a.dtype in (np.float32, np.float64):
            with np.errstate(all="ignore"):  # padding may hold anything
                _multiply_by_blas(destination, a, b)
            events.launched("cpu", "blas_matmul")
        else:
            left, right = product_terms(in_bytes(a), in_bytes(b))
            _accumulate("multiply", destination, [a, b], [left, right])

    def nonzero(self, mask: Array) -> tuple[Array, Array]:
        positions = np.empty(mask.size, np.int64)
        elements.elementwise("not_equal", positions.reshape(mask.shape), mask, np.int8(0))
        found = nonzero(positions)
        events.launched("cpu", "nonzero")
        return positions, np.array(found, np.int64)

    def locate(
        self, indices: Array, size: Operand, real: Array | None, check: Check
    ) -> tuple[Array, Array]:
        positions, limit = np.empty(indices.shape, np.int64), int(size)
        copy(positions, indices)
        flags = np.empty(0 if real is None else indices.size, bool)
        if real is not None:
            copy(flags.reshape(indices.shape), real)
        low, high = (0, limit) if check == "length" else (-limit, limit - 1)
        bad = locate(positions.reshape(-1), flags, low, high, limit)
        events.launched("cpu", "locate")
        if bad >= 0:
            raise range_error(check, int(positions.flat[bad]), limit)
        return positions, np.array(True)

    def gather(self, destination: Array, table: Array, positions: Array) -> None:
        if destination.size:
            views = merged(lookup_views(*map(in_bytes, (destination, table, positions))))
            copies.indexed_copy(walk(views), 0, table.strides[0], True, WORDS[table.itemsize])
            events.launched("cpu", "indexed_copy")

    def scatter(
        self, table: Array, positions: Array, values: Array, mode: Literal["distinct", "set", "add"]
    ) -> None:
        if not values.size:
            return
        source, row, lookup = lookup_views(*map(in_bytes, (values, table, positions)))
        views = merged([row, source, lookup], keep_order=True)
        if mode != "add":
            copies.indexed_copy(walk(views), table.strides[0], 0, False, WORDS[table.itemsize])
            events.launched("cpu", "indexed_copy")
            return
        if views[2].strides[-1]:
            views = [view.indexed((..., None)) for view in views]
        in_floats = table.dtype.kind == "f"
        kernel = arithmetic.float_scatter_add if in_floats else arithmetic.integer_scatter_add
        kernel(walk(views, type_codes([table.dtype] * 3)), table.strides[0], elements.buffers())
        events.launched("cpu", "float_scatter_add" if in_floats else "integer_scatter_add")

    def may_overlap(self, a: Array, b: Array) -> bool:
        return np.may_share_memory(a, b)


def _multiply_by_blas(destination: Array, a: Array, b: Array) -> None:
    """A long float32 sum is halved, so that its error grows only with the log of its length."""
    if a.shape[-1] <= _BLAS_DEPTH or a.dtype == np.float64:
        np.matmul(a, b, out=destination)
        return
    half, rest = a.shape[-1] // 2, np.empty_like(destination)
    _multiply_by_blas(destination, a[..., :half], b[..., :half, :])
    _multiply_by_blas(rest, a[..., half:], b[..., half:, :])
    destination += rest


def _accumulate(
    operation: Operation, destination: Array, arrays: list[Array], views: list[Layout]
) -> None:
    """Sum an operation's results over the axes that the views have after the destination's."""
    in_floats = any(array.dtype.kind == "f" for array in (destination, *arrays))
    totals = np.zeros(destination.shape, np.float64 if in_floats else np.int64)
    shape = views[0].shape
    strides = totals.strides + (0,) * (len(shape) - totals.ndim)
    views = [Layout(shape, strides, address_of(totals)), *views]
    # The innermost loop takes the axis whose strides, summed over the views, are smallest.
    moves = np.abs([view.strides for view in views]).sum(axis=0)
    _, *views = merged([Layout(shape, tuple(moves.tolist()), 0), *views])
    if 0 not in shape:
        codes = type_codes(array.dtype for array in (totals, *arrays))
        table = walk(elements.with_long_runs(views), codes)
        elements.run(operation, table, accumulates=True)
    copy(destination, totals)
