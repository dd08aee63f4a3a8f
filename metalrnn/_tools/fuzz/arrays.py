"""Arrays from names and numbers.

Case files rely on these values for ever, so they come from SHAKE-128 and from arithmetic that IEEE
754 fixes to the bit, never from a library's random stream. The functions are also pasted into
reproductions, and so use nothing but `hashlib`, `math`, `np` and `mr`.
"""

import hashlib
import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import metalrnn as mr

Array: TypeAlias = NDArray[Any]

VIEWS = ("offset", "sliced", "stepped", "flipped", "transposed", "broadcast")


def uniform(key: str, shape: tuple[int, ...], scale: float = 1, dtype: str = "float32") -> Array:
    """Values between -scale and scale that depend only on the key."""
    words = np.frombuffer(hashlib.shake_128(key.encode()).digest(4 * math.prod(shape)), "<i4")
    return np.asarray(words / 2**31 * scale, dtype).reshape(shape)


def integers(key: str, shape: tuple[int, ...], dtype: str) -> Array:
    """Values over the whole range of an integer type, or booleans, that depend only on the key."""
    words = np.frombuffer(hashlib.shake_128(key.encode()).digest(8 * math.prod(shape)), "<i8")
    return (words < 0 if dtype == "bool" else words.astype(dtype)).reshape(shape)


def contents(
    shape: tuple[int, ...],
    dtype: str = "float32",
    seed: int = 0,
    scale: float = 1,
    whole: tuple[int, int] | None = None,
    specials: bool = False,
) -> Array:
    """The values of a program's "array" step. `whole` gives whole numbers from low to high."""
    key = f"{seed}/array"
    if whole is not None:
        low, high = whole
        return np.array(low + integers(key, shape, "int64") % (high - low + 1)).astype(dtype)
    if np.dtype(dtype).kind != "f":
        return integers(key, shape, dtype).copy()
    if not specials:
        return uniform(key, shape, scale, dtype).copy()
    # After the usual ones: the limits of float16, ties in rounding to it, and its subnormals.
    table = [np.nan, 0.0, -0.0, np.inf, -np.inf, 1.0, -1.0, 50.0, -120.0, 65504.0, 65520.0, 1e5]
    table += [1 + 2**-11, 1 + 3 * 2**-11, 2**-14, 3 * 2**-25, -(2**-25), 5e-5, 1e-6, 1e-9]
    picks = integers(f"{seed}/specials", shape, "uint16") % (2 * len(table))
    with np.errstate(over="ignore"):
        special = np.array(table * 2).astype(dtype)[picks]
    return np.where(picks < len(table), special, uniform(key, shape, scale, dtype))


def as_view(data: Array, view: str, axis: int) -> Array:
    """The data as a view of other memory, with junk in the gaps. "broadcast" repeats one slice."""
    junk = np.nan if data.dtype.kind == "f" else 111
    if view == "offset":
        gap = np.full(axis + 1, junk, data.dtype)
        return np.concatenate([gap, data.ravel(), gap])[gap.size : -gap.size].reshape(data.shape)
    if data.size == 0 or data.ndim == 0:
        return data
    axis %= data.ndim
    if view == "broadcast":
        return np.broadcast_to(data.take([0], axis), data.shape)
    if view == "flipped":
        return np.flip(np.flip(data, axis).copy(), axis)
    if view == "transposed":
        return data.swapaxes(axis, axis - 1).copy().swapaxes(axis, axis - 1)
    step = 2 if view == "stepped" else 1
    shape = [size * step + 2 if i == axis else size for i, size in enumerate(data.shape)]
    inner = np.full(shape, junk, data.dtype)[(slice(None),) * axis + (slice(1, -1, step),)]
    inner[...] = data
    return inner


def layout_of(view: Array) -> tuple[Array, tuple[int, ...], tuple[int, ...], int]:
    """The flat storage, shape, strides and offset from which `as_strided` makes the same view."""
    owner = view.base if isinstance(view.base, np.ndarray) and view.size else view
    offset = (view.ctypes.data - owner.ctypes.data) // view.itemsize
    return owner.ravel("K"), view.shape, tuple(s // view.itemsize for s in view.strides), offset


def as_tensor(data: Array, device: str) -> Any:
    """A tensor with the array's values, strides and offset."""
    storage, shape, strides, offset = layout_of(data)
    return mr.as_strided(mr.asarray(storage, device), shape, strides, offset)


def bounded(data: Array, axis: int, rows: Any) -> Any:
    """A tensor with the array's values, whose axis has the bounded size of `rows`: 1, 2, 3, ..."""
    edges = [(int(i == axis), int(i == axis)) for i in range(data.ndim)]
    padded = np.pad(data, edges, constant_values=np.nan if data.dtype.kind == "f" else 1)
    return mr.take(mr.asarray(padded, rows.device), rows, axis=axis)


def bounded_rows(size: int, device: str) -> Any:
    """The indices 1 to `size`, under a bound that is larger by two."""
    return mr.nonzero(mr.asarray(np.pad(np.ones(size, bool), 1), device))[0]
