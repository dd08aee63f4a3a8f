"""Runs tensor programs in NumPy. A bounded axis has only its real elements here."""

import math
from typing import Any, NamedTuple

import numpy as np

from metalrnn._tools.fuzz import schema, shapes
from metalrnn._tools.fuzz.arrays import Array
from metalrnn._tools.fuzz.case import Statement, TensorProgram
from metalrnn._tools.fuzz.operations import OPERATIONS, Operation
from metalrnn._tools.fuzz.shapes import Bounded, Refusal, Shape

_MOST_ELEMENTS = 2**25  # of all a program's results together
_OF_FLOATS = ("sigmoid", "tanh", "binary_cross_entropy")  # and their backwards
_TERM_ULPS = 8  # a sum may be off by this much of the sum of its terms' sizes


class Value(NamedTuple):
    data: Any  # an array, a Python scalar, or None after a write
    shape: Shape
    slack: Any = 0.0  # the error that each element may have besides its rounding; inf if undefined


class _NumPy:
    """NumPy, and those of metalrnn's functions that it lacks."""

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    def as_strided(self, a: Array, shape: Any, strides: Any, offset: int) -> Array:
        if a.base is not None:
            raise ValueError("as_strided must be given a whole array, not a view")
        steps = [stride * a.itemsize for stride in strides]
        view: Array = np.ndarray(shape, a.dtype, a, offset * a.itemsize, steps)
        view.flags.writeable = False  # it may overlap itself
        return view

    def take(self, a: Array, indices: Array, axis: int) -> Array:
        return np.take(a, _in_range(indices, a.shape[axis]), axis=axis)

    def index_add(self, a: Array, indices: Array, values: Any, axis: int) -> None:
        key: Any = (*[slice(None)] * axis, _in_range(indices, a.shape[axis]))
        np.add.at(a, key, values)

    def sum(self, a: Array, **options: Any) -> Any:
        return np.sum(a, dtype=a.dtype if a.dtype.kind == "f" else np.int64, **options)

    def mean(self, a: Array, **options: Any) -> Any:
        total = np.sum(a, dtype=a.dtype if a.dtype.kind == "f" else np.float64, **options)
        return total / (a.size / max(np.size(total), 1))  # np.mean warns of an empty axis

    def sigmoid(self, a: Array) -> Any:
        return 1 / (1 + np.exp(-a))

    def sigmoid_backward(self, grad: Array, y: Array) -> Any:
        return grad * y * (1 - y)

    def tanh_backward(self, grad: Array, y: Array) -> Any:
        return grad * (1 - y * y)

    def binary_cross_entropy(self, p: Array, target: Array) -> Any:
        logs = [np.maximum(np.log(q), -100) for q in (p, 1 - p)]  # clamped as in torch
        return self.mean(np.asarray(-target * logs[0] - (1 - target) * logs[1]))

    def binary_cross_entropy_backward(self, p: Array, target: Array) -> Any:
        slope = (p - target) / np.maximum(p * (1 - p), 1e-12)
        return np.where((p >= 0) & (p <= 1), slope / np.size(slope), np.nan)


_NUMPY = _NumPy()


class Interpreter:
    """The values of a program so far, by step."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self._elements = 0

    @np.errstate(all="ignore")
    def run(self, step: Statement) -> Value:
        operation, given = OPERATIONS[step.op], [self.values[n] for n in step.inputs]
        inputs = [value.data for value in given]
        if step.op.startswith(_OF_FLOATS) and any(data.dtype.kind != "f" for data in inputs):
            raise TypeError(f"{step.op} takes floats")
        shape = operation.shape(*(value.shape for value in given), **step.options)
        if step.op in ("nonzero", "select"):
            bound = math.prod(map(shapes.capacity, given[-1].shape))
            shape = (Bounded(len(self.values), bound, int(np.count_nonzero(inputs[-1]))), *shape)
        self._count(shape, step)

        result = operation.call(_NUMPY, *inputs, **step.options)
        if operation.effect == "write":
            value = Value(
                None, (), np.where(_is_extreme(inputs[0]), np.inf, 0) if operation.rounds else 0
            )
        elif operation.effect == "view" or step.op == "scalar":
            value = Value(result, shape)
        else:
            value = _with_slack(step, operation, inputs, np.array(result, order="C"), shape)
        self.values.append(value)
        return value

    def _count(self, shape: Shape, step: Statement) -> None:
        size = math.prod(filter(None, map(shapes.capacity, shape)))
        depth = shapes.capacity(self.values[step.inputs[0]].shape[-1]) if step.op == "matmul" else 0
        self._elements += size + size * depth // 64
        if size > schema.MAX_ELEMENTS or self._elements > _MOST_ELEMENTS or len(shape) > 8:
            raise ValueError(f"a result of shape {tuple(map(shapes.capacity, shape))} is too large")


def values(program: TensorProgram) -> list[Value]:
    """Each step's result, up to one that must raise. `schema.Invalid` if a step is ill formed."""
    interpreter = Interpreter()
    for number, step in enumerate(program.steps):
        try:
            interpreter.run(step)
        except Refusal:
            break
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            raise schema.Invalid(f"steps[{number}] cannot be run: {error}") from None
    return interpreter.values


def _with_slack(
    step: Statement, operation: Operation, inputs: list[Any], result: Array, shape: Shape
) -> Value:
    if step.op == "astype" and inputs[0].dtype.kind == "f" and result.dtype.kind in "iu":
        fits = np.trunc(inputs[0].astype(np.float64)) == result
        return Value(result, shape, np.where(fits, 0, np.inf))
    if not operation.rounds or result.dtype.kind != "f":
        return Value(result, shape)

    wide = [np.asarray(data, np.float64) for data in inputs]
    exact = np.array(operation.call(_NUMPY, *wide, **step.options), result.dtype, order="C")
    if operation.rounds == "terms":
        sizes = operation.call(_NUMPY, *map(np.abs, wide), **step.options)
        epsilon = max(np.finfo(result.dtype).eps, np.finfo(np.float32).eps)
        slack = _TERM_ULPS * float(epsilon) * sizes
        return Value(exact, shape, np.where(_is_extreme(sizes.astype(result.dtype)), np.inf, slack))
    # Fast math promises nothing about infinities, but a NaN must stay one.
    undefined = _is_extreme(exact)
    if exact.shape == np.broadcast_shapes(*(data.shape for data in wide)):
        has_nan = sum(map(np.isnan, wide)) > 0
        undefined = (undefined | (sum(map(np.isinf, wide)) > 0)) & ~(has_nan & np.isnan(exact))
    slack = 0.0
    if step.op == "tanh_backward":  # 1 - y * y cancels, and a large gradient shows its rounding
        precision = np.finfo(np.promote_types(result.dtype, np.float32)).eps
        slack = np.nan_to_num(float(precision) * np.abs(wide[0]) * wide[1] ** 2)
    return Value(exact, shape, np.where(undefined, np.inf, slack))


def _is_extreme(data: Array) -> Any:
    """Where floats are NaN, infinite or within a rounding of it."""
    if data.dtype.kind != "f":
        return False
    return ~(np.abs(data.astype(np.float64)) < min(float(np.finfo(data.dtype).max) / 2, 1e37))


def _in_range(indices: Array, size: int) -> Array:
    """Refuse indices out of range. NumPy does so only if the result has elements."""
    if indices.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, got dtype {indices.dtype}")
    indices = indices.astype(np.int64)
    if ((indices < -size) | (indices >= size)).any():
        raise Refusal(IndexError)
    return indices
