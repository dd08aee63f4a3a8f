"""The host's half of elements.h, and the elementwise shader."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, get_args

import numpy as np

from metalrnn.backend.arrays import DType, View
from metalrnn.backend.gpu.dispatch import Launches
from metalrnn.backend.gpu.hardware import rough_seconds
from metalrnn.backend.gpu.runtime import Runtime, ceil_div, pack
from metalrnn.backend.layout import MAX_AXES, Layout, merged
from metalrnn.backend.ops import Operand, Operation, any_float, type_codes
from metalrnn.backend.preference import SHORT_LAUNCHES, preferred
from metalrnn.shaders import Shader, variant

THREADS = 128
# The elements that one launch may handle: macOS kills a launch that runs for long.
_LAUNCH_WORK = 2**25

_ELEMENTS = 4  # for each thread
_OPERATIONS = {name: code for code, name in enumerate(get_args(Operation))}
_IN_OWN_BUFFER, _IN_DESTINATION, _IN_PARAMS = range(3)
_UNUSED = np.int8(0)
_SCALAR = Layout((), (), 0)


class Grid(NamedTuple):
    """Groups that each handle `work` elements. The shader's `Params` start with `first_group`."""

    shader: Shader
    groups: int
    work: int
    params: bytes  # after `first_group`

    def launches(self) -> Launches:
        shader, groups, work, params = self
        at_once = max(1, groups // 2 if SHORT_LAUNCHES in preferred() else _LAUNCH_WORK // work)
        each = [
            (min(at_once, groups - first), first.to_bytes(4, "little") + params)
            for first in range(0, groups, at_once)
        ]
        return Launches(shader, each, rough_seconds(shader, min(at_once, groups), work))


class _Described(NamedTuple):
    """An operand without its buffer."""

    layout: Layout
    dtype: DType
    location: int
    bits: bytes  # a scalar's

    def packed(self, view: Layout, code: int) -> bytes:
        return pack_view(view) + pack(code, self.location) + self.bits.ljust(8, b"\0")


def numbers(in_floats: bool) -> str:
    """The header that defines a shader's arithmetic."""
    return "floats" if in_floats else "integers"


def shader(in_floats: bool) -> Shader:
    return variant("elementwise", THREADS, NUMBERS=numbers(in_floats), ELEMENTS=_ELEMENTS)


def elementwise(
    runtime: Runtime, operation: Operation, destination: View, *operands: Operand
) -> None:
    if 0 in destination.shape:
        return
    arrays = [destination, *(bound(operand, destination) for operand in _three(operands))]
    launch(runtime, *plan(operation, destination, *operands), arrays)


def plan(operation: Operation, destination: View, *operands: Operand) -> Grid:
    every = destination, *_three(operands)
    return _plan(operation, tuple(_described(operand, destination) for operand in every))


def _three(operands: tuple[Operand, ...]) -> tuple[Operand, ...]:
    return *operands, *[_UNUSED] * (3 - len(operands))


@functools.lru_cache(maxsize=1024)
def _plan(operation: Operation, operands: tuple[_Described, ...]) -> Grid:
    shape, work = operands[0].layout.shape, THREADS * _ELEMENTS
    codes = type_codes((operand.dtype for operand in operands), as_bits=operation == "where")
    layouts = merged([operand.layout.broadcast(shape) for operand in operands])
    params = pack(layouts[0].size, _OPERATIONS[operation]) + pack_shape(layouts[0])
    params += b"".join(map(_Described.packed, operands, layouts, codes))
    return Grid(shader(any_float(codes)), ceil_div(layouts[0].size, work), work, params)


def launch(
    runtime: Runtime,
    shader: Shader,
    groups: int,
    work: int,
    params: bytes,
    arrays: Sequence[View | None],
) -> None:
    """Run a `Grid`, in launches of bounded work."""
    for count, own_params in Grid(shader, groups, work, params).launches().each:
        runtime.launch(shader, count, own_params, arrays, work)


def layout_of(operand: Operand, shape: tuple[int, ...]) -> Layout:
    return _described(operand, None).layout.broadcast(shape)


def bound(operand: Operand, destination: View | None) -> View | None:
    """What goes in an operand's buffer slot."""
    is_own = _location(operand, destination) == _IN_OWN_BUFFER
    return operand if is_own and isinstance(operand, View) else None


def pack_shape(layout: Layout) -> bytes:
    """A `ShapeN`."""
    return pack(len(layout.shape), *_innermost_first(layout.shape))


def pack_view(layout: Layout) -> bytes:
    """A `ViewN`."""
    return pack(layout.offset, *_innermost_first(layout.strides))


def pack_operand(operand: Operand, layout: Layout, code: int, destination: View | None) -> bytes:
    """An `Operand`."""
    return _described(operand, destination).packed(layout, code)


def _described(operand: Operand, destination: View | None) -> _Described:
    if isinstance(operand, View):
        return _Described(operand.layout, operand.dtype, _location(operand, destination), b"")
    return _Described(_SCALAR, operand.dtype, _IN_PARAMS, operand.tobytes())


def _location(operand: Operand, destination: View | None) -> int:
    if not isinstance(operand, View):
        return _IN_PARAMS
    shared = destination is not None and operand.buffer is destination.buffer
    return _IN_DESTINATION if shared else _IN_OWN_BUFFER


def _innermost_first(values: tuple[int, ...]) -> tuple[int, ...]:
    return values[::-1] + (0,) * (MAX_AXES - len(values))
