"""Runs a trace: the hoisted calls in torch, the loop on a device, and both under autograd."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from metalrnn.backend.program import Mode
from metalrnn.backend.traced.program import ScanSpec
from metalrnn.torch._binders import FLOATS, Binder, Pass
from metalrnn.torch._scan.hoisting import Known
from metalrnn.torch._scan.rows import Operand
from metalrnn.torch._scan.trace import Tensors, Trace
from metalrnn.torch._scan.values import Level, Value, leaves


class Loop(NamedTuple):
    """A call, less its differentiable tensors."""

    trace: Trace
    binder: Binder
    reverse: bool = False
    lengths: Tensor | None = None  # (B,) int32, where the binder wants its tables
    ends: Tensor | None = None  # (T, B): whether the state that a step leaves is reset

    def launch(self, mode: Mode, visible: int, tensors: Sequence[Tensor | None]) -> list[Tensor]:
        dtype = self.trace.dtype
        spec = ScanSpec(self.trace.cell, self.reverse, FLOATS[dtype])
        return self.binder.run(Pass(spec, mode, "TBF", 0.0, (), dtype, visible), tensors)


def run(loop: Loop, tensors: Tensors) -> tuple[list[Tensor], list[Tensor]]:
    """Each output for all steps, and each part of the final state."""
    trace, (T, B) = loop.trace, tensors.x[0].shape[:2]
    known = trace.hoisted.run(dict(zip(trace.inputs.flat(), tensors.flat(), strict=True)))
    inputs = [part if part.dim() == 2 else part.reshape(B, -1) for part in tensors.state]
    inputs += [by_row(operand, known, B) for operand in trace.steps + trace.fixed]
    inputs += [known[matrix] for own in trace.matrices for matrix in own]
    inputs = [
        tensor if tensor.dtype is trace.dtype else tensor.to(trace.dtype) for tensor in inputs
    ]
    if trace.gradients:
        y, final = _Scan.apply(loop, T, *inputs)  # type: ignore[no-untyped-call]
    else:
        y, final = loop.launch("inference", 2, _arrays(loop, T, inputs))
    return _apart(y, trace.y), _apart(final, trace.state)


def by_row(operand: Operand, known: Known, B: int) -> Tensor:
    """(T, B, N) for a step's operand. (B, N) for a fixed one, or (N,) if the rows share it."""
    value, inner = operand
    tensor = known[value]
    if not inner:
        return tensor if tensor.dim() == 1 else tensor.reshape(-1)
    if value.shape == (B, inner):
        return tensor
    time = tensor.shape[: value.level is Level.STEP]
    return tensor.reshape(*time, -1, B, inner).transpose(-3, -2).reshape(*time, B, -1)


def _apart(whole: Tensor, form: Any) -> list[Tensor]:
    """Tensors that share no memory, from their features side by side."""
    values = [*leaves(form, Value)]
    widths = [value.size // value.shape[0] for value in values]
    parts = torch.ops.aten.split_with_sizes_copy(whole, widths, -1) if values[1:] else [whole]
    return [*map(_like, parts, values)]


def _like(part: Tensor, value: Value) -> Tensor:
    part = part if len(value.shape) == 2 else part.reshape(*part.shape[:-1], *value.shape[1:])
    return part if part.dtype is value.dtype else part.to(value.dtype)


def _side_by_side(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts), -1) if parts[1:] else parts[0]


def _dense(array: Tensor) -> Tensor:
    return array if array.stride(-1) == 1 else array.contiguous()


def _arrays(loop: Loop, T: int, inputs: Sequence[Tensor]) -> list[Tensor | None]:
    """The inputs of a forward program: a `ScanArrays`, and then the matrices."""
    trace, remaining = loop.trace, iter(inputs)
    counts = map(len, [trace.inputs.state, trace.steps, trace.fixed, *trace.matrices])
    state, steps, fixed, *matrices = ([*islice(remaining, count)] for count in counts)
    B = len(state[0])
    if any(operand.inner for operand in trace.fixed):
        fixed = [part.expand(B, -1) for part in fixed]
    ends = trace.zero.expand(T, B, 1) if loop.ends is None else loop.ends[..., None].to(trace.dtype)
    return [
        loop.lengths,
        ends,
        _dense(_side_by_side(steps)) if steps else None,
        _dense(_side_by_side(fixed)).expand(T, B, -1) if fixed else None,
        _side_by_side(state),
        None,
        None,
        *map(_side_by_side, matrices),
    ]


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loop: Loop, T: int, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        lengths, ends, steps, fixed, _, _, _, *matrices = arrays = _arrays(loop, T, inputs)
        y, final, saved = loop.launch("training", 2, arrays)
        code = loop.trace.cell.backward
        assert code
        ctx.loop = loop
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(
            lengths, ends, steps if code.reach("steps") else None, fixed, saved, *matrices
        )
        return y, final

    @staticmethod
    def backward(ctx: Any, grad_y: Any, grad_final: Any) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "Scan has no second derivatives, so create_graph=True cannot pass through it: "
                "call layer.cell in a Python loop for that"
            )
        loop, trace, places = ctx.loop, ctx.loop.trace, ctx.loop.trace.gradients
        lengths, ends, steps, fixed, saved, *matrices = ctx.saved_tensors
        (T, B, _), code = saved.shape, trace.cell.backward
        if grad_y is None:
            grad_y = saved.new_zeros(trace.cell.y).expand(T, B, -1)
        if grad_final is None:
            grad_final = trace.zero.expand(B, code.state)
        arrays = lengths, ends, steps, fixed, grad_final, saved, _dense(grad_y), *matrices
        grads, final = loop.launch("backward", 0, arrays)

        widths = [value.size // value.shape[0] for value in trace.inputs.state]
        *found, totals = final.split_with_sizes([*widths, code.totals], 1)
        found += [place and grads[..., place] for place in places.steps]
        if any(places.fixed) and not any(operand.inner for operand in trace.fixed):
            totals = totals.sum(0)  # autograd would do so for each by itself
        found += [place and totals[..., place] for place in places.fixed]
        with torch.autocast(grads.device.type, enabled=False):
            for own, matrix, place in zip(trace.matrices, matrices, places.products, strict=True):
                found += _matrix_gradients(own, matrix, saved, grads, place)
        return None, None, *found


def _matrix_gradients(
    parts: list[Value], matrix: Tensor, saved: Tensor, grads: Tensor, place: Any
) -> Sequence[Tensor | None]:
    """One product over all steps and rows. It has the layout of the matrix, which spares a copy."""
    if place is None:
        return [None] * len(parts)
    left, grad = saved.flatten(0, 1)[:, place[0]], grads.flatten(0, 1)[:, place[1]]
    whole = grad.t().mm(left).t() if matrix.stride(0) == 1 else left.t().mm(grad)
    return whole.split_with_sizes([part.shape[1] for part in parts], 1) if parts[1:] else [whole]
