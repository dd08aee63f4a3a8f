"""Computes all that does not depend on the state: once for all steps, under torch's own autograd.

A tensor for a value of the level STEP has one more axis than the value, in front: time.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from metalrnn.backend.traced.graph import post_order
from metalrnn.torch._scan.refusals import refusal
from metalrnn.torch._scan.values import Call, Level, Value, leaves, needed_for

Known = dict[Value, Tensor]
Runner = Callable[[Call, Known], Any]

# They treat each index of their first axes alike, if no other argument has a time axis.
_BY_ROW = {"native_layer_norm": 0, "_fused_rms_norm": 0, "embedding": 1}


class Replay:
    """The calls that some values need, beyond those that are `given`."""

    def __init__(self, wanted: Iterable[Value], given: Iterable[Value] = ()) -> None:
        known = set(given)
        values = post_order(wanted, lambda value: [] if value in known else _sources(value))
        self._constants = {value: value.constant for value in values if value.constant is not None}
        self.calls = list({v.call: None for v in values if v.call and v not in known})
        self._runners = [_runner(call) for call in self.calls]

    def run(self, known: Known) -> Known:
        known |= self._constants
        for call, runner in zip(self.calls, self._runners, strict=True):
            result = runner(call, known)
            if isinstance(result, Tensor):
                known[call.outputs[0]] = result
            else:
                known.update(zip(call.outputs, leaves(result, Tensor), strict=True))
        return known


def _sources(value: Value) -> list[Value]:
    is_custom = value.call and value.call.name == "custom"
    return value.sources() + (_captured(value.call) if value.call and is_custom else [])


def _runner(call: Call) -> Runner:
    if call.name == "custom":
        return _CustomRunner(call)
    by_step = [value for value in call.inputs if value.level is Level.STEP]
    if not by_step:
        return _as_it_is
    if call.name in _BY_ROW and by_step == [call.args[_BY_ROW[call.name]]]:
        return _as_it_is
    if call.name in ("mm", "addmm") and by_step == [call.args[-2]]:
        has_rows = call.name == "addmm" and call.args[0].shape[:-1] not in ((), (1,))
        return _by_vmap if has_rows else _product
    is_pointwise = torch.Tag.pointwise in getattr(call.op, "tags", ())
    return _pointwise if is_pointwise or call.name in ("detach", "_to_copy", "add") else _by_vmap


def _as_it_is(call: Call, known: Known) -> Any:
    return call.run(known.__getitem__)


def _product(call: Call, known: Known) -> Tensor:
    left = known[call.args[-2]]
    flat = call.run(lambda v: left.flatten(0, 1) if v.level is Level.STEP else known[v])
    return flat.view(len(left), *call.outputs[0].shape)  # type: ignore[no-any-return]


def _pointwise(call: Call, known: Known) -> Any:
    def aligned(value: Value) -> Tensor:
        missing = len(call.outputs[0].shape) - len(value.shape)
        has_time = value.level is Level.STEP
        return known[value][:, *[None] * missing] if has_time and missing else known[value]

    return call.run(aligned)


def _by_vmap(call: Call, known: Known) -> Any:
    by_step = [value for value in call.inputs if value.level is Level.STEP]

    def one_step(*tensors: Tensor) -> list[Tensor]:
        own = dict(zip(by_step, tensors, strict=True))
        return [
            *leaves(call.run(lambda value: own[value] if value in own else known[value]), Tensor)
        ]

    return torch.vmap(one_step)(*[known[value] for value in by_step])


def _captured(call: Call) -> list[Value]:
    """What a custom function's backward uses, and can be computed before it has a gradient."""
    later, captured = set(call.op.incoming), []
    gradients = [value for value in call.op.gradients if value]
    for value in needed_for(gradients):
        if not later.isdisjoint(value.sources()):
            later.add(value)
            captured += value.sources()
    found = [value for value in dict.fromkeys(captured + gradients) if value not in later]
    if any(value.level > call.outputs[0].level for value in found):
        raise refusal("a custom backward", "it uses more of the step than its forward", call.line)
    return found


class _CustomRunner:
    def __init__(self, call: Call) -> None:
        self.call, self.captured = call, _captured(call)
        gradients = [value for value in call.op.gradients if value]
        self.backward = Replay(gradients, self.captured)

    def __call__(self, call: Call, known: Known) -> Any:
        tensors = [known[value] for value in call.inputs + self.captured]
        return _Custom.apply(self, *tensors)  # type: ignore[no-untyped-call]


class _Custom(torch.autograd.Function):
    """A custom function again: its recorded forward's results, with its recorded backward."""

    @staticmethod
    def forward(ctx: Any, runner: _CustomRunner, *tensors: Tensor) -> tuple[Tensor, ...]:
        call, ctx.runner = runner.call, runner
        ctx.save_for_backward(*tensors[len(call.inputs) :])
        pairs = zip(call.inputs, tensors, strict=False)
        ctx.time = next((t.shape[:1] for value, t in pairs if value.level is Level.STEP), ())
        pairs = zip(call.outputs, tensors, strict=False)
        return tuple(t.expand((*ctx.time, *value.shape)).clone() for value, t in pairs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        runner, call = ctx.runner, ctx.runner.call
        given = zip(call.op.incoming + runner.captured, grads + ctx.saved_tensors, strict=True)
        known = runner.backward.run(dict(given))
        # Autograd adds up the steps for an input that has no time axis.
        found = [g and known[g].expand((*ctx.time, *g.shape)) for g in call.op.gradients]
        return None, *[None] * len(grads), *found, *[None] * len(runner.captured)
