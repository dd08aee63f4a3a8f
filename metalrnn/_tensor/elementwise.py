"""Elementwise operations, with NumPy's broadcasting and type promotion."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from metalrnn._tensor import arguments, broadcasting, creation
from metalrnn._tensor.arguments import BOOL, FLOAT32, FLOAT64, INT64
from metalrnn._tensor.broadcasting import frame_of, framed
from metalrnn._tensor.core import Tensor
from metalrnn._tensor.dim import Dim
from metalrnn.backend.arrays import DType
from metalrnn.backend.ops import Operation
from metalrnn.backend.protocol import Device

_COMPARISONS = ("less", "less_equal", "equal", "not_equal")
_BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor")
_ACTIVATIONS = ("sigmoid", "tanh", "sigmoid_backward", "tanh_backward")
_WEAK = (Dim, *creation.SCALARS)  # operands that take on the type of the result

Prepared = Tensor | np.generic


def where(condition: Any, x1: Any, x2: Any) -> Tensor:
    """x1 where the condition holds, and x2 elsewhere. A NaN that is not chosen stays out."""
    device = creation.common_device((condition, x1, x2))
    flags = creation.astype(creation.on(device, condition, BOOL), BOOL, copy=False)
    _, *choices = creation.together((flags, x1, x2), _WEAK)
    dtype = promoted(device, choices)
    operands = [
        creation.astype(x, dtype, copy=False) if isinstance(x, Tensor) else x
        for x in _prepared(choices, dtype)
    ]
    return computed("where", dtype, flags, *operands)


def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + exp(-x))."""
    return apply("sigmoid", x)


def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return apply("tanh", x)


def sigmoid_backward(grad: Any, y: Any) -> Tensor:
    """The gradient of x, from that of y = sigmoid(x)."""
    return apply("sigmoid_backward", grad, y)


def tanh_backward(grad: Any, y: Any) -> Tensor:
    """The gradient of x, from that of y = tanh(x)."""
    return apply("tanh_backward", grad, y)


def negative(x: Tensor) -> Tensor:
    if x.dtype == BOOL:
        raise TypeError("booleans cannot be negated: use ~")
    return computed("multiply", x.dtype, x, np.int8(-1))


def invert(x: Tensor) -> Tensor:
    if x.dtype.kind == "f":
        raise TypeError(f"~ takes booleans or integers, got {x.dtype}")
    return computed("bitwise_xor", x.dtype, x, np.int8(1 if x.dtype == BOOL else -1))


def apply(operation: Operation, *values: Any) -> Tensor:
    dtype, operands = typed(operation, values)
    return computed(operation, dtype, *operands)


def typed(operation: Operation, values: Sequence[Any]) -> tuple[DType, list[Prepared]]:
    """The type of the result, and the operands as tensors and NumPy scalars."""
    device, given = creation.common_device(values), creation.together(values, _WEAK)
    dtype = promoted(device, given)
    if operation in _COMPARISONS:  # in int64, since a scalar may not fit a tensor's integer type
        return BOOL, _prepared(given, dtype if dtype.kind == "f" else INT64)
    if operation in _BITWISE and dtype.kind == "f":
        raise TypeError(f"&, | and ^ take booleans or integers, got {dtype}")
    if operation == "subtract" and dtype == BOOL:
        raise TypeError("booleans cannot be subtracted: use ^, or & with ~")
    if operation == "divide" and dtype.kind != "f":
        dtype = arguments.narrowed(FLOAT64, device)
    if operation in _ACTIVATIONS:
        dtype = arguments.narrowed(np.result_type(dtype, np.float16), device)
    return dtype, _prepared(given, dtype)


def computed(operation: Operation, dtype: DType, *operands: Prepared) -> Tensor:
    """A new tensor of `dtype` from one launch on operands that broadcast."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    device, frame = tensors[0]._storage.device, broadcasting.common([*map(frame_of, tensors)])
    result = creation.empty(device, *frame, dtype)
    arrays = [framed(x, frame)._array if isinstance(x, Tensor) else x for x in operands]
    device.ops.elementwise(operation, result._array, *arrays)
    return result


def promoted(device: Device, values: Sequence[Any]) -> DType:
    """Python's numbers, and `Dim`s, adapt to the other operands."""
    kinds = [0 if isinstance(x, Dim) else getattr(x, "dtype", x) for x in values]
    dtype = np.result_type(*kinds)
    if dtype.kind == "f" and not any(isinstance(kind, np.dtype) for kind in kinds):
        return FLOAT32
    return arguments.narrowed(dtype, device)


def _prepared(values: Sequence[Any], dtype: DType) -> list[Prepared]:
    sized = (x._size if isinstance(x, Dim) else x for x in values)
    return [x if isinstance(x, Tensor) else arguments.scalar(x, dtype) for x in sized]
