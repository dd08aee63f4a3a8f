"""Finds the trace that holds for a call. A new one is made and checked first."""

import contextlib
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from metalrnn.backend import events
from metalrnn.torch import _internals
from metalrnn.torch._binders import Binder
from metalrnn.torch._scan.check import check
from metalrnn.torch._scan.fused import Loop
from metalrnn.torch._scan.survey import Survey
from metalrnn.torch._scan.trace import Forms, Tensors, Trace, record, trace
from metalrnn.torch._scan.values import Value, replaced

MAX_TRACES = 256

# The oldest first. A key describes its cell in full, so equal cells share their traces.
_cache: OrderedDict[Hashable, Trace] = OrderedDict()


def find(forms: Forms, survey: Survey, tensors: Tensors, binder: Binder) -> Trace:
    has_gradients, training = torch.is_grad_enabled(), _is_training(tensors)
    call = (
        (binder, has_gradients, training, torch.get_default_dtype(), _internals.has_global_hooks()),
        (_structure(forms.x), _structure(forms.state), tensors.state[0].dtype),
        *((t.shape[1:], t.dtype, t.requires_grad) for t in tensors.x),
        *(t.shape for t in tensors.state),
        *((t.shape, t.dtype, t.device, t.requires_grad) for t in tensors.constants),
    )
    found = _cache.get((survey.key(), call))
    if found is None:
        with _by_itself():
            found = trace(forms, tensors, training)
            check(forms, Loop(found, binder), tensors)
        _cache[forms.survey().key(), call] = found  # tracing may have left variables out of it
        if len(_cache) > MAX_TRACES:
            _cache.popitem(last=False)
    return found


def without_steps(forms: Forms, tensors: Tensors) -> tuple[Any, Any]:
    """Outputs of zeros, and the state as it came. One step on a made-up x gives their shapes."""
    with _by_itself():
        step = [x.new_zeros((1, *x.shape[1:]), requires_grad=x.requires_grad) for x in tensors.x]
        _, y, _ = record(forms, tensors._replace(x=step), _is_training(tensors))
    # Through this, every input gets a gradient of zeros.
    zero = torch.cat([t.reshape(-1)[:0].to(tensors.state[0]) for t in tensors.flat()]).sum()

    def zeros(value: Value) -> Tensor:
        return zero.expand(len(tensors.x[0]), *value.shape).to(value.dtype, copy=True)

    parts = iter(tensors.state)
    return replaced(y, Value, zeros), replaced(forms.state, Tensor, lambda _: next(parts) + zero)


def _is_training(tensors: Tensors) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors.flat())


def _structure(nest: Any) -> Hashable:
    return (type(nest), *map(_structure, nest)) if isinstance(nest, tuple | list) else None


@contextlib.contextmanager
def _by_itself() -> Iterator[None]:
    """Our own runs of a cell stay out of the caller's checkpoint, inference mode and profile."""
    has_gradients = torch.is_grad_enabled()
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(has_gradients),
        saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        events.uncounted(),
    ):
        yield
