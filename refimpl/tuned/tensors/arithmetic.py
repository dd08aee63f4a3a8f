"""Elementwise operations and sums on strided memory, in int64 or in float64.

Like NumPy's own loops, they convert a short run of each operand into a buffer, and choose the type
and the operation outside the loops. So two compiled kernels serve all types and operations.
Rounding a float64 sum, product or quotient to a narrower float gives that float's own result.
"""

import enum
import math
from typing import Any

import numpy as np

from metalrnn.refimpl.tuned.jit import helper, kernel
from metalrnn.refimpl.tuned.tensors.elements import (
    load_floats,
    load_integers,
    store_floats,
    store_integers,
)
from metalrnn.refimpl.tuned.tensors.walk import ADDRESS, OPERANDS, SIZES, TYPE, advance, pointer

RUN = 512  # elements; the buffers of all three operands stay in the first-level cache


class Op(enum.IntEnum):
    COPY = enum.auto()
    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()
    LESS = enum.auto()
    LESS_EQUAL = enum.auto()
    EQUAL = enum.auto()
    NOT_EQUAL = enum.auto()
    BITWISE_AND = enum.auto()
    BITWISE_OR = enum.auto()
    BITWISE_XOR = enum.auto()
    MINIMUM = enum.auto()
    MAXIMUM = enum.auto()
    WHERE = enum.auto()
    SIGMOID = enum.auto()
    TANH = enum.auto()
    SIGMOID_BACKWARD = enum.auto()
    TANH_BACKWARD = enum.auto()
    CROSS_ENTROPY = enum.auto()
    CROSS_ENTROPY_BACKWARD = enum.auto()


@helper
def _apply_common(op: int, a: Any, b: Any, count: int) -> None:
    if op == Op.ADD:
        for i in range(count):
            a[i] += b[i]
    elif op == Op.SUBTRACT:
        for i in range(count):
            a[i] -= b[i]
    elif op == Op.MULTIPLY:
        for i in range(count):
            a[i] *= b[i]
    elif op == Op.LESS or op == Op.LESS_EQUAL:
        for i in range(count):
            a[i] = a[i] < b[i] if op == Op.LESS else a[i] <= b[i]
    elif op == Op.EQUAL or op == Op.NOT_EQUAL:
        for i in range(count):
            a[i] = (a[i] == b[i]) == (op == Op.EQUAL)


@helper
def _apply_integers(op: int, a: Any, b: Any, c: Any, count: int) -> None:
    """a = op(a, b, c)."""
    if op == Op.WHERE:
        for i in range(count):
            a[i] = b[i] if a[i] else c[i]
    elif op == Op.DIVIDE:
        for i in range(count):
            a[i] //= b[i]
    elif op == Op.MINIMUM or op == Op.MAXIMUM:
        for i in range(count):
            a[i] = a[i] if (a[i] < b[i]) == (op == Op.MINIMUM) else b[i]
    elif op == Op.BITWISE_AND or op == Op.BITWISE_OR or op == Op.BITWISE_XOR:
        for i in range(count):
            x, y = a[i], b[i]
            a[i] = x & y if op == Op.BITWISE_AND else x | y if op == Op.BITWISE_OR else x ^ y
    else:
        _apply_common(op, a, b, count)


@helper
def _cross_entropy(p: float, target: float) -> float:
    """As in torch, a logarithm is at least -100, so that a saturated sigmoid's loss is finite."""
    return -target * max(math.log(p), -100.0) - (1 - target) * max(math.log1p(-p), -100.0)


@helper
def _apply_floats(op: int, a: Any, b: Any, c: Any, count: int) -> None:
    """a = op(a, b, c)."""
    if op == Op.DIVIDE:
        for i in range(count):
            a[i] /= b[i]
    elif op == Op.SIGMOID:
        for i in range(count):
            a[i] = 1 / (1 + math.exp(-a[i]))
    elif op == Op.TANH:
        for i in range(count):
            a[i] = math.tanh(a[i])
    elif op == Op.SIGMOID_BACKWARD or op == Op.TANH_BACKWARD:
        for i in range(count):
            a[i] *= (b[i] if op == Op.SIGMOID_BACKWARD else 1 + b[i]) * (1 - b[i])
    elif op == Op.CROSS_ENTROPY:
        for i in range(count):
            a[i] = _cross_entropy(a[i], b[i]) if 0 <= a[i] <= 1 else math.nan
    elif op == Op.CROSS_ENTROPY_BACKWARD:
        for i in range(count):
            p = a[i]
            a[i] = (p - b[i]) / (max(p * (1 - p), 1e-12) * c[i]) if 0 <= p <= 1 else math.nan
    else:
        _apply_common(op, a, b, count)


def _template(number: Any, load: Any, apply: Any, store: Any) -> tuple[Any, Any]:
    @kernel
    def elementwise(walk: Any, op: int, accumulates: bool, buffers: Any) -> None:
        """Operands: the destination, and one to three inputs. `buffers` is (3, RUN).

        If it `accumulates`, the results are added to the destination, which is of the buffers' own
        type, and has stride 0 on the axes to sum over.
        """
        scratch, size, step = buffers.ctypes.data, walk[SIZES, -1], walk[OPERANDS, -1]
        a = pointer(scratch, number)
        b, c = pointer(scratch + 8 * RUN, number), pointer(scratch + 16 * RUN, number)
        while True:
            for start in range(0, size, RUN):
                count = min(RUN, size - start)
                for row in range(OPERANDS + 1, walk.shape[0]):
                    into = pointer(scratch + 8 * RUN * (row - OPERANDS - 1), number)
                    source = walk[row, ADDRESS] + start * walk[row, -1]
                    load(into, source, walk[row, -1], count, walk[row, TYPE])
                apply(op, a, b, c, count)
                to = walk[OPERANDS, ADDRESS] + start * step
                if not accumulates:
                    store(a, to, step, count, walk[OPERANDS, TYPE])
                    continue
                while step == 0 and count > 1:  # pairwise: it vectorises, and rounds less
                    half = count // 2
                    count -= half
                    for i in range(half):
                        a[i] += a[count + i]
                for i in range(count):
                    pointer(to + i * step, number)[0] += a[i]
            if not advance(walk, 1):
                return

    @kernel
    def scatter_add(walk: Any, row_step: int, buffers: Any) -> None:
        """Operands: row 0 of the table, the values, and the rows to add them to (-1 for none).

        The positions must not vary along the last axis.
        """
        table, values, positions = OPERANDS, OPERANDS + 1, OPERANDS + 2
        scratch, size, kind = buffers.ctypes.data, walk[SIZES, -1], walk[table, TYPE]
        a, b = pointer(scratch, number), pointer(scratch + 8 * RUN, number)
        while True:
            row = pointer(walk[positions, ADDRESS], np.int64)[0]
            for start in range(0, size if row >= 0 else 0, RUN):
                count = min(RUN, size - start)
                to = walk[table, ADDRESS] + row * row_step + start * walk[table, -1]
                source = walk[values, ADDRESS] + start * walk[values, -1]
                load(a, to, walk[table, -1], count, kind)
                load(b, source, walk[values, -1], count, kind)
                for i in range(count):
                    a[i] += b[i]
                store(a, to, walk[table, -1], count, kind)
            if not advance(walk, 1):
                return

    return elementwise, scatter_add


integer_elementwise, integer_scatter_add = _template(
    np.int64, load_integers, _apply_integers, store_integers
)
float_elementwise, float_scatter_add = _template(
    np.float64, load_floats, _apply_floats, store_floats
)
