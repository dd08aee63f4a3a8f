"""Sends a call down the shortest route that serves it, and differentiates it.

The dispatcher costs more than a small LSTM, so only tracers and transforms get the operators.
Eager calls go to the engine: through a plain `autograd.Function`, or directly.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _get_tracing_state, _len_torch_dispatch_stack
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from metalrnn.torch import _engine, _operators
from metalrnn.torch._call import FIRST_WEIGHT, Inputs, Options, result_count

_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})


class Passes(Protocol):
    """What autograd needs of an `_engine.Plan`."""

    options: Options

    def forward(self, inputs: Inputs, keep: bool) -> tuple[list[Tensor], list[Tensor]]: ...

    def backward(
        self, inputs: Inputs, kept: Sequence[Tensor], grads: Inputs, needed: Sequence[bool]
    ) -> list[Tensor]: ...


def run(options: Options, inputs: Inputs) -> Sequence[Tensor]:
    """Those of y, h and c that the module has. The floats in `inputs` are of one type."""
    x, keep = inputs[0], wants_gradient(inputs)
    if _is_watched(inputs) or x.is_meta:
        return _run_operator(options, inputs, keep)[: result_count(options)]
    plan = _engine.plan(options, x.dtype, x.device)
    # Forward-mode AD must reach the Function, to be refused rather than ignored.
    if keep or forward_ad._current_level >= 0:
        return _Eager.apply(plan, *inputs)  # type: ignore[no-any-return, no-untyped-call]
    return plan.forward(inputs, False)[0]


def is_eager(inputs: Inputs) -> bool:
    """Whether a call needs no operator."""
    return not (_is_watched(inputs) or inputs[0].is_meta)


def wants_gradient(inputs: Inputs) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)


def _is_watched(tensors: Inputs) -> bool:
    """Whether some tracer, transform or tensor subclass needs to see an operator."""
    return bool(
        is_compiling()
        or not _PLAIN.issuperset(map(type, tensors))
        or get_eval_frame_callback()  # after a graph break, Dynamo would trace into the engine
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _get_tracing_state()
    )


def _run_operator(options: Options, inputs: Inputs, keep: bool) -> Sequence[Tensor]:
    if is_compiling():
        return _operators.forward(options, inputs, keep)
    if _are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return _Transformable.apply(options, keep, *inputs)  # type: ignore[no-any-return, no-untyped-call]
    # torch.jit.trace demands the same graph with gradients and without.
    return _operators.forward(options, inputs, keep and not _get_tracing_state())


def _remember(ctx: Any, options: Options, inputs: Inputs, kept: Sequence[Tensor]) -> None:
    ctx.options, ctx.input_count = options, len(inputs)
    ctx.set_materialize_grads(False)  # kernels take None for zero, and skip the reads
    ctx.save_for_backward(*inputs, *kept)


def _remember_outputs(ctx: Any, options: Options, inputs: Inputs, outputs: Sequence[Any]) -> None:
    kept = outputs[result_count(options) :]
    ctx.mark_non_differentiable(*kept)
    _remember(ctx, options, inputs, kept)


def _gradients(ctx: Any, grads: Inputs, needed: Sequence[bool], eager: bool) -> list[Tensor | None]:
    """A gradient or None for each input."""
    saved, options = ctx.saved_tensors, ctx.options
    inputs, kept = saved[: ctx.input_count], saved[ctx.input_count :]
    grads = [None if grad is None else _in_memory(grad) for grad in grads[: result_count(options)]]
    if eager and not torch.is_grad_enabled() and not _is_watched(grads):
        found = ctx.plan.backward(inputs, kept, grads, needed)
    else:
        arguments = options, tuple(needed), *saved, *grads
        found = _FirstDerivative.apply(*arguments)  # type: ignore[no-untyped-call]
    remaining = iter(found)
    return [next(remaining) if need else None for need in needed]


def _in_memory(grad: Tensor) -> Tensor | None:
    """Autograd has two kinds of gradient with no array behind them: lazy zeros and sparse ones."""
    if grad._is_zerotensor():
        return None
    if not is_compiling() and is_legacy_batchedtensor(grad):
        raise NotImplementedError(
            "metalrnn's recurrent modules do not take is_grads_batched=True or vectorize=True: "
            "use torch.func.jacrev or torch.func.vmap"
        )
    return grad.to_dense() if grad.is_sparse else grad


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError("metalrnn's recurrent modules have no forward-mode derivative")


class _Eager(_Differentiable):
    @staticmethod
    def forward(ctx: Any, plan: Passes, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        results, kept = plan.forward(inputs, True)
        ctx.plan = plan
        _remember(ctx, plan.options, inputs, kept)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, grads, ctx.needs_input_grad[1:], eager=True)


# record(passes, *inputs) is `_Eager.apply`, less its Python, which serves only `torch.func`.
record: Callable[..., Sequence[Tensor]] = vars(torch._C._FunctionBase)["apply"].__get__(
    None, _Eager
)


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
        return None, None, *_gradients(ctx, grads, ctx.needs_input_grad[2:], eager=False)


class _FirstDerivative(_Differentiable):
    """The backward operator. `create_graph=True` works until its result is differentiated."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        options, needed, *tensors = arguments
        start, end = len(needed), len(tensors) - result_count(options)
        parts = tensors[:start], tensors[start:end], tensors[end:]
        return tuple(_operators.backward(options, *parts, needed))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        raise NotImplementedError(
            "metalrnn's recurrent modules have no second derivative (double backward): "
            "keep torch.nn's module for a gradient penalty or a Hessian"
        )


def _operator_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    options, tensors, _ = _operators.unpack(inputs)
    _remember_outputs(ctx, options, tensors, output)


def _operator_backward(ctx: Any, grads: Inputs) -> tuple[Any, ...]:
    needs = ctx.needs_input_grad
    found = _gradients(ctx, grads, [*needs[:FIRST_WEIGHT], *needs[FIRST_WEIGHT]], eager=False)
    return *found[:FIRST_WEIGHT], found[FIRST_WEIGHT:], *[None] * (len(needs) - FIRST_WEIGHT - 1)


_operators.rnn.register_autograd(_operator_backward, setup_context=_operator_context)
