"""The elementwise operations of traced cells, on vectors. Truth is 1 or 0."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir

from metalrnn.refimpl.tuned.vector.activations import clamped, exponential, sigmoid, tanh
from metalrnn.refimpl.tuned.vector.code import Vector


def _intrinsic(name: str, x: Vector) -> Vector:
    return Vector(x.code, x.code.call(f"llvm.{name}.{x.code.suffix}", x.value.type, x.value))


def _from_libm(name: str, x: Vector) -> Vector:
    """One lane at a time: few cells use these."""
    code, result = x.code, x.value
    name += "f" * (code.itemsize == 4)
    for lane in map(ir.IntType(32), range(code.lanes)):
        element = code.builder.extract_element(x.value, lane)
        result = code.builder.insert_element(result, code.call(name, element.type, element), lane)
    return Vector(code, result)


def _truth(relation: str, a: Vector, b: Vector) -> Vector:
    return a.code.constant(0).replaced(a.compare(relation, b), 1)


def _where(condition: Vector, yes: Vector, no: Vector) -> Vector:
    return no.replaced(condition.compare("!=", 0), yes)


def _exponent_range(x: Vector) -> tuple[float, float]:
    """Past these, `exponential` gives a power of 0 and of infinity."""
    return (-88.0, 88.8) if x.code.itemsize == 4 else (-709.0, 709.8)


def _exp(x: Vector) -> Vector:
    power, fraction, slope = exponential(clamped(x, *_exponent_range(x)), 1)
    return power * (fraction * slope + 1)


def _expm1(x: Vector) -> Vector:
    power, fraction, slope = exponential(clamped(x, *_exponent_range(x)), 1)
    return (fraction * slope).replaced(power.compare("!=", 1), power * (fraction * slope + 1) - 1)


def _log(x: Vector) -> Vector:
    """x = 2**e * m, with m near 1. Then log(m) = 2 atanh(s), for s = (m - 1) / (m + 1)."""
    code, builder = x.code, x.code.builder
    mantissa, bias, terms = (23, 127, 5) if code.itemsize == 4 else (52, 1023, 11)
    whole = ir.VectorType(ir.IntType(8 * code.itemsize), code.lanes)

    def bits(vector: Vector) -> Any:
        return builder.bitcast(vector.value, whole)

    is_denormal = x.compare("<", 2.0 ** (1 - bias))
    normal, shift = x.replaced(is_denormal, x * 2.0**mantissa), whole([mantissa] * code.lanes)
    e = builder.ashr(builder.sub(bits(normal), bits(code.constant(math.sqrt(0.5)))), shift)
    m = Vector(
        code, builder.bitcast(builder.sub(bits(normal), builder.shl(e, shift)), x.value.type)
    )
    exponent = Vector(code, builder.sitofp(e, x.value.type))
    s, series = (m - 1) / (m + 1), code.constant(0)
    for term in reversed(range(terms)):
        series = series * (s * s) + 2 / (2 * term + 1)
    y = s * series + exponent.replaced(is_denormal, exponent - mantissa) * math.log(2)
    y = x.replaced(x.compare("<", math.inf), y)  # infinity and NaN stay
    return y.replaced(x.compare("<", 0), math.nan).replaced(x.compare("==", 0), -math.inf)


def _log1p(x: Vector) -> Vector:
    """The second term makes up for the rounding of 1 + x."""
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return _log(rounded) + x.code.constant(0).replaced(abs(x).compare("<", 1), lost)


OPERATIONS: dict[str, Callable[..., Vector]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": lambda x: x * -1,
    "abs": abs,
    "lt": partial(_truth, "<"),
    "le": partial(_truth, "<="),
    "eq": partial(_truth, "=="),
    "where": _where,
    "sigmoid": sigmoid,
    "tanh": tanh,
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    **{name: partial(_intrinsic, name) for name in ("sqrt", "floor")},
    **{name: partial(_from_libm, name) for name in ("sin", "cos", "atan", "erf")},
}
