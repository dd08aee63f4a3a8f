"""Trials of MLX, whose LSTM is one layer in one direction, batch first, with one bias."""

from typing import Any

import mlx.core as mx
import mlx.nn
import numpy as np

from metalrnn._tools.bench.cases import Case, Floats, data
from metalrnn._tools.bench.runner import PreparedCall
from metalrnn.backend.spec import parameter_name

_TORCH_NAMES = {"Wx": "weight_ih", "Wh": "weight_hh", "bias": "bias_ih"}


def recurrent(case: Case, device: str, training: bool) -> PreparedCall:
    given = data(case)
    places = [(layer, d) for layer in range(case.layers) for d in range(case.directions)]
    weights = [_weights(given.weights, *place) for place in places]
    lstms = [mlx.nn.LSTM(w["Wx"].shape[1], case.H) for w in weights]
    x, grad_y = (mx.array(array.swapaxes(0, 1).copy()) for array in (given.x, given.grad_y))
    h0, c0 = map(mx.array, given.state)

    def forward(x: Any, weights: list[dict[str, Any]]) -> tuple[Any, Any, Any]:
        last_h, last_c = [], []
        for layer in range(case.layers):
            halves = []
            for direction in range(case.directions):
                n = layer * case.directions + direction
                lstms[n].update(weights[n])
                h, c = lstms[n](x[:, ::-1] if direction else x, h0[n], c0[n])  # each (B, T, H)
                halves.append(h[:, ::-1] if direction else h)
                last_h.append(h[:, -1])
                last_c.append(c[:, -1])
            x = mx.concatenate(halves, axis=-1)
        return x, mx.stack(last_h), mx.stack(last_c)

    def loss(x: Any, weights: list[dict[str, Any]]) -> tuple[Any, Any]:
        y, _, _ = forward(x, weights)
        return mx.sum(y * grad_y), y

    function = mx.value_and_grad(loss, argnums=(0, 1)) if training else forward

    def call() -> Any:
        returned = function(x, weights)
        mx.eval(returned)
        return returned

    def results(returned: Any) -> dict[str, Floats]:
        if not training:
            y, h, c = map(np.array, returned)
            return {"y": y.swapaxes(0, 1), "h": h, "c": c}
        (_, y), (grad_x, grad_weights) = returned
        named = {"y": np.array(y).swapaxes(0, 1), "x": np.array(grad_x).swapaxes(0, 1)}
        for place, gradients in zip(places, grad_weights, strict=True):
            for name, field in (*_TORCH_NAMES.items(), ("bias", "bias_hh")):
                named[parameter_name(field, *place)] = np.array(gradients[name])
        return named

    return PreparedCall(call, results)


def _weights(weights: dict[str, Floats], layer: int, direction: int) -> dict[str, Any]:
    arrays = {k: weights[parameter_name(v, layer, direction)] for k, v in _TORCH_NAMES.items()}
    arrays["bias"] = arrays["bias"] + weights[parameter_name("bias_hh", layer, direction)]
    return {name: mx.array(array) for name, array in arrays.items()}
