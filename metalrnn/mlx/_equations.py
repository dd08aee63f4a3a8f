"""A call in MLX's own operations, a step at a time, for where the kernels cannot serve."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import mlx.core as mx
import mlx.nn as nn

from metalrnn.backend import cells
from metalrnn.mlx._call import BOUNDARIES, STATES, WEIGHTS, Call, Inputs
from metalrnn.mlx._reverse import in_reverse

# The next state, from W_x x + b, the direction's inputs, and the state.
Step: TypeAlias = Callable[..., list[mx.array]]


def _lstm(from_x: mx.array, inputs: Inputs, h: mx.array, c: mx.array) -> list[mx.array]:
    i, f, g, o = mx.split(from_x + h @ inputs["Wh"].T, 4, -1)
    c = mx.sigmoid(f) * c + mx.sigmoid(i) * mx.tanh(g)
    return [mx.sigmoid(o) * mx.tanh(c), c]


def _gru(from_x: mx.array, inputs: Inputs, h: mx.array) -> list[mx.array]:
    (x_r, x_z, x_n), (h_r, h_z, h_n) = mx.split(from_x, 3, -1), mx.split(h @ inputs["Wh"].T, 3, -1)
    r, z = mx.sigmoid(x_r + h_r), mx.sigmoid(x_z + h_z)
    n = mx.tanh(x_n + r * (h_n + inputs["bhn"] if "bhn" in inputs else h_n))
    return [(1 - z) * n + z * h]


def rnn_step(nonlinearity: Callable[[mx.array], mx.array]) -> Step:
    return lambda from_x, inputs, h: [nonlinearity(from_x + h @ inputs["Wh"].T)]


_STEPS: dict[object, Step] = {
    cells.LSTM: _lstm,
    cells.GRU: _gru,
    cells.RNN_TANH: rnn_step(mx.tanh),
    cells.RNN_RELU: rnn_step(nn.relu),
}


def run(call: Call, inputs: Inputs, step: Step | None = None) -> list[mx.array]:
    """The call's results. A `step` stands in for that of its cell."""
    one_way = functools.partial(_direction, call, step or _STEPS[call.cell])
    directions = []
    for d, suffix in enumerate(call.suffixes):
        own = {name: inputs[name] for name in ("x", *STATES, *BOUNDARIES) if name in inputs}
        if call.directions == 2:
            own |= {name: own[name][d] for name in STATES if name in own}
        for name in (name for name in WEIGHTS if name in inputs):
            own[name] = inputs[name + suffix].astype(own["x"].dtype)
        directions.append(in_reverse(one_way, own) if d else one_way(own))
    return [mx.concatenate(list(halves), -1) for halves in zip(*directions, strict=True)]


def _direction(call: Call, step: Step, inputs: Inputs) -> list[mx.array]:
    x, valid, resets = inputs["x"], None, inputs.get("resets")
    if "lengths" in inputs:
        valid = (mx.arange(x.shape[-2]) < inputs["lengths"][..., None])[..., None]
        x = mx.where(valid, x, 0)  # the padding may hold NaN
    from_x = x @ inputs["Wx"].T
    if "b" in inputs:
        from_x += inputs["b"]
    zeros = mx.zeros((*x.shape[:-2], inputs["Wh"].shape[1]), x.dtype)
    state, steps = [inputs.get(name, zeros) for name in STATES[: call.cell.states]], []
    # The gradient of a split is one array. That of T slices would be T arrays of its size.
    for t, part in enumerate(mx.split(from_x, x.shape[-2], -2)):
        if resets is not None:
            state = [mx.where(resets[..., t, None], 0, old) for old in state]
        if valid is not None:  # or else a ReLU's state could overflow in a long padding
            state = [mx.where(valid[..., t, :], old, 0) for old in state]
        state = step(part.squeeze(-2), inputs, *state)
        steps.append(state[: 1 + call.every_c])
    results = [mx.stack(list(sequence), -2) for sequence in zip(*steps, strict=True)]
    return results if valid is None else [mx.where(valid, result, 0) for result in results]
