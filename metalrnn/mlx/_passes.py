"""A call's two passes on the kernels: from its arrays to a program's, and back."""

import functools
import math
from typing import Any

import mlx.core as mx
import numpy as np

from metalrnn.backend.arrays import DType
from metalrnn.backend.program import FIRST_WEIGHT, Mode
from metalrnn.backend.spec import LayerSpec, NetworkSpec
from metalrnn.mlx._call import BOUNDARIES, STATES, Call, Inputs
from metalrnn.mlx._routes import Operand, Route

_HOST_TYPES: dict[mx.Dtype, DType] = {
    mx.float32: np.dtype(np.float32),
    mx.float64: np.dtype(np.float64),
}


def forward(route: Route, call: Call, inputs: Inputs) -> list[mx.array]:
    """The call's results. In training the saved activations follow them."""
    x = inputs["x"]
    mode: Mode = "training" if call.training else "inference"
    y, *rest = route.run(_network(call, inputs), mode, _operands(call, inputs), ())
    rest = rest[call.cell.states :]  # the final state is among the results already
    saved = [_result(rest.pop(), None, x.dtype)] if call.training else []
    return [_result(r, (*x.shape[:-1], r.shape[-1]), x.dtype) for r in (y, *rest)] + saved


def backward(
    route: Route, call: Call, inputs: Inputs, saved: mx.array, cotangents: list[mx.array]
) -> Inputs:
    """The gradient of every input that is a float."""
    network, operands = _network(call, inputs), _operands(call, inputs)
    names = [name for name in ("x", *STATES) if name in inputs]
    wanted = [name in inputs for name in ("x", *STATES)]
    wanted += [number >= FIRST_WEIGHT for number in range(len(wanted), len(operands))]
    for suffix in call.suffixes:
        names += [name + suffix for name in ("Wx", "Wh", "b", "bhn")[: 4 if "b" in inputs else 2]]
    grad_y, *grad_c = [(g, (math.prod(g.shape[:-2]), *g.shape[-2:])) for g in cotangents]
    operands += [(saved, saved.shape), grad_y, *[None] * call.cell.states, *grad_c]
    gradients = {}
    for name, array in zip(
        names, route.run(network, "backward", operands, (*wanted,)), strict=True
    ):
        if name in inputs:
            given = inputs[name]
            array = array[-given.size :] if name.startswith("bhn") else array
            gradients[name] = _result(array, given.shape, inputs["x"].dtype).astype(given.dtype)
    return gradients


def _network(call: Call, inputs: Inputs) -> NetworkSpec:
    x, H = inputs["x"], inputs["Wh"].shape[1]
    sizes = x.shape[-1], H, 0, call.directions
    layer = LayerSpec(call.cell, *sizes, "b" in inputs, _HOST_TYPES[x.dtype])
    return NetworkSpec(layer, every_c=call.every_c)


def _operands(call: Call, inputs: Inputs) -> list[Operand]:
    """In the order of `backend.program`, up to the last weight."""
    *batch, T, I = inputs["x"].shape
    B, state = math.prod(batch), (call.directions, math.prod(batch), inputs["Wh"].shape[1])
    shapes = zip(("x", *STATES, *BOUNDARIES), [(B, T, I), state, state, (B,), (B, T)], strict=True)
    operands = [(inputs[name], shape) if name in inputs else None for name, shape in shapes]
    weights = []
    for suffix in call.suffixes:
        weights += [inputs["Wx" + suffix], inputs["Wh" + suffix]]
        if (b := inputs.get("b" + suffix)) is not None:
            weights += [b, _recurrent_bias(b, inputs.get("bhn" + suffix))]
    return [*operands, None, *((weight, weight.shape) for weight in weights)]


def _recurrent_bias(b: mx.array, bhn: mx.array | None) -> mx.array:
    """Torch's `bias_hh`. MLX has it in `b`, but for the share of a GRU's last gate."""
    if bhn is None:
        return _zeros(b.size, b.dtype)
    return mx.concatenate([_zeros(b.size - bhn.size, b.dtype), bhn])


@functools.lru_cache(64)
def _zeros(size: int, dtype: mx.Dtype) -> mx.array:
    """Made from host data, so that it needs no launch and belongs to no thread's stream."""
    return mx.array([0.0] * size, dtype)


def _result(array: Any, shape: tuple[int, ...] | None, dtype: mx.Dtype) -> mx.array:
    array = array if shape is None else array.reshape(shape)
    return array if isinstance(array, mx.array) else mx.array(array, dtype)
