"""Sigmoid and tanh on vectors, to a few units in the last place. A NaN stays a NaN."""

import functools
import math

import numpy as np
from llvmlite import ir

from metalrnn.refimpl.tuned.vector.code import Vector


def sigmoid(x: Vector) -> Vector:
    """Exactly 0 where exp(-x) overflows: a tiny gate times a huge input would spoil a gradient."""
    overflow = 88.7 if x.code.itemsize == 4 else 709.7  # where `power` is infinity
    power, fraction, slope = exponential(clamped(x, -overflow, 40), -1)
    return 1 / (power * (fraction * slope + 1) + 1)


def tanh(x: Vector) -> Vector:
    power, fraction, slope = exponential(clamped(x, -20, 20), 2)  # past 20, it rounds to 1
    less_one = power * fraction * slope + (power - 1)  # exp(2x) - 1, without cancellation near 0
    return less_one / (less_one + 2)


def flushed(x: Vector) -> Vector:
    """Zero for a value that has all but decayed. Left alone it turns denormal, which is slow."""
    return x.replaced(abs(x).compare("<", 1e-30 if x.code.itemsize == 4 else 1e-280), 0)


def clamped(x: Vector, low: float, high: float) -> Vector:
    x = x.replaced(x.compare(">", high), high)
    return x.replaced(x.compare("<", low), low)


def exponential(x: Vector, scale: float) -> tuple[Vector, Vector, Vector]:
    """The parts of exp(scale * x) = power * (1 + fraction * slope). `power` is a power of two."""
    code, builder = x.code, x.code.builder
    mantissa, bias, degree = (23, 127, 4) if code.itemsize == 4 else (52, 1023, 10)
    # Adding this rounds to a whole number, and leaves that power's exponent field in the low bits.
    rounder = 1.5 * 2**mantissa + bias
    factor = scale / math.log(2)
    rounded = x.times_plus(factor, rounder)
    fraction = x.times_plus(factor, rounder - rounded)
    bits = ir.VectorType(ir.IntType(8 * code.itemsize), code.lanes)
    exponent = builder.shl(builder.bitcast(rounded.value, bits), bits([mantissa] * code.lanes))

    highest, *lower = _coefficients(degree)
    slope = code.constant(highest)
    for coefficient in lower:
        slope = slope * fraction + coefficient
    return Vector(code, builder.bitcast(exponent, code.vector_type)), fraction, slope


@functools.cache
def _coefficients(degree: int) -> list[float]:
    """A polynomial for (2**r - 1) / r on -1/2..1/2, highest power first."""
    nodes = 0.5 * np.cos(np.pi * (np.arange(64) + 0.5) / 64)  # Chebyshev's: nearly minimax
    return [float(c) for c in np.polyfit(nodes, np.expm1(nodes * math.log(2)) / nodes, degree)]
