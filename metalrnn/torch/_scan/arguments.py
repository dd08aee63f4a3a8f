"""Checks what users pass to a `Scan`, and brings it into the form that the loop takes."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from metalrnn import _checks
from metalrnn.torch import _arguments, _indices, _internals
from metalrnn.torch._binders import Binder, check_float_type
from metalrnn.torch._call import is_transformed
from metalrnn.torch._scan.trace import Forms, Tensors, described, is_nest, loop_dtype
from metalrnn.torch._scan.values import leaves


def tensors_of(forms: Forms, parameters: list[Tensor], batch_first: bool) -> Tensors:
    for name, given in ("x", forms.x), ("state", forms.state):
        if not is_nest(given):
            raise TypeError(f"{name} must be a tensor or a tuple of them, got {described(given)}")
    x, state, constants = ([*leaves(own, Tensor)] for own in forms[2:])
    if any(part.dim() < 2 or part.shape[:2] != x[0].shape[:2] for part in x):
        axes = "(B, T, ...)" if batch_first else "(T, B, ...)"
        raise ValueError(f"x must be {axes}, with one T and one B, got {described(forms.x)}")
    x = [part.transpose(0, 1) for part in x] if batch_first else x
    B = x[0].shape[1]
    if any(part.shape[:1] != (B,) or 0 in part.shape[1:] for part in state):
        raise ValueError(
            f"state must be ({B}, N), with x's B and N >= 1, got {described(forms.state)}"
        )
    tensors = Tensors(x, state, constants, parameters)
    _refuse_stand_ins(tensors.flat())
    for part in x + state:
        if part.device != x[0].device:
            raise RuntimeError(
                f"x and state must be on one device, got {x[0].device} and {part.device}"
            )
    return tensors


def _refuse_stand_ins(tensors: list[Tensor]) -> None:
    has_no_values = any(tensor.is_meta for tensor in tensors) or _internals.is_for_tracing(tensors)
    if has_no_values or is_transformed(tensors) or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise NotImplementedError(
            "Scan traces its cell on real tensors, so it cannot run on the meta device, or under "
            "torch.export, torch.jit.trace or torch.func's grad and vmap: call layer.cell in a "
            "Python loop there"
        )
    if any(unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError(
            "Scan has no forward-mode derivatives: call layer.cell in a Python loop for those"
        )


def in_one_type(tensors: Tensors) -> Tensors:
    """Under autocast any floats may come in. They take the parameters' type, or else float32."""
    types = [tensor.dtype for tensor in tensors.parameters if tensor.is_floating_point()]
    dtype = types[0] if types else loop_dtype(tensors.state[0].dtype)
    cast = ([t.to(dtype) if t.is_floating_point() else t for t in own] for own in tensors[:3])
    return Tensors(next(cast), next(cast), next(cast), tensors.parameters)


def check_types(tensors: Tensors, binder: Binder) -> None:
    dtype = tensors.state[0].dtype
    if not dtype.is_floating_point or any(part.dtype is not dtype for part in tensors.state):
        raise TypeError(f"state must be floats of one type, got {described(tensors.state)}")
    check_float_type(binder.device, loop_dtype(dtype))


def host_lengths(lengths: Any, T: int, B: int) -> NDArray[np.int32] | None:
    if isinstance(lengths, Tensor):
        lengths = lengths.tolist()
    return None if lengths is None else _checks.lengths(lengths, T, B)


def time_major_resets(resets: Any, x: Tensor, batch_first: bool) -> Tensor | None:
    if resets is None:
        return None
    featureless = x.new_empty((*x.shape[:2], 0))
    given = _arguments.as_resets(
        featureless.transpose(0, 1) if batch_first else featureless, resets
    )
    return _indices.move(given.T if batch_first else given, x.device)


def bounded(
    tensors: Tensors,
    lengths: NDArray[np.int32] | None,
    resets: Tensor | None,
    reverse: bool,
    binder: Binder,
) -> tuple[Tensors, Tensor | None, Tensor | None]:
    """The tensors as the loop takes them, and a `Loop`'s `lengths` and `ends`."""
    x, state, table = tensors.x, tensors.state, None
    if lengths is not None:
        home, table = x[0].device, _indices.send(torch.from_numpy(lengths), binder.tables)
        is_step = torch.arange(len(x[0]), device=home)[:, None] < _indices.move(table, home)
        # Hoisted calls see the padding too. A real step in its place keeps their gradients finite.
        x = [_where(is_step, part, part[0, int(lengths.argmax())].detach()) for part in x]
        resets = None if resets is None else resets & is_step
    ends = None
    if resets is not None:  # a reset at t cuts between t - 1 and t, whichever way time runs
        never = torch.zeros_like(resets[:1])
        ends = torch.cat([never, resets[1:]] if reverse else [resets[1:], never])
        state = state if reverse else [_where(~resets[0], part, 0) for part in state]
    return tensors._replace(x=x, state=state), table, ends


def _where(keep: Tensor, tensor: Tensor, other: Tensor | float) -> Tensor:
    """`keep` has the tensor's first axes."""
    return torch.where(keep[..., *[None] * (tensor.dim() - keep.dim())], tensor, other)
