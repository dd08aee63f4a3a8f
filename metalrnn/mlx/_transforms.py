"""Tells MLX how to differentiate and map each pass, since it cannot look into the kernels.

Every rule is given. For a missing one MLX would transform the pass's body, and on the CPU, where
the body's results are constants, each derivative would be zero.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from metalrnn.mlx import _equations, _passes
from metalrnn.mlx._call import BOUNDARIES, BY_ROW, STATES, Call, Inputs
from metalrnn.mlx._routes import CPU, Route
from metalrnn.mlx._tracing import Traced, is_transforming

Function = Callable[[Inputs], list[mx.array]]

# The backward pass takes these after the call's inputs.
_SAVED = "saved"
_COTANGENTS = ("grad_hidden", "grad_cell")

_NOTHING_SAVED = mx.array(0.0)


def run(route: Route | None, call: Call, inputs: Inputs) -> list[mx.array]:
    """The call's results: from the kernels where they can serve, and else in plain operations."""
    if route is None or not (inputs["x"].size and inputs["Wh"].size):
        return _equations.run(call, inputs)
    if not is_transforming():
        return _passes.forward(route, call._replace(training=False), inputs)
    try:
        return _forward(route, call)(inputs)[:-1]
    except Traced:
        return _equations.run(call, inputs)


@functools.cache
def _forward(route: Route, call: Call) -> Function:
    """From the inputs to the results, and then the saved activations."""
    plain = functools.partial(_equations.run, call)

    @mx.custom_function
    def forward(inputs: Inputs) -> list[mx.array]:
        try:
            return _passes.forward(route, call, inputs) + [_NOTHING_SAVED] * (not call.training)
        except Traced:
            if route is CPU:
                raise
            # The emulator goes on, so that it reaches the rule for mx.vmap as a real GPU does.
            return [*plain(inputs), _NOTHING_SAVED]

    @forward.vjp
    def _(inputs: Inputs, cotangents: list[mx.array], outputs: list[mx.array]) -> list[mx.array]:
        more = dict(zip(_COTANGENTS, cotangents[:-1], strict=False))
        gradients = _backward(route, call)(inputs | more | {_SAVED: mx.stop_gradient(outputs[-1])})
        return _for_every_input(inputs, gradients)

    @forward.jvp
    def _(inputs: Inputs, tangents: dict[str, mx.array | None]) -> list[mx.array]:
        return _jvp(plain, inputs, tangents)  # the saved activations need no tangent

    @forward.vmap
    def _(inputs: Inputs, axes: dict[str, int | None]) -> tuple[list[mx.array], list[int | None]]:
        if all(name in BY_ROW or axis is None for name, axis in axes.items()):
            results = run(route, call, _as_a_batch_axis(call, inputs, axes))
        else:
            results = _one_by_one(functools.partial(run, route, call), plain, inputs, axes)
        return [*results, _NOTHING_SAVED], [*[0] * len(results), None]

    return forward  # type: ignore[no-any-return]


@functools.cache
def _backward(route: Route, call: Call) -> Function:
    """From the inputs, the cotangents and the saved activations to the inputs' gradients."""

    def plain(arrays: Inputs) -> list[mx.array]:
        return _vjp(functools.partial(_equations.run, call), *_apart(arrays))

    @mx.custom_function
    def backward(arrays: Inputs) -> list[mx.array]:
        (inputs, cotangents), saved = _apart(arrays), arrays[_SAVED]
        try:
            if saved.ndim == 0:
                saved = _passes.forward(route, call._replace(training=True), inputs)[-1]
            gradients = _passes.backward(route, call, inputs, saved, cotangents)
        except Traced:
            # mx.compile would fail at merging this loop with that of the forward pass.
            return plain(arrays | {"x": mx.depends(arrays["x"], cotangents[0])})
        return [gradients[name] for name in _floats(inputs)]

    @backward.vjp
    def _(arrays: Inputs, cotangents: list[mx.array], outputs: list[mx.array]) -> list[mx.array]:
        return _for_every_input(arrays, _vjp(plain, arrays, cotangents))

    @backward.jvp
    def _(arrays: Inputs, tangents: dict[str, mx.array | None]) -> list[mx.array]:
        return _jvp(plain, arrays, tangents)

    @backward.vmap
    def _(arrays: Inputs, axes: dict[str, int | None]) -> tuple[list[mx.array], list[int]]:
        # Each element has its own gradients of the weights.
        gradients = _one_by_one(_backward(route, call), plain, arrays, axes)
        return gradients, [0] * len(gradients)

    return backward  # type: ignore[no-any-return]


def _apart(arrays: Inputs) -> tuple[Inputs, list[mx.array]]:
    """The call's inputs and the cotangents, from what the backward pass takes."""
    inputs = {name: a for name, a in arrays.items() if name not in (_SAVED, *_COTANGENTS)}
    return inputs, [arrays[name] for name in _COTANGENTS if name in arrays]


def _floats(arrays: Inputs) -> list[str]:
    """The names of those that take a gradient."""
    return [name for name in arrays if name not in (_SAVED, *BOUNDARIES)]


def _for_every_input(arrays: Inputs, gradients: Sequence[mx.array]) -> list[mx.array]:
    """Zeros for the others. MLX would skip a None, and so misplace each later gradient."""
    found = dict(zip(_floats(arrays), gradients, strict=True))
    return [found[name] if name in found else mx.zeros_like(a) for name, a in arrays.items()]


def _of(function: Function, arrays: Inputs, names: list[str]) -> Callable[..., list[mx.array]]:
    """The function with all its arrays fixed but the named ones."""
    return lambda *values: function(arrays | dict(zip(names, values, strict=True)))


def _vjp(function: Function, arrays: Inputs, cotangents: list[mx.array]) -> list[mx.array]:
    names = _floats(arrays)
    return list(mx.vjp(_of(function, arrays, names), [arrays[n] for n in names], cotangents)[1])


def _jvp(function: Function, arrays: Inputs, tangents: dict[str, Any]) -> list[mx.array]:
    names = [name for name in _floats(arrays) if tangents[name] is not None]
    primals, given = [arrays[n] for n in names], [tangents[n] for n in names]
    return list(mx.jvp(_of(function, arrays, names), primals, given)[1])


def _mapped_size(arrays: Inputs, axes: dict[str, int | None]) -> int:
    return next(int(arrays[name].shape[axis]) for name, axis in axes.items() if axis is not None)


def _as_a_batch_axis(call: Call, inputs: Inputs, axes: dict[str, int | None]) -> Inputs:
    """The inputs with the mapped axis as their first batch axis, for one call to take them all."""
    size, changed = _mapped_size(inputs, axes), {}
    for name in (name for name in BY_ROW if name in inputs):
        array, axis = inputs[name], axes[name]
        if axis is None:
            array, axis = mx.broadcast_to(array, (size, *array.shape)), 0
        changed[name] = mx.moveaxis(array, axis, int(name in STATES and call.directions == 2))
    return inputs | changed


def _one_by_one(
    function: Function, plain: Function, arrays: Inputs, axes: dict[str, int | None]
) -> list[mx.array]:
    """Maps `function` by a loop. If there is no element, `plain` gives the results' shapes."""
    size, mapped = _mapped_size(arrays, axes), [n for n in axes if axes[n] is not None]
    if size == 0:
        by_position = mx.vmap(_of(plain, arrays, mapped), tuple(axes[name] for name in mapped))
        return list(by_position(*(arrays[name] for name in mapped)))
    # Split, since the gradient of an index is a scatter, and MLX has no jvp of that.
    parts = {name: mx.split(arrays[name], size, axes[name]) for name in mapped}
    each = [
        function(arrays | {name: parts[name][index].squeeze(axes[name]) for name in mapped})
        for index in range(size)
    ]
    return [mx.stack(list(results)) for results in zip(*each, strict=True)]
