"""The kernels behind `metalrnn.Tensor`, which a device offers as `device.ops`.

They know nothing of bounded sizes: the layer above masks the padding. Arrays have any offset and
strides, and may be empty. A destination has no address twice, and shares none with an input.
"""

from collections.abc import Iterable
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

from metalrnn.backend.arrays import DTYPES, Array

# In the order of `Operation` in the shaders.
Operation: TypeAlias = Literal[
    "copy",
    "add",
    "subtract",
    "multiply",
    "divide",  # of integers: only a >= 0 by b > 0, rounding down
    "less",
    "less_equal",
    "equal",
    "not_equal",
    # For integers only:
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "minimum",
    "maximum",
    "where",  # (condition, a, b); it moves bits, so a and b may be of any type, the destination's
    # For floats only:
    "sigmoid",
    "tanh",
    "sigmoid_backward",  # (grad, y)
    "tanh_backward",  # (grad, y)
    "cross_entropy",  # (p, target)
    "cross_entropy_backward",  # (p, target, the number of terms in the mean)
]
Operand: TypeAlias = Array | np.generic

# What `Ops.locate` checks: an index lies in -size..size-1, and a length in 0..size.
Check: TypeAlias = Literal["index", "length"]

_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
_FLOAT_CODES = {code for dtype, code in _CODES.items() if dtype.kind == "f"}
_INTEGERS = {dtype.itemsize: dtype for dtype in DTYPES if dtype.kind == "i"}


class Ops(Protocol):
    def elementwise(self, operation: Operation, destination: Array, *operands: Operand) -> None:
        """Apply an operation to scalars and to arrays of the destination's shape.

        It computes in floats if any of them is one. An operand may be the destination itself.
        """

    def sum(self, destination: Array, source: Array) -> None:
        """Sum over the axes that the source has after the destination's, in a fixed order."""

    def matmul(self, destination: Array, a: Array, b: Array) -> None:
        """(..., M, K) times (..., K, N) into a contiguous (..., M, N)."""

    def nonzero(self, mask: Array) -> tuple[Array, Array]:
        """The row-major positions of the elements that are not zero, and their number.

        The first is (mask's size,) int64, filled up with zeros. The second is () int64.
        """

    def locate(
        self, indices: Array, size: Operand, real: Array | None, check: Check
    ) -> tuple[Array, Array]:
        """Check integers against a () size, and count the negative ones from the end.

        Returns contiguous int64 positions, and a () bool that says whether all were in range.
        A position is -1 where `real` is false, and where it was out of range. In that case
        `range_error` is raised, at once or by the device's next read.
        """

    def gather(self, destination: Array, table: Array, positions: Array) -> None:
        """destination[j] = table[positions[j]], or zero where the position is -1."""

    def scatter(
        self, table: Array, positions: Array, values: Array, mode: Literal["distinct", "set", "add"]
    ) -> None:
        """Set table[positions[j]] to values[j], or add to it, for j = 0, 1, ... in that order.

        A position of -1 is skipped. "distinct" sets, and promises that no other comes twice.
        The positions are contiguous, from the start of their storage.
        """

    def may_overlap(self, a: Array, b: Array) -> bool:
        """False only if the two share no address."""


def range_error(check: Check, value: int, size: int) -> Exception:
    if check == "length":
        return ValueError(f"lengths must lie between 0 and the {size} steps of x, got {value}")
    return IndexError(f"index {value} is out of range for an axis of size {size}")


def type_codes(dtypes: Iterable[Any], as_bits: bool = False) -> list[int]:
    """The kernels' codes for types, or for the integers of the same widths."""
    return [_CODES[_INTEGERS[dtype.itemsize] if as_bits else dtype] for dtype in dtypes]


def any_float(codes: Iterable[int]) -> bool:
    return not _FLOAT_CODES.isdisjoint(codes)
