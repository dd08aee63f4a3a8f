"""Checks of the shapes, axes, types and scalars that the tensor functions take."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metalrnn import _checks
from metalrnn._tensor.dim import Dim, Shape
from metalrnn.backend.arrays import DTYPES, DType
from metalrnn.backend.protocol import Device

BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


class NumberOutOfRange(OverflowError, ValueError):
    """An integer does not fit its type. NumPy raises OverflowError, and our checks ValueError."""


def integer(name: str, value: Any) -> int:
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} takes integers, got {value!r}")


def items(value: Any) -> tuple[Any, ...]:
    """A sequence's items, or else the value alone."""
    is_sequence = isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0
    return tuple(value) if is_sequence else (value,)


def shape(value: Any, lowest: int = 0) -> Shape:
    sizes = tuple(n if isinstance(n, Dim) else integer("shape", n) for n in items(value))
    if any(isinstance(n, int) and n < lowest for n in sizes):
        raise ValueError(f"shape cannot have a negative size, got {sizes}")
    return sizes


def axis(value: Any, ndim: int) -> int:
    """An axis counted from the front. NumPy's error is both a ValueError and an IndexError."""
    number = integer("axis", value)
    if not -ndim <= number < ndim:
        raise np.exceptions.AxisError(number, ndim)
    return number % ndim


def axes(value: Any, ndim: int) -> tuple[int, ...]:
    """One axis or several. None is all."""
    result = tuple(range(ndim) if value is None else (axis(item, ndim) for item in items(value)))
    if len(set(result)) < len(result):
        raise ValueError(f"axes cannot repeat, got {value}")
    return result


def dtype(value: Any) -> DType:
    result: DType = np.dtype(value).newbyteorder("=")
    if value is None or result not in DTYPES:
        names = ", ".join(map(str, DTYPES))
        raise TypeError(f"dtype must be one of {names}; got {result if value else value}")
    return DTYPES[DTYPES.index(result)]


def narrowed(wanted: DType, device: Device) -> DType:
    """An inferred type as the device can hold it: float64 becomes float32 on a GPU."""
    if wanted in device.dtypes:
        return wanted
    return FLOAT32 if wanted == FLOAT64 else dtype(wanted)


def host_array(value: Any, wanted: DType | None = None) -> NDArray[Any]:
    """Host data as an array. Python's numbers become `wanted`; without it, floats are float32."""
    _checks.unmasked("an array", value)
    array = np.asarray(value)
    is_huge_integer = array.dtype == object and all(isinstance(n, int) for n in array.flat)
    if array.dtype.kind not in "biuf" and not is_huge_integer:
        got = f"dtype {array.dtype}" if hasattr(value, "dtype") else repr(value)[:60]
        raise TypeError(f"expected real numbers or booleans, got {got}")
    if hasattr(value, "dtype") and not is_huge_integer:
        return array
    if wanted is None:
        wanted = {"b": BOOL, "f": FLOAT32}.get(array.dtype.kind, INT64)
    try:
        return np.asarray(value, wanted)
    except OverflowError as error:
        raise NumberOutOfRange(f"a number does not fit {wanted}: {error}") from None


def scalar(value: Any, wanted: DType) -> Any:
    """A number as a NumPy scalar of that type."""
    if wanted.kind == "f" and isinstance(value, float):
        return wanted.type(value)
    return host_array(value, wanted).astype(wanted)[()]
