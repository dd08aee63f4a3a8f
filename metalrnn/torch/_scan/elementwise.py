"""Torch's elementwise operators on the nodes of a graph, with torch's gradient at each kink.

Each takes its operator's arguments, with a node in the place of each tensor.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from metalrnn.backend.traced.graph import FUNCTIONS, Node, Operand

_MOST_FACTORS = 64  # a whole power up to this is a product


def _with_slopes(value: Node, *slopes: tuple[Operand, Callable[[], Operand]]) -> Node:
    """Give each input's derivative, where that of the formula would overflow or be wrong."""
    nodes = [(source, slope) for source, slope in slopes if isinstance(source, Node)]
    return value.with_gradient(
        [source for source, _ in nodes], lambda grad: [grad * slope() for _, slope in nodes]
    )


def _scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def truth(x: Node) -> Node:
    return 1 - x.equals(0)


def truncated(x: Node) -> Node:
    return (x < 0).choose(-(-x).apply("floor"), x.apply("floor"))


def _is_odd(whole: Node) -> Node:
    return whole - 2 * (whole * 0.5).apply("floor")


def _round(x: Node, *, decimals: int = 0) -> Node:
    """Halves go to the even neighbour."""
    x = _scaled(x, 10.0**decimals).stop()
    below = x.apply("floor")
    rounded: Node = below + (x - below).equals(0.5).choose(_is_odd(below), x - below > 0.5)
    return rounded / 10.0**decimals if decimals else rounded


def _div(a: Any, b: Any, *, rounding_mode: str | None = None) -> Node:
    quotient: Node = a / b
    if rounding_mode is None:
        return quotient
    return quotient.apply("floor") if rounding_mode == "floor" else truncated(quotient)


def _extreme(a: Node, b: Node, a_wins: Node, b_wins: Node) -> Node:
    """A tie shares the gradient, and a NaN comes through."""
    return a_wins.choose(a, b_wins.choose(b, a * 0.5 + b * 0.5))


def _maximum(a: Node, b: Node) -> Node:
    return _extreme(a, b, a > b, b > a)


def largest(terms: list[Node]) -> Node:
    """Column by column. As in `amax`, all the terms that tie share the gradient equally."""
    for term in terms:
        term.pin()
    top = functools.reduce(_maximum, terms)

    def shares(grad: Node) -> list[Node]:
        hits = [term.equals(top) for term in terms]
        share = grad / functools.reduce(operator.add, hits)
        return [hit * share for hit in hits]

    return top.with_gradient(terms, shares)


def _clamp(x: Node, min: Any = None, max: Any = None) -> Node:
    x = x if min is None else (x < min).choose(min, x)
    return x if max is None else (x > max).choose(max, x)


def _hardtanh(x: Node, low: float = -1, high: float = 1) -> Node:
    return (x <= low).choose(low, (x >= high).choose(high, x))


def _pow(base: Any, exponent: Any) -> Node:
    if isinstance(exponent, Node):
        base = base if isinstance(base, Node) else exponent.graph.literal(base)
        value = _general_pow(base, exponent)
        return _with_slopes(
            value,
            (
                base,
                lambda: exponent.equals(0).choose(0, exponent * _general_pow(base, exponent - 1)),
            ),
            (
                exponent,
                lambda: (base.equals(0) * (exponent >= 0)).choose(0, value * base.apply("log")),
            ),
        )
    if exponent in (0, 1):
        return base if exponent else base.graph.literal(1)  # type: ignore[no-any-return]
    if abs(exponent) == 0.5:
        return base.apply("sqrt") if exponent > 0 else 1 / base.apply("sqrt")  # type: ignore[no-any-return]
    if not (float(exponent).is_integer() and abs(exponent) <= _MOST_FACTORS):
        return _pow(base, base.graph.literal(exponent))
    if exponent < 0:
        return 1 / _pow(base, -exponent)
    half = _pow(base, exponent // 2)
    return half * half * base if exponent % 2 else half * half


def _general_pow(base: Node, exponent: Node) -> Node:
    size = exponent.equals(0).choose(1, (exponent * abs(base).apply("log")).apply("exp"))
    sign = exponent.equals(exponent.apply("floor")).choose(1 - 2 * _is_odd(exponent), math.nan)
    return (base < 0).choose(sign * size, size)


def _softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    z = _scaled(x, beta)
    smooth = _scaled((z > 0).choose(z, 0) + _softplus_tail(z), 1 / beta)
    value = (z > threshold).choose(x, smooth)
    return _with_slopes(value, (x, lambda: (z > threshold).choose(1, z.apply("sigmoid"))))


def _softplus_tail(x: Node) -> Node:
    """log(1 + exp(x)) - max(x, 0), which cannot overflow."""
    return (-abs(x)).apply("exp").apply("log1p")


def _log_sigmoid(x: Node) -> Node:
    value = (x < 0).choose(x, 0) - _softplus_tail(x)
    return _with_slopes(value, (x, lambda: (-x).apply("sigmoid")))


def _logaddexp(a: Node, b: Node) -> Node:
    gap = a.equals(b).choose(0, a - b)  # both may be infinite
    slopes = (a, lambda: gap.apply("sigmoid")), (b, lambda: (-gap).apply("sigmoid"))
    return _with_slopes(_maximum(a, b) + _softplus_tail(gap), *slopes)


def _elu(x: Node, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Node:
    below = _scaled((x > 0).choose(0, x), input_scale).apply("expm1")
    return (x > 0).choose(_scaled(x, scale), _scaled(below, alpha * scale))


def _gelu(x: Node, *, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).apply("tanh"))
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).apply("erf"))


def _hardsigmoid(x: Node) -> Node:
    return (_hardtanh(x, -3, 3) + 3) / 6


def _atan2(y: Node, x: Node) -> Node:
    half_turn = (y < 0).choose(-math.pi, math.pi)
    value = (y / x).apply("atan") + (x < 0).choose(half_turn, 0)
    value = x.equals(0).choose(y.equals(0).choose(0, half_turn / 2), value)
    square = x * x + y * y
    return _with_slopes(value, (y, lambda: x / square), (x, lambda: -y / square))


def _sinh(x: Node) -> Node:
    return (x.apply("expm1") - (-x).apply("expm1")) * 0.5


def _asin(x: Node) -> Node:
    cosine = ((1 - x) * (1 + x)).apply("sqrt")
    return _with_slopes((x / (1 + cosine)).apply("atan") * 2, (x, lambda: 1 / cosine))


def _acos(x: Node) -> Node:
    value = _atan2(sine := ((1 - x) * (1 + x)).apply("sqrt"), x)
    return _with_slopes(value, (x, lambda: -1 / sine))


def _asinh(x: Node) -> Node:
    size, root = abs(x), (x * x + 1).apply("sqrt")
    value = _log_of_twice_if_huge(size, (size + x * x / (1 + root)).apply("log1p"))
    return _with_slopes(_sign(x) * value, (x, lambda: 1 / root))


def _acosh(x: Node) -> Node:
    root = (x - 1).apply("sqrt") * (x + 1).apply("sqrt")
    value = _log_of_twice_if_huge(x, (x - 1 + root).apply("log1p"))
    return _with_slopes(value, (x, lambda: 1 / root))


def _log_of_twice_if_huge(x: Node, otherwise: Node) -> Node:
    """What asinh and acosh tend to, where their formulas would overflow."""
    return (x > 1e9).choose(x.apply("log") + math.log(2), otherwise)


def _sign(x: Node) -> Node:
    return (x > 0) - (x < 0)


def _logit(x: Node, eps: float | None = None) -> Node:
    x = x if eps is None else _clamp(x, eps, 1 - eps)
    return (x / (1 - x)).apply("log")


RULES: dict[str, Callable[..., Node]] = {
    **{name: operator.methodcaller("apply", name) for name in (*FUNCTIONS, "floor", "abs", "neg")},
    **{name: getattr(operator, name) for name in ("mul", "lt", "le", "gt", "ge")},
    "add": lambda a, b, alpha=1: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha=1: a - _scaled(b, alpha),
    "rsub": lambda a, b, alpha=1: b - _scaled(a, alpha),
    "div": _div,
    "floor_divide": lambda a, b: _div(a, b, rounding_mode="floor"),
    "remainder": lambda a, b: a - b * _div(a, b, rounding_mode="floor"),
    "fmod": lambda a, b: a - b * _div(a, b, rounding_mode="trunc"),
    "addcmul": lambda x, a, b, value=1: x + _scaled(a, value) * b,
    "addcdiv": lambda x, a, b, value=1: x + _scaled(a, value) / b,
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: _pow(x, -0.5),
    "pow": _pow,
    "exp2": lambda x: (x * math.log(2)).apply("exp"),
    "log2": lambda x: x.apply("log") / math.log(2),
    "log10": lambda x: x.apply("log") / math.log(10),
    "logaddexp": _logaddexp,
    "logit": _logit,
    "erfc": lambda x: 1 - x.apply("erf"),
    "tan": lambda x: x.apply("sin") / x.apply("cos"),
    "sinh": _sinh,
    "cosh": lambda x: (x.apply("exp") + (-x).apply("exp")) * 0.5,
    "atanh": lambda x: (x.apply("log1p") - (-x).apply("log1p")) * 0.5,
    "asin": _asin,
    "acos": _acos,
    "asinh": _asinh,
    "acosh": _acosh,
    "atan2": _atan2,
    "hypot": lambda a, b: (a * a + b * b).apply("sqrt"),
    "sign": _sign,
    "sgn": _sign,
    "ceil": lambda x: -(-x).apply("floor"),
    "trunc": truncated,
    "frac": lambda x: x - truncated(x),
    "round": _round,
    "heaviside": lambda x, at_zero: x.equals(0).choose(at_zero, x > 0).stop(),
    "eq": Node.equals,
    "ne": lambda a, b: 1 - a.equals(b),
    "isnan": lambda x: 1 - x.equals(x),
    "isinf": lambda x: abs(x).equals(math.inf),
    "logical_not": lambda x: x.equals(0),
    "logical_and": lambda a, b: truth(a) * truth(b),
    "logical_or": lambda a, b: truth(truth(a) + truth(b)),
    "logical_xor": lambda a, b: abs(truth(a) - truth(b)),
    "where": Node.choose,
    "masked_fill": lambda x, mask, value: mask.choose(value, x),
    "maximum": _maximum,
    "minimum": lambda a, b: _extreme(a, b, a < b, b < a),
    "fmax": lambda a, b: ((a >= b) + 1 - b.equals(b)).choose(a, b),
    "fmin": lambda a, b: ((a <= b) + 1 - b.equals(b)).choose(a, b),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "relu": lambda x: (x <= 0).choose(0, x),
    "threshold": lambda x, threshold, value: (x <= threshold).choose(value, x),
    "leaky_relu": lambda x, slope=0.01: (x > 0).choose(x, x * slope),
    "_prelu_kernel": lambda x, slope: (x > 0).choose(x, x * slope),
    "hardtanh": _hardtanh,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "hardshrink": lambda x, size=0.5: (abs(x) <= size).choose(0, x),
    "softshrink": lambda x, size=0.5: (abs(x) <= size).choose(0, x - _sign(x) * size),
    "softplus": _softplus,
    "log_sigmoid_forward": _log_sigmoid,
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "silu": lambda x: x * x.apply("sigmoid"),
    "mish": lambda x: x * _softplus(x, threshold=math.inf).apply("tanh"),
    "gelu": _gelu,
    "detach": Node.stop,
}
