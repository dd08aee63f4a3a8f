"""NumPy arrays as the walks that the strided kernels take, and the elementwise kernel."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metalrnn.backend import events
from metalrnn.backend.layout import Layout, merged
from metalrnn.backend.ops import Operand, Operation, any_float, type_codes
from metalrnn.refimpl import _arithmetic

_SHORT_RUN = 16  # below this, starting a run costs more than its elements do
_CAST_THAT_COULD_ROUND_TWICE = type_codes(map(np.dtype, ("float32", "int64")))


def in_bytes(array: NDArray[Any]) -> Layout:
    """The layout of an array, with its address for an offset."""
    return Layout(array.shape, array.strides, array.__array_interface__["data"][0])


def walk(views: Sequence[Layout], codes: Sequence[int] = (0, 0, 0)) -> NDArray[np.int64]:
    """The table that `refimpl._walk` describes. The arrays must outlive its use."""
    shape = views[0].shape
    rows = [(0, 0, *shape), (0,) * (2 + len(shape))]
    rows += [(view.offset, code, *view.strides) for view, code in zip(views, codes, strict=False)]
    return np.array(rows, np.int64)


def buffers() -> NDArray[np.int64]:
    return np.empty((3, _arithmetic.RUN), np.int64)


def elementwise(operation: Operation, destination: NDArray[Any], *operands: Operand) -> None:
    arrays = [destination, *map(np.asarray, operands)]
    codes = type_codes((array.dtype for array in arrays), as_bits=operation == "where")
    views = [in_bytes(array).broadcast(destination.shape) for array in arrays]
    run(operation, merged(views), codes, accumulates=False)


def run(operation: Operation, views: list[Layout], codes: list[int], accumulates: bool) -> None:
    """Run the elementwise kernel on merged views, of which the first is the destination."""
    shape = views[0].shape
    if 0 in shape:
        return
    if shape[-1] < _SHORT_RUN:
        longest = shape.index(max(shape))
        order = [*range(longest), *range(longest + 1, len(shape)), longest]
        views = [view.permuted(order) for view in views]
    casts_int64 = operation == "copy" and codes == _CAST_THAT_COULD_ROUND_TWICE
    in_floats = any_float(codes) and not casts_int64
    kernel = _arithmetic.float_elementwise if in_floats else _arithmetic.integer_elementwise
    kernel(walk(views, codes), _arithmetic.Op[operation.upper()].value, accumulates, buffers())
    events.launched("cpu", "float_elementwise" if in_floats else "integer_elementwise")
