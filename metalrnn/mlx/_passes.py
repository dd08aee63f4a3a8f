"""A call's two passes on the kernels: from its arrays to a program's, and back."""

import functools
import math
from typing import Any

import mlx.core as mx
import numpy as np

from metalrnn.backend.arrays import DType
from metalrnn.backend.program import FIRST_WEIGHT, Mode
from metalrnn.backend.spec import LayerSpec, NetworkSpec
from metalrnn.backend.weight_types import WeightType
from metalrnn.mlx._call import BOUNDARIES, STATES, WEIGHTS, Call, Inputs
from metalrnn.mlx._routes import Operand, Route

_HOST_TYPES: dict[mx.Dtype, DType] = {
    mx.float32: np.dtype(np.float32),
    mx.float64: np.dtype(np.float64),
}
_HALVES = {mx.float16: WeightType.FLOAT16, mx.bfloat16: WeightType.BFLOAT16}


def forward(route: Route, call: Call, inputs: Inputs) -> list[mx.array]:
    """The call's results. In training the saved activations follow them."""
    x = inputs["x"]
    mode: Mode = "training" if call.training else "inference"
    network = _network(call, inputs, narrow=x.dtype == mx.float32)
    y, *rest = route.run(network, mode, _operands(call, inputs, network.first), ())
    rest = rest[call.cell.states :]  # the final state is among the results already
    saved = [_result(rest.pop(), None, x.dtype)] if call.training else []
    return [_result(r, (*x.shape[:-1], r.shape[-1]), x.dtype) for r in (y, *rest)] + saved


def backward(
    route: Route, call: Call, inputs: Inputs, saved: mx.array, cotangents: list[mx.array]
) -> Inputs:
    """The gradient of every input that is a float."""
    network = _network(call, inputs, narrow=False)
    operands = _operands(call, inputs, network.first)
    names = [name for name in ("x", *STATES) if name in inputs]
    wanted = [name in inputs for name in ("x", *STATES)]
    wanted += [number >= FIRST_WEIGHT for number in range(len(wanted), len(operands))]
    for suffix in call.suffixes:
        names += [name + suffix for name in WEIGHTS[: 4 if "b" in inputs else 2]]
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


def _network(call: Call, inputs: Inputs, narrow: bool) -> NetworkSpec:
    types = tuple((name, array.dtype) for name, array in inputs.items())
    return _described(call, inputs["Wx"].shape[1], inputs["Wh"].shape[1], types, narrow)


@functools.lru_cache(256)
def _described(
    call: Call, I: int, H: int, types: tuple[tuple[str, mx.Dtype], ...], narrow: bool
) -> NetworkSpec:
    """If `narrow`, the matrices are read as they are if they share a type. So are the biases."""

    def stored_type(names: tuple[str, ...]) -> WeightType:
        found = {dtype for name, dtype in types if name.startswith(names)}
        is_shared = narrow and len(found) == 1
        return _HALVES.get(found.pop(), WeightType.WIDE) if is_shared else WeightType.WIDE

    by_name, stored = dict(types), (stored_type(WEIGHTS[:2]), stored_type(WEIGHTS[2:]))
    sizes = I, H, 0, call.directions
    layer = LayerSpec(call.cell, *sizes, "b" in by_name, _HOST_TYPES[by_name["x"]], *stored)
    return NetworkSpec(layer, every_c=call.every_c)


def _operands(call: Call, inputs: Inputs, layer: LayerSpec) -> list[Operand]:
    """In the order of `backend.program`, up to the last weight."""
    *batch, T, I = inputs["x"].shape
    B, state = math.prod(batch), (call.directions, math.prod(batch), inputs["Wh"].shape[1])
    shapes = zip(("x", *STATES, *BOUNDARIES), [(B, T, I), state, state, (B,), (B, T)], strict=True)
    operands = [(inputs[name], shape) if name in inputs else None for name, shape in shapes]

    def stored(name: str, kind: WeightType) -> Any:
        weight = inputs.get(name)
        return weight if kind or weight is None else weight.astype(inputs["x"].dtype)

    weights = []
    for suffix in call.suffixes:
        weights += [stored(name + suffix, layer.matrix_type) for name in WEIGHTS[:2]]
        b, bhn = (stored(name + suffix, layer.other_type) for name in WEIGHTS[2:])
        weights += [] if b is None else [b, _recurrent_bias(b, bhn)]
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
