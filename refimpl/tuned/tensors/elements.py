"""Runs of elements whose type is known only at run time, to and from int64 or float64 buffers."""

from typing import Any

import numpy as np

from metalrnn.refimpl.tuned.jit import helper
from metalrnn.refimpl.tuned.tensors.walk import pointer

# In the order of the backend's type codes.
BOOL, UINT8, INT8, INT16, INT32, INT64, FLOAT16, FLOAT32, FLOAT64 = range(9)

_INT64_MIN = -(2**63)


@helper
def _from_float16(bits: Any) -> Any:
    """Numba has no float16 on the CPU."""
    magnitude = bits & 0x7FFF
    if magnitude < 0x400:
        wide = np.float64(magnitude * 2.0**-24).view(np.int64)
    else:
        wide = (magnitude << 42) + ((2016 if magnitude >= 0x7C00 else 1008) << 52)
    return np.int64(wide | bits >> 15 << 63).view(np.float64)


@helper
def _to_float16(x: Any) -> Any:
    """Rounds to nearest, ties to even."""
    bits: Any = np.float64(x).view(np.int64)
    sign, magnitude = bits >> 48 & 0x8000, bits & ~_INT64_MIN
    if x != x:
        return sign | 0x7C00 | max(magnitude >> 42 & 0x3FF, 1)
    if abs(x) < 2.0**-14:
        return sign | int(np.rint(abs(x) * 2.0**24))
    digits = magnitude - (1008 << 52)
    return sign | min((digits + (1 << 41) - 1 + (digits >> 42 & 1)) >> 42, 0x7C00)


@helper
def _truncated(x: Any) -> Any:
    return np.int64(x) if abs(x) < 2.0**63 else _INT64_MIN


@helper
def load_integers(into: Any, address: int, step: int, count: int, kind: int) -> None:
    if kind == INT64:
        for i in range(count):
            into[i] = pointer(address + i * step, np.int64)[0]
    elif kind == INT32:
        for i in range(count):
            into[i] = pointer(address + i * step, np.int32)[0]
    elif kind == INT16:
        for i in range(count):
            into[i] = pointer(address + i * step, np.int16)[0]
    else:
        for i in range(count):
            byte = pointer(address + i * step, np.int8)[0]
            into[i] = byte if kind == INT8 else byte & 0xFF if kind == UINT8 else byte != 0


@helper
def load_floats(into: Any, address: int, step: int, count: int, kind: int) -> None:
    if kind == FLOAT32 and step == 4:  # the commonest case, in a form that vectorises
        dense = pointer(address, np.float32)
        for i in range(count):
            into[i] = dense[i]
    elif kind == FLOAT32:
        for i in range(count):
            into[i] = pointer(address + i * step, np.float32)[0]
    elif kind == FLOAT64:
        for i in range(count):
            into[i] = pointer(address + i * step, np.float64)[0]
    elif kind == FLOAT16:
        for i in range(count):
            into[i] = _from_float16(np.int64(pointer(address + i * step, np.uint16)[0]))
    else:
        load_integers(into, address, step, count, kind)


@helper
def store_integers(values: Any, address: int, step: int, count: int, kind: int) -> None:
    """Integers wrap round. Casts to floats start here too: by way of float64, some round twice."""
    if kind == INT64:
        for i in range(count):
            pointer(address + i * step, np.int64)[0] = values[i]
    elif kind == INT32:
        for i in range(count):
            pointer(address + i * step, np.int32)[0] = values[i]
    elif kind == INT16:
        for i in range(count):
            pointer(address + i * step, np.int16)[0] = values[i]
    elif kind == FLOAT32:
        for i in range(count):
            pointer(address + i * step, np.float32)[0] = values[i]
    else:
        for i in range(count):
            pointer(address + i * step, np.int8)[0] = values[i] != 0 if kind == BOOL else values[i]


@helper
def store_floats(values: Any, address: int, step: int, count: int, kind: int) -> None:
    if kind == FLOAT32 and step == 4:
        dense = pointer(address, np.float32)
        for i in range(count):
            dense[i] = values[i]
    elif kind == FLOAT32:
        for i in range(count):
            pointer(address + i * step, np.float32)[0] = values[i]
    elif kind == FLOAT64:
        for i in range(count):
            pointer(address + i * step, np.float64)[0] = values[i]
    elif kind == FLOAT16:
        for i in range(count):
            pointer(address + i * step, np.uint16)[0] = _to_float16(values[i])
    elif kind == BOOL:
        for i in range(count):
            pointer(address + i * step, np.uint8)[0] = values[i] != 0
    else:
        integers = pointer(values, np.int64)
        for i in range(count):
            integers[i] = _truncated(values[i])
        store_integers(integers, address, step, count, kind)
