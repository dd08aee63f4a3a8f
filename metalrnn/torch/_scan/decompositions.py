"""Compound operators, written with simpler ones. The recorder traces these in their place.

Each takes its operator's arguments, and gives its first result. The others serve only autograd.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Axes = list[int] | None


def _count(x: Tensor, dim: Axes) -> int:
    return math.prod(x.shape[axis] for axis in dim) if dim else x.numel()


def _mean(x: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return x.sum(dim, keepdim, dtype=dtype) * (1 / _count(x, dim))


def _var(x: Tensor, dim: Axes = None, *, correction: Any = None, keepdim: bool = False) -> Tensor:
    centred = x - _mean(x, dim, True)
    freedom = _count(x, dim) - (1 if correction is None else correction)
    return (centred * centred).sum(dim, keepdim) / max(freedom, 0)


def _var_mean(x: Tensor, dim: Axes = None, **options: Any) -> tuple[Tensor, Tensor]:
    return _var(x, dim, **options), _mean(x, dim, options.get("keepdim", False))


def _std_mean(x: Tensor, dim: Axes = None, **options: Any) -> tuple[Tensor, Tensor]:
    variance, mean = _var_mean(x, dim, **options)
    return _root(variance, 2), mean


def _root(x: Tensor, degree: float) -> Tensor:
    """As in torch's norms, its gradient at zero is zero."""
    return torch.where(x == 0, 0, torch.where(x == 0, 1, x) ** (1 / degree))


def _norm(x: Tensor, p: float = 2, dim: Axes = None, keepdim: bool = False, **_: Any) -> Tensor:
    if math.isinf(p):
        return (torch.amax if p > 0 else torch.amin)(x.abs(), dim or (), keepdim)
    if p == 0:
        return (x != 0).to(x.dtype).sum(dim, keepdim)
    return _root(((x if p == 2 else x.abs()) ** p).sum(dim, keepdim), p)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """Torch's own clamps the norms in place, unseen by autograd, so it cannot be recorded."""

    def unit(x: Tensor) -> Tensor:
        norm: Tensor = torch.linalg.vector_norm(x, 2, dim, True)
        return x / (norm + (norm.clamp_min(eps) - norm).detach())

    first, second = map(unit, torch.broadcast_tensors(x1, x2))
    return (first * second).sum(dim)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _by_channel(x: Tensor, vector: Tensor | None) -> Any:
    return vector if vector is None else vector.view(-1, *[1] * (x.dim() - 2))


def _inverse_rms(x: Tensor, shape: Sequence[int], eps: float) -> Tensor:
    return (_mean(x * x, [*range(-len(shape), 0)], True) + eps).rsqrt()


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> Tensor:
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None else eps
    return _affine(x * _inverse_rms(x, shape, eps), weight, None)


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Tensor:
    """The variance has no slope in the mean. So the mean takes its gradient through a term that is
    zero, and the two sums of the backward pass do not have to wait for each other.
    """
    mean = _mean(x, [*range(-len(shape), 0)], True)
    centred = x - mean.detach()
    scale = _inverse_rms(centred, shape, eps)
    return _affine(centred * scale + (mean.detach() - mean) * scale.detach(), weight, bias)


def _group_norm(x: Tensor, weight: Any, bias: Any, *sizes: Any) -> Tensor:
    rows, channels, each, groups, eps = sizes
    grouped = x.reshape(rows, groups, channels // groups * each)
    normal = _layer_norm(grouped, grouped.shape[-1:], None, None, eps).reshape(x.shape)
    return _affine(normal, _by_channel(x, weight), _by_channel(x, bias))


def _batch_norm(x: Tensor, *rest: Any) -> Tensor:
    """With its running statistics. The recorder has refused any other use."""
    weight, bias, mean, variance = (_by_channel(x, vector) for vector in rest[:4])
    return _affine((x - mean) * (variance + rest[-1]).rsqrt(), weight, bias)


def _logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    top = x.detach().amax(dim, True)
    result = (x - top).exp().sum(dim, True).log() + top
    return result if keepdim else result.squeeze(tuple(dim))


def _softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    powers = (x - x.detach().amax(dim, True)).exp()
    return powers / powers.sum(dim, True)


def _log_softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    shifted = x - x.detach().amax(dim, True)
    return shifted - shifted.exp().sum(dim, True).log()


def _argmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The first of the largest values, or the first NaN."""
    if dim is None:
        return NotImplemented
    is_largest = (x == x.amax(dim, True)) | x.isnan()
    return torch.where(is_largest, _positions(x, dim), x.shape[dim]).amin(dim, keepdim)


def _positions(x: Tensor, dim: int) -> Tensor:
    return torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (~dim % x.dim()))


def _max(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Along an axis, the whole gradient goes to one of the values that tie."""
    if dim is None:
        return x.amax()
    index = _argmax(x.detach(), dim, True)
    value = torch.where(_positions(x, dim) == index, x, 0).sum(dim, keepdim).to(x.dtype)
    return value, index if keepdim else index.squeeze(dim)


def _min(x: Tensor, *along: Any) -> Any:
    if not along:
        return x.amin()
    value, index = _max(_mirrored(x), *along)
    return _mirrored(value), index


def _mirrored(x: Tensor) -> Tensor:
    """The largest value becomes the smallest."""
    return ~x if x.dtype is torch.bool else -x


def _count_true(x: Tensor, dim: int | Axes = None, keepdim: bool = False) -> Tensor:
    return x.bool().sum(dim, keepdim)


def _nan_to_num(x: Tensor, nan: Any = None, high: Any = None, low: Any = None) -> Tensor:
    if not x.is_floating_point():
        return x
    most = torch.finfo(x.dtype).max
    x = torch.where(x.isnan(), nan or 0, x)
    x = torch.where(x == math.inf, most if high is None else high, x)
    return torch.where(x == -math.inf, -most if low is None else low, x)


def _triangle(part: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def kept(x: Tensor, diagonal: int = 0) -> Tensor:
        return torch.where(part(x.new_ones(x.shape[-2:], dtype=torch.bool), diagonal), x, 0)

    return kept


def _trilinear(a: Tensor, weight: Tensor, b: Tensor, *axes: Any) -> Any:
    """`bilinear`, which is what torch uses it for."""
    if [*map(list, axes[:4])] != [[1, 3], [0], [1, 2], [2, 3]]:
        return NotImplemented
    return (a[:, :, None] * b[:, None]).flatten(1) @ weight.flatten(1).T


def _times_matrix(x: Tensor, dim: int, change: Callable[[Tensor], Tensor]) -> Tensor:
    """A linear map along an axis, given by what it does to the rows of the identity."""
    matrix = change(torch.eye(x.shape[dim], dtype=x.dtype, device=x.device))
    return (x.movedim(dim, -1) @ matrix).movedim(-1, dim)


def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return _times_matrix(x, dim, lambda eye: eye[:, index.reshape(-1)])


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    return _index_select(x, *given[0]) if len(given) == given[0][1].dim() == 1 else NotImplemented


def _pad(x: Tensor, pads: Sequence[int], value: float = 0) -> Tensor:
    for dim, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True)):
        x = x.transpose(-1 - dim, -1)
        left, right = (x.new_full((*x.shape[:-1], max(n, 0)), value) for n in (before, after))
        kept = x[..., max(-before, 0) : x.shape[-1] - max(-after, 0)]
        x = torch.cat([left, kept, right], -1).transpose(-1 - dim, -1)
    return x


def _plus(product: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def added(term: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
        result = product(a, b) if alpha == 1 else product(a, b) * alpha
        return result.add(term, alpha=beta) if beta else result

    return added


def _glu(x: Tensor, dim: int = -1) -> Tensor:
    value, gate = x.chunk(2, dim)
    return value * gate.sigmoid()


def _lstm_cell(a: Tensor, u: Tensor, c: Tensor, *biases: Any) -> tuple[Tensor, Tensor]:
    bias_a, bias_u = biases or (None, None)
    i, f, g, o = (_affine(a, None, bias_a) + _affine(u, None, bias_u)).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def _gru_cell(a: Tensor, u: Tensor, h: Tensor, *biases: Any) -> Tensor:
    bias_a, bias_u = biases or (None, None)
    a_r, a_z, a_n = _affine(a, None, bias_a).chunk(3, 1)
    u_r, u_z, u_n = _affine(u, None, bias_u).chunk(3, 1)
    n = (a_n + (a_r + u_r).sigmoid() * u_n).tanh()
    return n + (a_z + u_z).sigmoid() * (h - n)


# For values that depend on the state. NotImplemented leaves the operator as it is.
IN_THE_LOOP: dict[str, Callable[..., Any]] = {
    "mean": _mean,
    "var": _var,
    "std": lambda *args, **options: _root(_var(*args, **options), 2),
    "var_mean": _var_mean,
    "std_mean": _std_mean,
    "linalg_vector_norm": _norm,
    "amin": lambda x, *args: _mirrored(_mirrored(x).amax(*args)),
    "max": _max,
    "min": _min,
    "argmax": _argmax,
    "argmin": lambda x, *along: _argmax(_mirrored(x), *along),
    "any": lambda *args: _count_true(*args) > 0,
    "all": lambda x, *along: _count_true(x == 0, *along) == 0,
    "nan_to_num": _nan_to_num,
    "tril": _triangle(torch.tril),
    "triu": _triangle(torch.triu),
    "_trilinear": _trilinear,
    "native_layer_norm": _layer_norm,
    "_fused_rms_norm": _rms_norm,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "cudnn_batch_norm": _batch_norm,
    "logsumexp": _logsumexp,
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "cumsum": lambda x, dim, **_: _times_matrix(x, dim, lambda eye: eye.cumsum(1)),
    "index_select": _index_select,
    "index": _index,
    "constant_pad_nd": _pad,
    "mv": lambda a, v: (a @ v[:, None]).squeeze(1),
    "dot": lambda a, b: (a * b).sum(),
    "addmm": _plus(torch.mm),
    "addmv": _plus(torch.mv),
    "baddbmm": _plus(torch.bmm),
    "glu": _glu,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
}


def _index_put(x: Tensor, indices: Sequence[Any], new: Tensor, accumulate: bool = False) -> Any:
    """x[mask] = number."""
    mask = indices[0]
    if len(indices) > 1 or mask is None or mask.dtype is not torch.bool or new.numel() != 1:
        return NotImplemented
    new = new.reshape(()).to(x.device)
    mask = mask.reshape(*mask.shape, *[1] * (x.dim() - mask.dim()))
    return torch.where(mask, x + new if accumulate else new, x)


# For all values. They do not depend on what they overwrite.
ANYWHERE: dict[str, Callable[..., Any]] = {
    "copy": lambda x, new, *_: new.to(x.device, x.dtype).expand(x.shape),
    "fill": lambda x, new: (
        new.to(x.device, x.dtype).expand(x.shape)
        if torch.is_tensor(new)
        else torch.full_like(x, new)
    ),
    "zero": torch.zeros_like,
    "index_put": _index_put,
}
