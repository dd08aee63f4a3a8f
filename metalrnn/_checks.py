"""Checks of single arguments. Each error names the argument, what came and what was expected."""

import numbers
import secrets
import sys
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metalrnn.backend.arrays import DType
from metalrnn.backend.weight_types import WeightType

# Their arrays convert to NumPy in silence while a gradient is being taken. Torch's and JAX's raise.
_DIFFERENTIATING = ("mlx", "tensorflow")
_NUMBERS = frozenset({bool, int, float})


def integer(name: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {_kind(value)}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high:,}, got {value}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {_kind(value)}")
    return bool(value)


def probability(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number from 0 to 1, got {_kind(value)}")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {value}")
    return float(value)


def seed(value: Any) -> int:
    """The seed, or a new one for None. It comes from the system, so forked workers differ."""
    return secrets.randbits(64) if value is None else integer("seed", value, 0, 2**64 - 1)


def float_dtype(value: Any) -> DType:
    try:
        dtype: DType | None = None if value is None else np.dtype(value)
    except (TypeError, ValueError):
        dtype = None
    if dtype is None or dtype not in (np.float32, np.float64):
        raise ValueError(f"dtype must be 'float32' or 'float64', got {value!r}")
    return dtype


def weight_type(value: Any, dtype: DType) -> WeightType:
    """From `weight_dtype`, for a module that computes in `dtype`."""
    try:
        given = dtype if value is None else np.dtype(value)
    except (TypeError, ValueError):
        given = None
    if given is not None and given == dtype:
        return WeightType.WIDE
    if given is None or given not in (np.float16, np.int8):
        raise ValueError(f"weight_dtype must be None, 'float16' or 'int8', got {value!r}")
    if dtype != np.float32:
        raise ValueError(f"weight_dtype='{given}' needs dtype='float32', got dtype='{dtype}'")
    return WeightType[given.name.upper()]


def shape(name: str, got: tuple[Any, ...], expected: tuple[Any, ...], axes: str = "") -> None:
    """`axes` says in words what the sizes are."""
    if got != expected:
        meaning = f", that is {axes}" if axes else ""
        raise ValueError(f"{name} must have shape {expected}{meaning}; got {got}")


def array(name: str, value: Any, kinds: str, expected: str) -> NDArray[Any]:
    """Host data whose type is of one of NumPy's `kinds`."""
    if type(value) is not np.ndarray:
        unmasked(name, value)
        try:
            converted = np.asarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{name} must be an array of {expected}: {error}") from None
        if converted.dtype.kind in "OUS":
            raise TypeError(f"{name} must be an array of {expected}, got {_kind(value)}")
        # NumPy takes an empty list for floats.
        value = converted if converted.size or "f" in kinds else converted.astype(kinds[0] + "1")
    if value.dtype.kind not in kinds:
        raise TypeError(f"{name} must be an array of {expected}, got dtype {value.dtype}")
    result: NDArray[Any] = value
    return result


def unmasked(name: str, value: Any) -> None:
    """`np.asarray` would drop a mask, and give the values that it hides."""
    if "numpy.ma" not in sys.modules:  # then no array has a mask
        return
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if isinstance(item, list | tuple) and id(item) not in seen:
            seen.add(id(item))
            if not _NUMBERS.issuperset(map(type, item)):
                pending += item
        elif isinstance(item, np.ma.MaskedArray) and np.ma.is_masked(item):
            raise ValueError(
                f"{name} must have no masked elements, got {np.count_nonzero(item.mask):,}: "
                "fill them first, as with .filled(0)"
            )


def floats(name: str, value: Any) -> NDArray[Any]:
    """A layer's input, which may come from a library that differentiates its own arrays."""
    library = type(value).__module__.partition(".")[0]
    if library in _DIFFERENTIATING:
        warnings.warn(
            f"{name} is an array of {library}, but it is read as a NumPy array: no gradient flows "
            "through this call. Use forward and backward, or pass np.asarray of it to say so",
            stacklevel=5,
        )
    return array(name, value, "f", "floats")


def lengths(value: Any, T: int, B: int, batched: bool = True) -> NDArray[np.int32]:
    """A private copy as (B,) int32. An unbatched call may give a plain integer."""
    given = array("lengths", value, "iu", "integers")
    if not batched and given.ndim == 0:
        given = given[None]
    shape("lengths", given.shape, (B,), "one for each row of the batch")
    wrong = np.flatnonzero((given < 0) | (given > T))
    if len(wrong):
        raise ValueError(
            f"lengths must be from 0 to T={T}, got {given[wrong[0]]} for row {wrong[0]}"
        )
    return given.astype(np.int32)


def resets(value: Any, expected: tuple[Any, ...]) -> NDArray[np.bool_]:
    """`expected` is the shape of the input without its last axis."""
    given = array("resets", value, "b", "booleans")
    shape("resets", given.shape, expected, "the input's without its last axis")
    return given


def _kind(value: Any) -> str:
    short = value is None or isinstance(value, numbers.Number)
    return repr(value) if short else f"a {type(value).__name__}"
