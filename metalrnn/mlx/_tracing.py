"""Whether one of MLX's transforms is under way, and how to evaluate arrays without harming it."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

_ONE = mx.array(1.0)
_thread = threading.local()


class Traced(Exception):
    """An array has no values, since `mx.compile` or `mx.vmap` is tracing what it depends on."""


def is_transforming() -> bool:
    """False only if nothing that is computed now can be differentiated, mapped or compiled."""
    marked = _marked_array()
    return marked is None or _is_traced(marked)


def on_host(arrays: Sequence[mx.array]) -> list[NDArray[Any]]:
    """Views of the arrays' values. One in bfloat16, which NumPy lacks, gives its bits."""
    arrays = [array.view(mx.uint16) if array.dtype == mx.bfloat16 else array for array in arrays]
    if not is_transforming():
        mx.eval(arrays)
        return [*map(np.asarray, arrays)]
    # `mx.eval` cuts an array off from its inputs unless a transform has marked it. But an inner
    # `mx.grad` clears the marks of an outer one, whose gradient would then be silently wrong.
    try:
        _in_a_gradient_rule(lambda: mx.eval(arrays))
    except ValueError as error:
        if "during function transformations" in str(error):
            raise Traced from None
        raise
    return [*map(np.asarray, arrays)]


def _in_a_gradient_rule(action: Callable[[], object]) -> None:
    """There MLX keeps the whole graph, whatever is evaluated."""

    def rule(primal: mx.array, cotangent: mx.array, output: mx.array) -> mx.array:
        action()
        return cotangent

    function = mx.custom_function(mx.negative)
    function.vjp(rule)
    mx.vjp(function, [_ONE], [_ONE])


@mx.compile
def _note_a_trace(array: mx.array) -> mx.array:
    _thread.has_traced = True
    return array


def _is_traced(array: mx.array) -> bool:
    """MLX has no query for it. But on such an array, a compiled function runs its Python again."""
    _thread.has_traced = False
    _note_a_trace(array)
    return _thread.has_traced  # type: ignore[no-any-return]


@functools.cache
def _marked_array() -> mx.array | None:
    """An array that counts as traced during any transform, or None if this MLX has no such thing.

    It was made under a transform that did not use it, and so never cleared its mark.
    """
    left_over, verdicts = [], list[bool]()

    def leave(x: mx.array) -> mx.array:
        left_over.append(-x)
        return x

    def ask(x: mx.array) -> mx.array:
        verdicts.extend(_is_traced(left_over[0]) for _ in range(2))  # the first call always traces
        return x

    mx.vjp(leave, [_ONE], [_ONE])
    mx.vjp(ask, [_ONE], [_ONE])
    return left_over[0] if all(verdicts) else None
