"""Sums, means, matrix products and the loss. They count the real elements only."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from metalrnn._tensor import arguments, broadcasting, creation, elementwise, padding, sizes, views
from metalrnn._tensor.arguments import FLOAT32, FLOAT64, INT64
from metalrnn._tensor.broadcasting import frame_of, framed
from metalrnn._tensor.core import Tensor
from metalrnn._tensor.dim import Dim, Shape
from metalrnn.backend.arrays import DType

Axis: TypeAlias = int | Sequence[int] | None


def sum(
    x: Tensor, axis: Axis = None, *, dtype: DTypeLike | None = None, keepdims: bool = False
) -> Tensor:
    """The sum over these axes, or all. Booleans and integers sum as int64. An empty sum is 0."""
    axes = arguments.axes(axis, creation.tensor(x).ndim)
    if dtype is not None:
        x = creation.astype(x, dtype, copy=False)
    return _summed(x, axes, INT64 if dtype is None and x.dtype.kind != "f" else x.dtype, keepdims)


def mean(x: Tensor, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    """The mean over these axes, or all. The mean of no elements is NaN."""
    axes = arguments.axes(axis, creation.tensor(x).ndim)
    dtype = x.dtype if x.dtype.kind == "f" else arguments.narrowed(FLOAT64, x._storage.device)
    total = _summed(x, axes, np.result_type(dtype, FLOAT32), keepdims)  # float16 would overflow
    return elementwise.computed("divide", dtype, total, _count(tuple(x._shape[i] for i in axes)))


def matmul(x1: Any, x2: Any) -> Tensor:
    """The matrix product over the last two axes, as `x1 @ x2`. The other axes broadcast."""
    if _are_plain_matrices(x1, x2):  # the general case costs several times a small product
        device, shape = x1._storage.device, (x1._shape[0], x2._shape[1])
        result = creation.empty(device, shape, shape, x1.dtype)
        device.ops.matmul(result._array, x1._array, x2._array)
        return result
    first, second = creation.together((x1, x2))
    device = first._storage.device
    if not (first.ndim and second.ndim):
        raise broadcasting.mismatch("a matrix product needs axes", first.shape, second.shape)
    a = first if first.ndim > 1 else first[None]
    b = second if second.ndim > 1 else second[:, None]
    left, right = frame_of(a), frame_of(b)
    inner = broadcasting.equal(left.part(slice(-1, None)), right.part(slice(-2, -1)))
    if inner is None:
        problem = "the inner sizes of a matrix product differ"
        raise broadcasting.mismatch(problem, first.shape, second.shape)
    batch = broadcasting.common([left.part(slice(-2)), right.part(slice(-2))])
    rows, columns = left.part(slice(-2, -1)), right.part(slice(-1, None))
    result = creation.empty(
        device, *batch.then(rows, columns), elementwise.promoted(device, (a, b))
    )
    # Both are masked: zero times NaN is NaN.
    a = framed(padding.padded_with(0, a, [a.ndim - 1]), batch.then(rows, inner))
    b = framed(padding.padded_with(0, b, [b.ndim - 2]), batch.then(inner, columns))
    device.ops.matmul(result._array, a._array, b._array)
    return result[..., slice(None) if first.ndim > 1 else 0, slice(None) if second.ndim > 1 else 0]


def binary_cross_entropy(p: Any, target: Any) -> Tensor:
    """The mean of -target * log(p) - (1 - target) * log(1 - p), each logarithm at least -100.

    A p outside 0 to 1 gives NaN.
    """
    dtype, operands = _loss_operands(p, target)
    return mean(elementwise.computed("cross_entropy", dtype, *operands))


def binary_cross_entropy_backward(p: Any, target: Any) -> Tensor:
    """The gradient of `binary_cross_entropy` by p, in the shape that p and target broadcast to."""
    dtype, operands = _loss_operands(p, target)
    frame = broadcasting.common([frame_of(x) for x in operands if isinstance(x, Tensor)])
    operands = [framed(x, frame) if isinstance(x, Tensor) else x for x in operands]
    return elementwise.computed("cross_entropy_backward", dtype, *operands, _count(frame.shape))


def _are_plain_matrices(a: Any, b: Any) -> bool:
    """Whether they can be multiplied as they are: static sizes that fit, one type, one device."""
    return (
        isinstance(a, Tensor)
        and isinstance(b, Tensor)
        and a.ndim == b.ndim == 2
        and not any(isinstance(size, Dim) for size in a._shape + b._shape)
        and a._shape[1] == b._shape[0]
        and a._storage.device is b._storage.device
        and a.dtype == b.dtype
    )


def _loss_operands(p: Any, target: Any) -> tuple[DType, list[elementwise.Prepared]]:
    """Labels of an integer type do not widen the result."""
    dtype, operands = elementwise.typed("cross_entropy", (p, target))
    floats = [x.dtype for x in operands if x.dtype.kind == "f"]
    if not floats:
        raise TypeError(f"p must hold floats, got {dtype}")
    return np.result_type(*floats), operands


def _count(shape: Shape) -> elementwise.Prepared:
    size = sizes.product(shape)
    return size._size if isinstance(size, Dim) else np.int64(size)


def _summed(x: Tensor, axes: tuple[int, ...], dtype: DType, keepdims: bool) -> Tensor:
    device, kept = x._storage.device, [axis for axis in range(x.ndim) if axis not in axes]
    source = views.permute_dims(padding.padded_with(0, x, axes), [*kept, *axes])
    result = creation.empty(device, *frame_of(source).part(slice(len(kept))), dtype)
    device.ops.sum(result._array, source._array)
    return views.expand_dims(result, axes) if keepdims else result
