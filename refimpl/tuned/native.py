"""What the drivers need and Numba lacks: raw memory, atomics, and calls by address or by name."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic

from metalrnn.refimpl.tuned.jit import callback
from metalrnn.refimpl.tuned.vector.code import WORD, Routine, Target, emit_call, emit_prefetch

Record = TypeVar("Record")


def _operation(emit: Callable[..., Any]) -> Callable[..., int]:
    """A function for jitted code that takes integers, or tuples of them, and gives an integer."""

    def typer(_: Any, *arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            result = emit(builder, *_words(context, builder, signature.args[0], values[0]))
            return WORD(0) if result is None else result

        return types.int64(types.StarArgTuple.from_types(arguments)), generate

    return cast(Callable[..., int], intrinsic(typer))


def _words(context: Any, builder: Any, kind: Any, value: Any) -> list[Any]:
    if not isinstance(kind, types.BaseTuple):
        return [context.cast(builder, value, kind, types.int64)]
    items = zip(kind, cgutils.unpack_tuple(builder, value), strict=True)
    return [word for item in items for word in _words(context, builder, *item)]


def _pointer(builder: Any, address: Any, pointee: Any = WORD) -> Any:
    return builder.inttoptr(address, pointee.as_pointer())


@_operation
def load(builder: Any, address: Any) -> Any:
    return builder.load(_pointer(builder, address))


@_operation
def store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, _pointer(builder, address))


@_operation
def load_byte(builder: Any, address: Any) -> Any:
    return builder.zext(builder.load(_pointer(builder, address, ir.IntType(8))), WORD)


@_operation
def load_int32(builder: Any, address: Any) -> Any:
    return builder.sext(builder.load(_pointer(builder, address, ir.IntType(32))), WORD)


@_operation
def store_byte(builder: Any, address: Any, value: Any) -> None:
    builder.store(builder.trunc(value, ir.IntType(8)), _pointer(builder, address, ir.IntType(8)))


@_operation
def store_int32(builder: Any, address: Any, value: Any) -> None:
    builder.store(builder.trunc(value, ir.IntType(32)), _pointer(builder, address, ir.IntType(32)))


@_operation
def atomic_load(builder: Any, address: Any) -> Any:
    return builder.load_atomic(_pointer(builder, address), "seq_cst", 8)


@_operation
def atomic_store(builder: Any, address: Any, value: Any) -> None:
    builder.store_atomic(value, _pointer(builder, address), "seq_cst", 8)


@_operation
def atomic_add(builder: Any, address: Any, amount: Any) -> Any:
    """Gives the value from before."""
    return builder.atomic_rmw("add", _pointer(builder, address), amount, "seq_cst")


@_operation
def atomic_replace(builder: Any, address: Any, old: Any, new: Any) -> Any:
    """Store `new` if the word still holds `old`, and say whether it did."""
    outcome = builder.cmpxchg(_pointer(builder, address), old, new, "seq_cst")
    return builder.zext(builder.extract_value(outcome, 1), WORD)


@_operation
def prefetch(builder: Any, address: Any) -> None:
    emit_prefetch(builder, address, level=1)


@_operation
def call(builder: Any, function: Any, *arguments: Any) -> None:
    """Call a C function by its address."""
    signature = ir.FunctionType(ir.VoidType(), [WORD] * len(arguments))
    builder.call(_pointer(builder, function, signature), arguments)


def stack_memory(size: int, alignment: int) -> Callable[[int], int]:
    """A function for jitted code that gives the address of some bytes in its caller's frame.

    Its argument is ignored.
    """

    def emit(builder: Any, _: Any) -> Any:
        with builder.goto_entry_block():
            memory = builder.alloca(ir.IntType(8), size + alignment)
        last = builder.add(builder.ptrtoint(memory, WORD), WORD(alignment - 1))
        return builder.and_(last, WORD(-alignment))

    return _operation(emit)


def libc(name: str) -> Callable[..., int]:
    """A function of the C library, whose result is not needed."""

    def emit(builder: Any, *arguments: Any) -> None:
        emit_call(builder, name, ir.IntType(32), *arguments)

    return _operation(emit)


# Darwin's CLOCK_MONOTONIC ticks in microseconds, which is as long as some of our waits.
_CLOCK = getattr(time, "CLOCK_UPTIME_RAW", time.CLOCK_MONOTONIC)


@_operation
def nanoseconds(builder: Any) -> Any:
    """The monotonic clock. Reading it is also a portable pause for a loop that spins."""
    moment = cgutils.alloca_once(builder, ir.ArrayType(WORD, 2))
    clock = ir.IntType(32)(_CLOCK)
    emit_call(builder, "clock_gettime", clock.type, clock, moment)
    seconds, rest = cgutils.unpack_tuple(builder, builder.load(moment), 2)
    return builder.add(builder.mul(seconds, WORD(10**9)), rest)


def record_dtype(record: Any) -> np.dtype[Any]:
    """The layout of a dataclass whose fields are integers, floats, or such dataclasses."""
    if not dataclasses.is_dataclass(record):
        return np.dtype({int: np.int64, float: np.float64}[record])
    return np.dtype([(f.name, record_dtype(f.type)) for f in dataclasses.fields(record)])


def record_at(record: type[Record]) -> Callable[[int], Record]:
    """A function for jitted code that sees the memory at an address as one of these records."""
    kind = from_dtype(record_dtype(record))

    def typer(_: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(kind))

        return kind(types.int64), generate

    return cast(Callable[[int], Record], intrinsic(typer))


def build(routines: Sequence[Routine], target: Target) -> list[int]:
    """Compile or load vector routines, and give their addresses."""
    routines = tuple(routines)

    def typer(_: Any, table: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            for index, routine in enumerate(routines):
                function = routine.define(builder.module, target)
                function.linkage = "internal"
                entry = _pointer(builder, builder.add(values[0], WORD(8 * index)))
                builder.store(builder.ptrtoint(function, WORD), entry)
            return context.get_dummy_value()

        return types.void(types.int64), generate

    write_addresses = intrinsic(typer)

    def vector_routines(table: int) -> None:
        write_addresses(table)

    addresses = np.zeros(len(routines), np.int64)
    callback(vector_routines, "void(int64)").ctypes(addresses.ctypes.data)
    return [int(address) for address in addresses]
