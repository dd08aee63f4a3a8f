"""Reads weights of the target's type as floats. backend/weight_types.py has their layouts."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from metalrnn.refimpl.tuned.vector.code import Code, Int, Target, Vector

# "float16 by bits" is for a CPU that has no instruction for it, where LLVM would call a library.
_ITEMSIZES = {"float16": 2, "float16 by bits": 2, "bfloat16": 2, "int8": 1}
_HEADROOM = 2.0**24  # see `take_sums`


def itemsize(target: Target) -> int:
    return _ITEMSIZES.get(target.weights, target.itemsize)


def load(code: Code, address: Int) -> Vector:
    """A vector of weights. Those in int8 lack their scales."""
    builder, kind, floats = code.builder, code.target.weights, code.vector_type
    stored = code.load_lanes(address, itemsize(code.target))
    if not kind:
        return Vector(code, stored)
    if kind == "int8":
        return Vector(code, builder.sitofp(stored, floats))
    if kind == "float16":
        halves = builder.bitcast(stored, ir.VectorType(ir.HalfType(), code.lanes))
        return Vector(code, builder.fpext(halves, floats))
    words = builder.zext(stored, _words(code, 0).type)
    bits = builder.shl(words, _words(code, 16)) if kind == "bfloat16" else _from_half(code, words)
    return Vector(code, builder.bitcast(bits, floats))


def take_sums(
    code: Code,
    add_up: Callable[[float], list[Vector]],  # the sums of the weights times inputs times a factor
    finish: Callable[[list[Vector], float], None],  # takes those sums, and that factor
) -> None:
    """Whole numbers are larger than the weights that they stand for, so in int8 the sum of a huge
    input can overflow before it is scaled. Then it is taken again, on smaller inputs.
    """
    totals = add_up(1.0)
    if code.target.weights != "int8":
        return finish(totals, 1.0)
    with code.builder.if_else(_is_finite(functools.reduce(operator.add, totals))) as (fits, again):
        with fits:
            finish(totals, 1.0)
        with again:
            finish(add_up(1 / _HEADROOM), 1 / _HEADROOM)


def scaled(code: Code, total: Vector, scales: Int, factor: float) -> Vector:
    return total * (code.load(scales) * (1 / factor)) if code.target.weights == "int8" else total


def _is_finite(vector: Vector) -> Any:
    """Whether every lane is."""
    code, builder = vector.code, vector.code.builder
    exponents = _words(code, 0x7F800000)
    own = builder.and_(builder.bitcast(vector.value, exponents.type), exponents)
    lanes = builder.bitcast(builder.icmp_signed("==", own, exponents), ir.IntType(code.lanes))
    return builder.icmp_signed("==", lanes, lanes.type(0))


def widen(
    code: Code,
    out: Int,
    out_row: Int,
    source: Int,
    source_row: Int,
    _: Int,
    rows: Int,
    columns: Int,
) -> None:
    """`matrix.copy`, from a whole stored weight to floats."""
    scales = source + (rows * columns + 3) // 4 * 4
    with code.loop(rows) as r:
        for offset in code.vectors_of(columns):
            values = load(code, source + r * source_row + at(code, offset))
            if code.target.weights == "int8":
                values *= code.broadcast(scales + r * 4)
            code.store(out + r * out_row + offset, values)


def at(code: Code, offset: Int) -> Int:
    """The offset among weights that corresponds to one among floats."""
    return offset // (code.itemsize // itemsize(code.target))


def _words(code: Code, value: int) -> Any:
    return ir.VectorType(ir.IntType(32), code.lanes)([value] * code.lanes)


def _from_half(code: Code, half: Any) -> Any:
    """The bits of the floats that equal some float16 numbers."""
    builder = code.builder
    magnitude = builder.and_(half, _words(code, 0x7FFF))
    sign = builder.shl(builder.xor(half, magnitude), _words(code, 16))
    is_finite = builder.icmp_signed("<", magnitude, _words(code, 0x7C00))
    rebias = builder.select(is_finite, _words(code, 112 << 23), _words(code, 224 << 23))
    normal = builder.add(builder.shl(magnitude, _words(code, 13)), rebias)
    small = Vector(code, builder.sitofp(magnitude, code.vector_type)) * 2.0**-24
    is_small = builder.icmp_signed("<", magnitude, _words(code, 0x400))
    bits = builder.select(is_small, builder.bitcast(small.value, half.type), normal)
    return builder.or_(sign, bits)
