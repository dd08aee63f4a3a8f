"""Sends a call to the engine, directly or through the operators, and differentiates it.

The dispatcher costs more than a small LSTM, so a call that is known to be plain eager code on plain
tensors does without it. Every other call takes the operators, which any mode or tracer can see.
"""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function

from metalrnn.backend.program import FIRST_WEIGHT, LENGTHS
from metalrnn.torch import _derivatives, _equations, _internals, _onnx, _operators
from metalrnn.torch._call import Inputs, Options, result_count, widened
from metalrnn.torch._engine import Engine, engine
from metalrnn.torch._storages import NoMemoryError

_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})
_ANY_TENSOR = (torch.empty(0, device="cpu"),)


def run(options: Options, inputs: Inputs) -> Sequence[Tensor]:
    """Those of y, h and c that the module has. The floats in `inputs` are of one type."""
    x = inputs[0]
    keep = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)
    if not is_compiling() and is_plain(inputs) and not x.is_meta:
        own = engine(options, x.dtype, x.device)
        try:
            results: Sequence[Tensor]
            results = _eager(own, *inputs) if keep else own.forward(own.prepared(inputs), False)
            return results
        except NoMemoryError:  # perhaps a wrapper, which the dispatcher knows how to open
            pass
    if not is_compiling() and _equations.is_a_cells_step(options, inputs):
        return _equations.run(options, widened(inputs))
    if _onnx.is_exporting():
        return _onnx.run(options, widened(inputs))
    # The compiler and torch.jit.trace take the operator's own derivative. The trace must be the
    # same with gradients and without.
    if is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        outputs = _operators.forward(options, inputs, keep and is_compiling())
    else:
        outputs = _Transformable.apply(options, keep, *inputs)  # type: ignore[no-untyped-call]
    return outputs[: result_count(options)]


def is_plain(tensors: Iterable[Tensor | None]) -> bool:
    """Whether no mode, tracer, transform or tensor subclass needs to see an operator."""
    return (
        _PLAIN.issuperset(map(type, tensors))
        and _internals.is_plain_eager()
        and not has_torch_function(_ANY_TENSOR)  # true under a function mode
    )


def _remember(ctx: Any, options: Options, inputs: Inputs, kept: Sequence[Tensor]) -> None:
    ctx.options = options
    ctx.set_materialize_grads(False)  # kernels take None for zero, and skip the reads
    ctx.save_for_backward(*inputs, *kept)


def _remember_outputs(ctx: Any, options: Options, inputs: Inputs, outputs: Sequence[Any]) -> None:
    kept = outputs[result_count(options) :]
    ctx.mark_non_differentiable(*kept)
    if inputs[LENGTHS] is not None:  # the caller may refill them before the backward pass
        inputs = *inputs[:LENGTHS], inputs[LENGTHS].clone(), *inputs[LENGTHS + 1 :]
    _remember(ctx, options, inputs, kept)


def _gradients(
    ctx: Any, grads: Inputs, needed: Sequence[bool], own: Engine | None = None
) -> list[Tensor | None]:
    """A gradient or None for each input. `own` ran the forward pass, if no operator did."""
    saved, options, found = ctx.saved_tensors, ctx.options, None
    grads = [None if grad is None else _in_memory(grad) for grad in grads[: result_count(options)]]
    inputs, kept = saved[: len(needed)], saved[len(needed) :]
    if not is_compiling() and any(map(_internals.is_legacy_batched, grads)):
        found = _derivatives.first(options, inputs, grads, needed)  # no operator can take these
    elif own and not torch.is_grad_enabled() and not is_compiling() and is_plain((*saved, *grads)):
        with contextlib.suppress(NoMemoryError):
            found = own.backward(inputs, kept, grads, needed)
    if found is None:
        found = _FirstDerivative.apply(options, tuple(needed), *saved, *grads)  # type: ignore[no-untyped-call]
    return _spread(found, needed)


def _spread(found: Iterable[Tensor], needed: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(found)
    return [next(remaining) if need else None for need in needed]


def _in_memory(grad: Tensor) -> Tensor | None:
    """Autograd has two kinds of gradient with no array behind them: lazy zeros and sparse ones."""
    return grad.to_dense() if grad.is_sparse else _internals.without_lazy_zeros(grad)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(
            "metalrnn's recurrent modules have no forward-mode derivative: use reverse mode, such "
            "as torch.func.jacrev, or work inside `with metalrnn.torch.reverted(model):`"
        )


class _Eager(_Differentiable):
    @staticmethod
    def forward(ctx: Any, own: Engine, *given: Tensor | None) -> tuple[Tensor, ...]:
        inputs = own.prepared(given)
        outputs = own.forward(inputs, True)
        ctx.engine = own
        _remember(ctx, own.options, inputs, outputs[own.results :])
        return tuple(outputs[: own.results])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, grads, ctx.needs_input_grad[1:], ctx.engine)


_eager = _internals.quick_apply(_Eager)


class _Transformable(_Differentiable):
    """The operator with its derivative, in the form that `torch.func` asks for."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        options, keep, *inputs = arguments
        return tuple(_operators.forward(options, inputs, keep))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        _remember_outputs(ctx, inputs[0], inputs[2:], output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *_gradients(ctx, grads, ctx.needs_input_grad[2:])


class _FirstDerivative(_Differentiable):
    """The backward operator. Only differentiating its result runs plain torch operations."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        options, needed, *tensors = arguments
        start, end = len(needed), len(tensors) - result_count(options)
        parts = tensors[:start], tensors[start:end], tensors[end:]
        return tuple(_operators.backward(options, *parts, needed))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.options, ctx.needed, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors[: len(ctx.needed)], *tensors[-result_count(ctx.options) :])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        # What the forward pass kept is a function of the inputs, so their gradients cover it.
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        count, results = len(ctx.needed), result_count(ctx.options)
        wanted = *needs[:count], *needs[-results:]
        inputs, grads = saved[:count], saved[count:]
        found = _derivatives.second(ctx.options, inputs, grads, ctx.needed, cotangents, wanted)
        spread = _spread(found, wanted)
        return None, None, *spread[:count], *[None] * (len(needs) - len(saved)), *spread[count:]


def _operator_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    options, tensors, _ = _operators.unpack(inputs)
    _remember_outputs(ctx, options, tensors, output)


def _operator_backward(ctx: Any, grads: Inputs) -> tuple[Any, ...]:
    needs = ctx.needs_input_grad
    found = _gradients(ctx, grads, [*needs[:FIRST_WEIGHT], *needs[FIRST_WEIGHT]])
    return *found[:FIRST_WEIGHT], found[FIRST_WEIGHT:], *[None] * (len(needs) - FIRST_WEIGHT - 1)


_operators.rnn.register_autograd(_operator_backward, setup_context=_operator_context)
