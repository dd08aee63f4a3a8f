"""Walks over strided memory by address, so that one compiled kernel serves every shape and rank.

A walk is an int64 table with a column for each axis, after two leading columns:

    row 0      -        -     sizes
    row 1      -        -     the current index
    row 2 + k  address  type  strides in bytes, of operand k
"""

from typing import Any

from numba import types
from numba.extending import intrinsic

from metalrnn.refimpl.tuned.jit import helper

SIZES, INDEX, OPERANDS = 0, 1, 2  # rows
ADDRESS, TYPE, AXES = 0, 1, 2  # columns


@intrinsic
def pointer(typing: Any, address: Any, kind: Any) -> Any:
    """An address or a pointer, as a pointer to a NumPy scalar type or to a sample value's."""
    result = types.CPointer(getattr(kind, "instance_type", kind))
    is_pointer = isinstance(address, types.CPointer)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        convert = builder.bitcast if is_pointer else builder.inttoptr
        return convert(arguments[0], context.get_value_type(result))

    return result(address if is_pointer else types.int64, kind), generate


@helper
def advance(walk: Any, inner: int) -> bool:
    """Step all but the `inner` last axes on, like an odometer. False after the last step."""
    for axis in range(walk.shape[1] - 1 - inner, AXES - 1, -1):
        step = 1 if walk[INDEX, axis] + 1 < walk[SIZES, axis] else -walk[INDEX, axis]
        walk[INDEX, axis] += step
        for row in range(OPERANDS, walk.shape[0]):
            walk[row, ADDRESS] += step * walk[row, axis]
        if step == 1:
            return True
    return False
