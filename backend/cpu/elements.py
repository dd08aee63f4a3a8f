"""NumPy arrays as the walks that the strided kernels take, and the elementwise kernel."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metalrnn.backend import events
from metalrnn.backend.arrays import DType
from metalrnn.backend.cpu.memory import address_of
from metalrnn.backend.layout import Layout, merged
from metalrnn.backend.ops import Operand, Operation, any_float, type_codes
from metalrnn.refimpl.tuned.tensors import arithmetic
from metalrnn.refimpl.tuned.tensors.walk import ADDRESS, OPERANDS, TYPE

_OPERATIONS = {op.name.lower(): op.value for op in arithmetic.Op}
_SHORT_RUN = 16  # below this, starting a run costs more than its elements do
_CAST_THAT_COULD_ROUND_TWICE = type_codes(map(np.dtype, ("float32", "int64")))


def in_bytes(array: NDArray[Any]) -> Layout:
    """The layout of an array, with its address for an offset."""
    return Layout(array.shape, array.strides, address_of(array))


def walk(views: Sequence[Layout], codes: Sequence[int] = (0, 0, 0)) -> NDArray[np.int64]:
    """The table that refimpl/tuned/tensors/walk.py describes. The arrays must outlive its use."""
    shape = views[0].shape
    rows = [(0, 0, *shape), (0,) * (2 + len(shape))]
    rows += [(view.offset, code, *view.strides) for view, code in zip(views, codes, strict=False)]
    return np.array(rows, np.int64)


def buffers() -> NDArray[np.int64]:
    return np.empty((3, arithmetic.RUN), np.int64)


def elementwise(operation: Operation, destination: NDArray[Any], *operands: Operand) -> None:
    if destination.size:
        arrays = [destination, *map(np.asarray, operands)]
        described = tuple((array.shape, array.strides, array.dtype) for array in arrays)
        table = _walk_from_zero(described, as_bits=operation == "where").copy()
        table[OPERANDS:, ADDRESS] = [address_of(array) for array in arrays]
        run(operation, table, accumulates=False)


@functools.lru_cache(maxsize=1024)
def _walk_from_zero(arrays: tuple[tuple[Any, Any, DType], ...], as_bits: bool) -> NDArray[np.int64]:
    views = [Layout(shape, strides, 0).broadcast(arrays[0][0]) for shape, strides, _ in arrays]
    codes = type_codes((dtype for _, _, dtype in arrays), as_bits)
    return walk(with_long_runs(merged(views)), codes)


def with_long_runs(views: list[Layout]) -> list[Layout]:
    """Merged views, with their longest axis last if the last is short."""
    shape = views[0].shape
    if shape[-1] >= _SHORT_RUN:
        return views
    longest = shape.index(max(shape))
    order = [*range(longest), *range(longest + 1, len(shape)), longest]
    return [view.permuted(order) for view in views]


def run(operation: Operation, table: NDArray[np.int64], accumulates: bool) -> None:
    """Run the elementwise kernel on a walk that is not empty."""
    codes = table[OPERANDS:, TYPE].tolist()
    casts_int64 = operation == "copy" and codes == _CAST_THAT_COULD_ROUND_TWICE
    in_floats = any_float(codes) and not casts_int64
    kernel = arithmetic.float_elementwise if in_floats else arithmetic.integer_elementwise
    kernel(table, _OPERATIONS[operation], accumulates, buffers())
    events.launched("cpu", "float_elementwise" if in_floats else "integer_elementwise")
