"""Tells `FlopCounterMode` our operators' work. As for torch's own, it is that of the products."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from metalrnn.backend.axes import steps_and_rows
from metalrnn.backend.program import FIRST_WEIGHT, LENGTHS, X
from metalrnn.torch import _operators
from metalrnn.torch._call import Inputs, Options, weights_by_layer


def _tokens(options: Options, inputs: Inputs) -> int:
    """The steps that the rows take. A tracer's lengths have no values, so padding counts there."""
    lengths = inputs[LENGTHS]
    if type(lengths) is Tensor and not lengths.is_meta:
        return int(lengths.sum())
    T, B = steps_and_rows(options.axes, inputs[X].shape)
    return T * B  # type: ignore[no-any-return]


@register_flop_formula(torch.ops.metalrnn.rnn, get_raw=True)
def _forward(*arguments: Any, **_: Any) -> int:
    options, inputs, _rest = _operators.unpack(arguments)
    elements: int = sum(weight.numel() for weight in inputs[FIRST_WEIGHT:] if weight.dim() == 2)
    return 2 * _tokens(options, inputs) * elements


@register_flop_formula(torch.ops.metalrnn.rnn_backward, get_raw=True)
def _backward(*arguments: Any, **_: Any) -> int:
    """A matrix takes one product for its own gradient, and one for that of what it multiplies.

    With `recompute` it takes its forward product again too.
    """
    options, inputs, (_kept, _grads, needed) = _operators.unpack(arguments)
    elements, input_needs_one, state_needs_one = 0, needed[X], any(needed[X + 1 : LENGTHS])
    layers = zip(weights_by_layer(options, inputs), weights_by_layer(options, needed), strict=True)
    for directions, needs in layers:
        runs = input_needs_one or state_needs_one or any(any(own.values()) for own in needs)
        for weights, own in zip(directions, needs, strict=True):
            for field, weight in weights.items():
                if weight.dim() == 2:
                    passes_on = input_needs_one if field == "weight_ih" else runs
                    elements += weight.numel() * (
                        own[field] + passes_on + (runs and options.recompute)
                    )
        input_needs_one = runs
    return 2 * _tokens(options, inputs) * elements
