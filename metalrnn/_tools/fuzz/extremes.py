"""Draws values from the ends of float32's range, and tiny incoming gradients."""

from dataclasses import replace
from typing import NamedTuple

from metalrnn._tools.fuzz.case import Recurrent
from metalrnn._tools.fuzz.sampler import Sampler, weighted

NETCDF_FILL = 9.97e36  # marks a missing value in scientific data, and so reaches models by mistake
_NEAR_LARGEST = 3e38
_SATURATED = 1e20  # any weight times this is far past where a gate is flat
# Products of this and a saturated gate's value are subnormal, and a GPU flushes those to zero.
_MEETS_SUBNORMALS = 1e30

_HUGE = (*[_SATURATED, NETCDF_FILL] * 12, *[_NEAR_LARGEST] * 3, *(10.0**n for n in range(3, 37)))
_TINY = (1e-10, 1e-20, 1e-30, 1e-38, 1e-44)
_IN_ONE_ELEMENT = weighted({"x": 6, "h0": 1, "c0": 2, "grad_y": 1})
_IN_EVERY_ELEMENT = weighted({"x": 3, "h0": 1, "c0": 1, "grad_y": 1, "biases": 1, "weights": 1})
_EXPONENTS = (-40, -40, -40, -30, -24, -20, -14, -7)


class Extreme(NamedTuple):
    argument: str
    value: float
    position: int | None  # of the one element that has the value; None scales every element


def draw_extreme(sampler: Sampler) -> Extreme | None:
    if not sampler.one_in(4):
        return None
    if not sampler.one_in(3):
        value = sampler.pick(_HUGE) * sampler.pick((1, -1))
        return Extreme(sampler.pick(_IN_ONE_ELEMENT), value, sampler.seed())
    size = sampler.pick(_TINY if sampler.one_in(3) else _HUGE)
    return Extreme(sampler.pick(_IN_EVERY_ELEMENT), size, None)


def draw_exponent(sampler: Sampler) -> int:
    """Of the power of two that scales the incoming gradients."""
    return sampler.pick(_EXPONENTS) if sampler.one_in(4) else 0


def with_extreme(call: Recurrent, extreme: Extreme) -> Recurrent:
    """The call with the value in it, if float32 arithmetic can be right there in any order."""
    name, value, position = extreme
    size, is_one_x = abs(value), name == "x" and position is not None
    if call.dtype == "float64" and not (is_one_x and size >= _SATURATED):
        return call  # a float32 run cannot tell what float64 must lose on a half-saturated gate
    if call.cell.is_piecewise_linear and (size < 1e-20 or name == "weights"):
        return call  # what underflows to zero lands on the kink
    if name == "weights" and call.steps > 8:
        return call
    if size > NETCDF_FILL and not is_one_x:
        value = NETCDF_FILL  # sums of several such values overflow or not, as their order has it
    scales = {} if size > _MEETS_SUBNORMALS else call.scales
    if position is None:
        return replace(call, scales=scales | {name: value})
    return replace(call, scales=scales, outliers={name: (position, value)})
