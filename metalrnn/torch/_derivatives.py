"""The derivatives that the kernels lack, found by running a call again in plain torch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from metalrnn.torch import _equations
from metalrnn.torch._call import Inputs, Options, is_transformed, widened


def first(options: Options, inputs: Inputs, grads: Inputs, needed: Sequence[bool]) -> list[Tensor]:
    """What the backward operator gives: the gradients of the `needed` inputs."""
    return _vjp(lambda values: _equations.run(options, widened(values)), inputs, grads, needed)


def second(
    options: Options,
    inputs: Inputs,
    grads: Inputs,
    needed: Sequence[bool],
    cotangents: Inputs,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The gradients of the `wanted` among (*inputs, *grads), from those of `first`'s results."""

    def backward(values: Inputs) -> list[Tensor]:
        return first(options, values[: len(inputs)], values[len(inputs) :], needed)

    return _vjp(backward, (*inputs, *grads), cotangents, wanted)


def _vjp(
    function: Callable[[Inputs], Sequence[Tensor]],
    arguments: Inputs,
    cotangents: Inputs,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The gradients of the `wanted` arguments. A cotangent that is None is zero."""
    primals = [argument for argument, want in zip(arguments, wanted, strict=True) if want]
    given = [cotangent for cotangent in cotangents if cotangent is not None]
    if not given:
        return list(map(torch.zeros_like, primals))

    def of_primals(*values: Tensor) -> list[Tensor]:
        remaining = iter(values)
        results = function(
            [next(remaining) if want else a for a, want in zip(arguments, wanted, strict=True)]
        )
        return [
            r for r, cotangent in zip(results, cotangents, strict=True) if cotangent is not None
        ]

    with torch.autocast(primals[0].device.type, enabled=False):
        # Neither way serves all: `torch.func.vjp` refuses saved-tensor hooks, and
        # `torch.autograd.grad` does not see through the transforms of `torch.func`.
        if is_transformed((*arguments, *given)):
            return list(torch.func.vjp(of_primals, *primals)[1](given))
        return _by_autograd(of_primals, primals, given)


def _by_autograd(
    function: Callable[..., list[Tensor]], primals: list[Tensor], cotangents: list[Tensor]
) -> list[Tensor]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # An alias of each gives partial derivatives, even if one was computed from another.
        aliases = [
            p.view_as(p) if p.requires_grad else p.detach().requires_grad_() for p in primals
        ]
        pairs = zip(function(*aliases), cotangents, strict=True)
        live = [(result, cotangent) for result, cotangent in pairs if result.requires_grad]
    if not live:
        return list(map(torch.zeros_like, primals))
    results, grads = zip(*live, strict=True)
    found = torch.autograd.grad(
        results, aliases, grads, create_graph=create_graph, allow_unused=True
    )
    return [torch.zeros_like(p) if g is None else g for p, g in zip(primals, found, strict=True)]
