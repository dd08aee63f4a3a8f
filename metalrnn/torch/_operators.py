"""The two passes as `torch.library` operators, for everything that traces or transforms a model."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from metalrnn.backend.axes import steps_and_rows
from metalrnn.backend.network import saved_shapes
from metalrnn.backend.program import FIRST_WEIGHT
from metalrnn.torch._call import (
    Inputs,
    Options,
    batch_size,
    check_alike,
    check_shapes,
    state_shapes,
)
from metalrnn.torch._engine import engine

# Raise it when a device's `saved_width` changes. It stands in the graph, so that code which was
# compiled and cached for other widths is not reused. 0 in its place means that nothing is kept.
SAVED_FORMAT = 2

_INPUTS = (
    "Tensor x, Tensor? h, Tensor? c, Tensor? lengths, Tensor? resets, Tensor? seed, "
    "Tensor[] weights"
)
_OPTIONS = (
    "str cell, int input_size, int hidden_size, int proj_size, int num_layers, int directions, "
    "bool bias, str axes, float dropout, str? backend, bool recompute=False"
)


def forward(options: Options, inputs: Inputs, keep: bool) -> list[Tensor]:
    """The module's results, followed by what was kept for `backward`."""
    tensors = *inputs[:FIRST_WEIGHT], list(inputs[FIRST_WEIGHT:])
    return list(torch.ops.metalrnn.rnn.default(*tensors, SAVED_FORMAT if keep else 0, *options))


def backward(
    options: Options, inputs: Inputs, kept: Inputs, grads: Inputs, needed: Sequence[bool]
) -> list[Tensor]:
    """The gradients of the `needed` inputs."""
    tensors = *inputs[:FIRST_WEIGHT], list(inputs[FIRST_WEIGHT:]), list(kept), list(grads)
    return list(torch.ops.metalrnn.rnn_backward.default(*tensors, list(needed), *options))


def unpack(arguments: Sequence[Any]) -> tuple[Options, list[Any], Sequence[Any]]:
    """An operator's arguments as the options, the flat inputs, and whatever lies between them."""
    # The cell's name is the first option. The dispatcher leaves out a last one at its default.
    split = next(index for index, value in enumerate(arguments) if isinstance(value, str))
    inputs = [*arguments[:FIRST_WEIGHT], *arguments[FIRST_WEIGHT]]
    return Options(*arguments[split:]), inputs, arguments[FIRST_WEIGHT + 1 : split]


@torch.library.custom_op(
    "metalrnn::rnn",
    mutates_args=(),
    schema=f"({_INPUTS}, int saved_format, {_OPTIONS}) -> Tensor[]",
)
def rnn(*arguments: Any) -> list[Tensor]:
    options, inputs, (saved_format,) = unpack(arguments)
    own = engine(options, inputs[0].dtype, inputs[0].device)
    return own.forward(own.prepared(inputs), saved_format > 0)


@torch.library.custom_op(
    "metalrnn::rnn_backward",
    mutates_args=(),
    schema=f"({_INPUTS}, Tensor[] kept, Tensor?[] grads, bool[] needed, {_OPTIONS}) -> Tensor[]",
)
def rnn_backward(*arguments: Any) -> list[Tensor]:
    options, inputs, rest = unpack(arguments)
    return engine(options, inputs[0].dtype, inputs[0].device).backward(inputs, *rest)


def _new_sequence(options: Options, x: Tensor, features: int) -> Tensor:
    """A tensor with x's leading axes, laid out as the kernels write it: time-major."""
    if options.axes == "BTF":
        return x.new_empty((x.shape[1], x.shape[0], features)).transpose(0, 1)
    return x.new_empty((*x.shape[:-1], features))


@rnn.register_fake
def _rnn_fake(*arguments: Any) -> list[Tensor]:
    options, inputs, (saved_format,) = unpack(arguments)
    check_shapes(options, inputs)
    x = inputs[0]
    # One meta tensor among real ones brings a call here too, and its results would be garbage.
    check_alike(inputs, x.dtype, x.device)
    if not x.is_meta and any(t is not None and t.is_meta for t in inputs):
        raise RuntimeError(f"lengths and resets must have values for an input at {x.device}")
    features = options.directions * (options.proj_size or options.hidden_size)
    B = batch_size(options, inputs)
    shapes = state_shapes(options, B)
    if saved_format:
        own = engine(options, x.dtype, x.device)
        stored = steps_and_rows(options.axes, x.shape)
        shapes += saved_shapes(own.device, own.network, *stored, B if options.recompute else None)
    y = [_new_sequence(options, x, features)] if "T" in options.axes else []
    return y + [x.new_empty(shape) for shape in shapes]


@rnn_backward.register_fake
def _rnn_backward_fake(*arguments: Any) -> list[Tensor]:
    options, (x, *others), (_, _, (need_x, *needed)) = unpack(arguments)
    grad_x = [_new_sequence(options, x, options.input_size)] if need_x else []
    return grad_x + [x.new_empty(t.shape) for t, need in zip(others, needed, strict=True) if need]


def _one_by_one(operator: Callable[..., list[Tensor]]) -> Callable[..., Any]:
    """A `vmap` rule that calls the operator once for each sample."""

    def sample(value: Any, axis: Any, at: int) -> Any:
        if isinstance(axis, list):
            return [sample(*pair, at) for pair in zip(value, axis, strict=True)]
        return value if axis is None else value.select(axis, at)

    def rule(info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[list[Tensor], list[int]]:
        calls = [operator(*sample(arguments, list(axes), i)) for i in range(info.batch_size)]
        stacked = [torch.stack(outputs) for outputs in zip(*calls, strict=True)]
        return stacked, [0] * len(stacked)

    return rule


rnn.register_vmap(_one_by_one(rnn))
rnn_backward.register_vmap(_one_by_one(rnn_backward))
