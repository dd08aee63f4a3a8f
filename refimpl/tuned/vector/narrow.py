"""Reads weights of the target's type as floats. backend/weight_types.py has their layouts."""

from typing import Any

from llvmlite import ir

from metalrnn.refimpl.tuned.vector.code import Code, Int, Target, Vector

# "float16 by bits" is for a CPU that has no instruction for it, where LLVM would call a library.
_ITEMSIZES = {"float16": 2, "float16 by bits": 2, "bfloat16": 2, "int8": 1}
# Sums of int8 terms are kept this much too small until they are scaled. Their whole numbers are
# larger than the weights that they stand for, and could make the sum of a huge input overflow.
_HEADROOM = 2.0**24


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


def factor(code: Code, vector: Vector) -> Vector:
    """What to multiply weights by, in a sum that `scaled` will finish."""
    return vector * (1 / _HEADROOM) if code.target.weights == "int8" else vector


def scaled(code: Code, total: Vector, scales: Int) -> Vector:
    return total * (code.load(scales) * _HEADROOM) if code.target.weights == "int8" else total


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
