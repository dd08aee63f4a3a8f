"""Trials of MLX, whose LSTM is one layer in one direction, batch first, with one bias."""

import functools
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn
import numpy as np

from metalrnn._tools.bench.cases import Case, Floats, data
from metalrnn._tools.bench.runner import PreparedCall
from metalrnn.backend.spec import parameter_name

_TORCH_NAMES = {"Wx": "weight_ih", "Wh": "weight_hh", "bias": "bias_ih"}


def recurrent(case: Case, device: str, training: bool, ours: bool = False) -> PreparedCall:
    mx.set_default_device(mx.cpu if device == "cpu" else mx.gpu)
    function = graph(case, training, ours)

    def call() -> Any:
        returned = function()
        mx.eval(wanted(returned, training))
        return returned

    def results(returned: Any) -> dict[str, Floats]:
        if not training:
            y, finals = returned
            states = zip("hc", zip(*finals, strict=True), strict=False)
            return {"y": np.array(y).swapaxes(0, 1)} | {n: np.array(mx.stack(s)) for n, s in states}
        (_, y), (grad_x, grad_weights) = returned
        named = {"y": np.array(y).swapaxes(0, 1), "x": np.array(grad_x).swapaxes(0, 1)}
        for place, gradients in zip(_places(case), grad_weights, strict=True):
            for name, field in (*_TORCH_NAMES.items(), ("bias", "bias_hh")):
                named[parameter_name(field, *place)] = np.array(gradients[name])
        return named

    return PreparedCall(call, results)


our_layers = functools.partial(recurrent, ours=True)


def wanted(returned: Any, training: bool) -> Any:
    """The part of a graph that is timed. The final states are only for checking the results."""
    return returned if training else returned[0]


def graph(case: Case, training: bool, ours: bool) -> Callable[[], Any]:
    """What builds a call's graph. It gives y and the final states, or else a loss's gradients."""
    given, D = data(case), case.directions
    weights = [_weights(given.weights, *place) for place in _places(case)]
    lstms = [mlx.nn.LSTM(w["Wx"].shape[1], case.H) for w in weights]
    x, grad_y = (mx.array(array.swapaxes(0, 1).copy()) for array in (given.x, given.grad_y))
    h0, c0 = ([*map(mx.array, state)] for state in given.state)
    layers = [lstms[first : first + D] for first in range(0, len(lstms), D)]
    if ours:
        import metalrnn.mlx as mm

        fused = [mm.Bidirectional(*own) if D == 2 else mm.convert(own[0]) for own in layers]
        layers = [[layer.train(training)] for layer in fused]

    def forward(x: Any, weights: list[dict[str, Any]]) -> Any:
        for lstm, own in zip(lstms, weights, strict=True):
            lstm.update(own)
        finals = []
        for index, layer in enumerate(layers):
            h, c = (state[index * D : (index + 1) * D] for state in (h0, c0))
            if ours:
                x = layer[0](x, h, c) if D == 2 else layer[0](x, h[0], c[0])[0]
                continue
            runs = [lstm(x[:, ::-1] if d else x, h[d], c[d]) for d, lstm in enumerate(layer)]
            finals += [(every_h[:, -1], every_c[:, -1]) for every_h, every_c in runs]
            x = mx.concatenate([y[:, ::-1] if d else y for d, (y, _) in enumerate(runs)], axis=-1)
        return x, finals

    def loss(x: Any, weights: list[dict[str, Any]]) -> tuple[Any, Any]:
        y, _ = forward(x, weights)
        return mx.sum(y * grad_y), y

    function = mx.value_and_grad(loss, argnums=(0, 1)) if training else forward
    return functools.partial(function, x, weights)


def _places(case: Case) -> list[tuple[int, int]]:
    return [(layer, d) for layer in range(case.layers) for d in range(case.directions)]


def _weights(weights: dict[str, Floats], layer: int, direction: int) -> dict[str, Any]:
    arrays = {k: weights[parameter_name(v, layer, direction)] for k, v in _TORCH_NAMES.items()}
    arrays["bias"] = arrays["bias"] + weights[parameter_name("bias_hh", layer, direction)]
    return {name: mx.array(array) for name, array in arrays.items()}
