"""Checks a call's arguments, and brings x and the states to one batch shape and one type."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from metalrnn import _checks
from metalrnn._layers.conventions import CONVENTIONS
from metalrnn.mlx._call import STATES, WEIGHTS, Call, Inputs
from metalrnn.mlx._tracing import Traced, on_host

_FLOATS = (mx.float32, mx.float16, mx.bfloat16, mx.float64)


def floats(
    call: Call, x: Any, weights: Sequence[Sequence[Any]], states: Sequence[Sequence[Any]]
) -> tuple[Inputs, mx.Dtype]:
    """All inputs but the boundaries, and the type of the results, which is that of `mlx.nn`'s.

    `weights` has each direction's parameters in MLX's order, and `states` has each direction's
    hidden state, and then each one's cell state.
    """
    _check_array("x", x)
    inputs = _weights(call, weights)
    I, H = inputs["Wx"].shape[1], inputs["Wh"].shape[1]
    if x.ndim < 2 or x.shape[-1] != I or x.shape[-2] == 0:
        raise ValueError(f"x must have shape (..., steps, {I}) with a step or more; got {x.shape}")
    given = [(n, s) for n, pair in zip(STATES, states, strict=False) for s in pair if s is not None]
    batch = x.shape[:-2]
    for name, state in given:
        _check_array(name, state)
        if state.shape != (*batch, H):
            batch = _common_batch(name, state.shape, batch, H)

    types = {array.dtype for array in (x, *inputs.values(), *(state for _, state in given))}
    result_type = types.pop() if len(types) == 1 else mx.result_type(*types)
    dtype = mx.float64 if result_type == mx.float64 else mx.float32
    inputs["x"] = _as(x, (*batch, *x.shape[-2:]), dtype)
    for name, pair in zip(STATES, states, strict=False):
        if any(state is not None for state in pair):
            parts = [_as(mx.array(0) if s is None else s, (*batch, H), dtype) for s in pair]
            inputs[name] = parts[0] if len(parts) == 1 else mx.stack(parts)
    return inputs, result_type


def boundaries(x: mx.array, lengths: Any, resets: Any, may_read: bool) -> Inputs:
    """Lengths that are an array of MLX have their values checked only if we `may_read` them."""
    inputs, batch, T = {}, x.shape[:-2], x.shape[-2]
    if lengths is not None:
        if not isinstance(lengths, mx.array):
            lengths = _checks.array("lengths", lengths, "iu", "integers")
        elif not mx.issubdtype(lengths.dtype, mx.integer):
            raise TypeError(f"lengths must be an array of integers, got dtype {lengths.dtype}")
        if batch or lengths.size != 1:
            _checks.shape("lengths", lengths.shape, batch, "the input's without its last two axes")
        if may_read and isinstance(lengths, mx.array):
            with contextlib.suppress(Traced):
                (lengths,) = on_host([lengths])
        if isinstance(lengths, np.ndarray):
            lengths = mx.array(_checks.lengths(lengths.ravel(), T, math.prod(batch)))
        elif lengths.dtype != mx.int32:
            lengths = mx.clip(lengths.astype(mx.int64), 0, T).astype(mx.int32)
        inputs["lengths"] = lengths.reshape(batch)
    if resets is not None:
        if not isinstance(resets, mx.array):
            resets = mx.array(np.ascontiguousarray(_checks.resets(resets, x.shape[:-1])))
        if resets.dtype != mx.bool_:
            raise TypeError(f"resets must be an array of booleans, got dtype {resets.dtype}")
        _checks.shape("resets", resets.shape, x.shape[:-1], "the input's without its last axis")
        inputs["resets"] = resets
    return inputs


def _weights(call: Call, directions: Sequence[Sequence[Any]]) -> Inputs:
    """If there is any bias, then each one that is missing is zeros."""
    names, G = CONVENTIONS[call.cell].mlx_names, call.cell.gates
    for name, matrix in zip(names[:2], directions[0], strict=False):
        _check_array(name, matrix)
        if matrix.ndim != 2:
            raise ValueError(f"{name} must have two axes, got shape {matrix.shape}")
    Wx, Wh, *_ = directions[0]
    I, H = Wx.shape[1], Wh.shape[1]
    has_bias = any(bias is not None for weights in directions for bias in weights[2:])
    shapes = [(G * H, I), (G * H, H), (G * H,), (H,)][: None if has_bias else 2]
    inputs = {}
    for suffix, weights in zip(call.suffixes, directions, strict=True):
        for key, name, weight, shape in zip(WEIGHTS, names, weights, shapes, strict=False):
            weight = mx.zeros(shape, Wx.dtype) if weight is None and len(shape) == 1 else weight
            name = f"the backward layer's {name}" if suffix else name
            _check_array(name, weight)
            if weight.dtype not in _FLOATS:
                raise TypeError(f"{name} must be an array of floats, got dtype {weight.dtype}")
            if weight.shape != shape:
                _checks.shape(name, weight.shape, shape, f"for {I} inputs and {H} hidden units")
            inputs[key + suffix] = weight
    return inputs


def _check_array(name: str, value: Any) -> None:
    if not isinstance(value, mx.array):
        raise TypeError(f"{name} must be an mlx.core.array, got {type(value).__name__}")
    if value.dtype == mx.complex64:
        raise TypeError(f"{name} must be an array of real numbers, got dtype {value.dtype}")


def _common_batch(
    name: str, shape: tuple[int, ...], batch: tuple[int, ...], H: int
) -> tuple[int, ...]:
    """As in `mlx.nn`, a state's batch axes are broadcast against those of x."""
    pairs = zip(shape[-2::-1], batch[::-1], strict=False)
    if shape[-1:] != (H,) or not all(a == b or 1 in (a, b) for a, b in pairs):
        raise ValueError(f"{name} must have shape {(*batch, H)}, or broadcast with it; got {shape}")
    return np.broadcast_shapes(shape[:-1], batch)


def _as(array: mx.array, shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    array = array if array.dtype == dtype else array.astype(dtype)
    return array if array.shape == shape else mx.broadcast_to(array, shape)
