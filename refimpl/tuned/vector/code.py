"""Vector code, written as Python expressions that emit LLVM IR.

Only generic vectors and intrinsics are used, so LLVM can compile it for any CPU. A routine takes
64-bit integers and returns nothing. Addresses and strides are in bytes, and need no alignment.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

WORD = ir.IntType(64)
_INDEX = ir.IntType(32)
# By size. Elements of one or two bytes can only be moved.
_ELEMENTS = {1: ir.IntType(8), 2: ir.IntType(16), 4: ir.FloatType(), 8: ir.DoubleType()}


class Target(NamedTuple):
    """The element type and the registers that routines are built for."""

    itemsize: int
    vector_bytes: int
    tile_vectors: int  # the width of the widest matrix tile that stays in registers
    # The terms that a tile adds in one turn of its loop. On x86, unrolling leaves more issue slots
    # to the core's other thread. On Arm, LLVM would spill sums to start later terms' loads early.
    unroll: int
    weights: str = ""  # the type of the weights, if it is one of those in narrow.py

    @property
    def lanes(self) -> int:
        return self.vector_bytes // self.itemsize


def target_for(features: str, itemsize: int) -> Target:
    """The best target for a CPU with these LLVM features."""
    present = features.split(",")
    if "+avx512f" in present:
        return Target(itemsize, 64, 4, 4)  # 24 sums in 32 registers
    if "+avx" in present:
        return Target(itemsize, 32, 2, 4)  # 12 in 16
    if "+sse2" in present:
        return Target(itemsize, 16, 2, 4)
    return Target(itemsize, 32, 2, 1)  # NEON holds each vector in two registers: 24 sums in 32


class Int:
    """An integer or an address."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def _apply(self, operation: Callable[..., Any], other: "Int | int") -> "Int":
        return Int(self.builder, operation(self.value, _word(other)))

    def __add__(self, other: "Int | int") -> "Int":
        return self._apply(self.builder.add, other)

    def __sub__(self, other: "Int | int") -> "Int":
        return self._apply(self.builder.sub, other)

    def __mul__(self, other: "Int | int") -> "Int":
        return self._apply(self.builder.mul, other)

    def __floordiv__(self, other: int) -> "Int":
        return self._apply(self.builder.udiv, other)

    def compare(self, relation: str, other: "Int | int") -> Any:
        return self.builder.icmp_signed(relation, self.value, _word(other))

    def at_most(self, limit: "Int | int") -> "Int":
        chosen = self.builder.select(self.compare("<", limit), self.value, _word(limit))
        return Int(self.builder, chosen)


def _word(number: Int | int) -> Any:
    return number.value if isinstance(number, Int) else WORD(number)


class Vector:
    """A vector of floats. A product that is then added may fuse; nothing else is reordered."""

    def __init__(self, code: "Code", value: Any) -> None:
        self.code, self.value = code, value

    def _other(self, other: "Vector | float") -> Any:
        return (other if isinstance(other, Vector) else self.code.constant(other)).value

    def _apply(self, name: str, other: "Vector | float") -> "Vector":
        operation = getattr(self.code.builder, name)
        return Vector(self.code, operation(self.value, self._other(other), flags=["contract"]))

    def __add__(self, other: "Vector | float") -> "Vector":
        return self._apply("fadd", other)

    def __sub__(self, other: "Vector | float") -> "Vector":
        return self._apply("fsub", other)

    def __mul__(self, other: "Vector | float") -> "Vector":
        return self._apply("fmul", other)

    def __truediv__(self, other: "Vector | float") -> "Vector":
        return self._apply("fdiv", other)

    def __rsub__(self, other: float) -> "Vector":
        return self.code.constant(other) - self

    def __rtruediv__(self, other: float) -> "Vector":
        return self.code.constant(other) / self

    def __abs__(self) -> "Vector":
        name = f"llvm.fabs.{self.code.suffix}"
        return Vector(self.code, self.code.call(name, self.value.type, self.value))

    def times_plus(self, factor: "Vector | float", term: "Vector | float") -> "Vector":
        """self * factor + term. It fuses even where the product is used twice."""
        operands = self.value, self._other(factor), self._other(term)
        name = f"llvm.fmuladd.{self.code.suffix}"
        return Vector(self.code, self.code.call(name, self.value.type, *operands))

    def compare(self, relation: str, other: "Vector | float") -> Any:
        """False in the lanes that hold NaN."""
        return self.code.builder.fcmp_ordered(relation, self.value, self._other(other))

    def replaced(self, where: Any, other: "Vector | float") -> "Vector":
        return Vector(self.code, self.code.builder.select(where, self._other(other), self.value))

    def shuffled(self, other: "Vector", picks: Sequence[int]) -> "Vector":
        """Lanes of this vector and the other, numbered on from one to the next."""
        indices = ir.VectorType(_INDEX, len(picks))(list(picks))
        return Vector(self.code, self.code.builder.shuffle_vector(self.value, other.value, indices))


class Sum:
    """A vector that a loop adds to. LLVM keeps it in a register."""

    def __init__(self, code: "Code", start: float = 0) -> None:
        self._code = code
        self._slot = cgutils.alloca_once(code.builder, code.vector_type)
        self.set(code.constant(start))

    def set(self, total: Vector) -> None:
        self._code.builder.store(total.value, self._slot)

    def add(self, term: Vector) -> None:
        self.set(self.total() + term)

    def total(self) -> Vector:
        return Vector(self._code, self._code.builder.load(self._slot))


class Code:
    """Emits the body of one routine."""

    def __init__(self, builder: Any, target: Target) -> None:
        self.builder, self.target = builder, target
        self.itemsize, self.vector_bytes, self.lanes = *target[:2], target.lanes
        self._element = _ELEMENTS[target.itemsize]
        self.vector_type = ir.VectorType(self._element, self.lanes)
        self.suffix = f"v{self.lanes}f{8 * target.itemsize}"
        self._mask: Any = None  # the lanes that loads and stores touch; None for all

    @contextmanager
    def loop(self, count: Int) -> Iterator[Int]:
        with cgutils.for_range(self.builder, count.value) as loop:
            yield Int(self.builder, loop.index)

    def when(self, condition: Any) -> Any:
        return self.builder.if_then(condition)

    @contextmanager
    def masked(self, count: Int) -> Iterator[None]:
        """Inside, stores write only the first `count` lanes, and loads give zero in the rest."""
        indices = ir.VectorType(_INDEX, self.lanes)(list(range(self.lanes)))
        limit = self._spread(self.builder.trunc(count.value, _INDEX))
        self._mask = self.builder.icmp_signed("<", indices, limit)
        yield
        self._mask = None

    def in_mask(self, vector: Vector, other: float) -> Vector:
        """The vector in the lanes that loads and stores touch, and `other` in the rest."""
        return vector if self._mask is None else self.constant(other).replaced(self._mask, vector)

    def whole_or_masked(self, count: Int) -> Iterator[None]:
        """Emit a `for` body twice, since masks are slow on most CPUs and rarely needed."""
        with self.builder.if_else(count.compare(">=", self.lanes)) as (whole, part):
            with whole:
                yield
            with part, self.masked(count):
                yield

    def vectors_of(self, count: Int) -> Iterator[Int]:
        """Emit a `for` body for each vector of `count` elements. It gets the offset in bytes."""
        whole = count // self.lanes
        with self.loop(whole) as index:
            yield index * self.vector_bytes
        rest = count - whole * self.lanes
        with self.when(rest.compare(">", 0)), self.masked(rest):
            yield whole * self.vector_bytes

    def number(self, value: int) -> Int:
        return Int(self.builder, WORD(value))

    def constant(self, value: float) -> Vector:
        return Vector(self, self.vector_type([float(value)] * self.lanes))

    def load(self, address: Int) -> Vector:
        return Vector(self, self.load_lanes(address, self.itemsize))

    def load_lanes(self, address: Int, itemsize: int) -> Any:
        """LLVM's vector with an element of that size in each lane."""
        kind = ir.VectorType(_ELEMENTS[itemsize], self.lanes)
        pointer = self._pointer(address, kind)
        if self._mask is None:
            return self.builder.load(pointer, align=1)
        name = f"llvm.masked.load.v{self.lanes}{kind.element.intrinsic_name}.p0"
        return self.call(name, kind, pointer, _INDEX(1), self._mask, kind(None))

    def store(self, address: Int, vector: Vector) -> None:
        pointer = self._pointer(address, self.vector_type)
        if self._mask is None:
            self.builder.store(vector.value, pointer, align=1)
        else:
            name = f"llvm.masked.store.{self.suffix}.p0"
            self.call(name, ir.VoidType(), vector.value, pointer, _INDEX(1), self._mask)

    def broadcast(self, address: Int) -> Vector:
        """One element, in every lane."""
        element = self.builder.load(self._pointer(address, self._element), align=1)
        return Vector(self, self._spread(element))

    def copy_element(self, out: Int, source: Int) -> None:
        element = self.builder.load(self._pointer(source, self._element), align=1)
        self.builder.store(element, self._pointer(out, self._element), align=1)

    def load_word(self, address: Int) -> Int:
        return Int(self.builder, self.builder.load(self._pointer(address, WORD)))

    def prefetch(self, address: Int) -> None:
        emit_prefetch(self.builder, address.value, level=2)

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        return emit_call(self.builder, name, result, *arguments)

    def _pointer(self, address: Int, pointee: Any) -> Any:
        return self.builder.inttoptr(address.value, pointee.as_pointer())

    def _spread(self, element: Any) -> Any:
        empty = ir.VectorType(element.type, self.lanes)(ir.Undefined)
        first = self.builder.insert_element(empty, element, _INDEX(0))
        zeros = ir.VectorType(_INDEX, self.lanes)([0] * self.lanes)
        return self.builder.shuffle_vector(first, empty, zeros)


def emit_call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call an intrinsic or a C function by its name. `result` is the type that it returns."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def emit_prefetch(builder: Any, address: Any, level: int) -> None:
    """Start to bring a line into a level of the cache. Any address is safe."""
    read, locality, data = _INDEX(0), _INDEX(4 - level), _INDEX(1)
    pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, read, locality, data)


class Routine(NamedTuple):
    """`emit(code, *constants, *arguments)` writes the routine's body."""

    emit: Callable[..., None]
    constants: tuple[Any, ...] = ()

    def define(self, module: Any, target: Target) -> Any:
        """Add the routine to an LLVM module, as a function."""
        count = len(inspect.signature(self.emit).parameters) - 1 - len(self.constants)
        name = module.get_unique_name(self.emit.__name__)
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [WORD] * count), name)
        builder = ir.IRBuilder(function.append_basic_block())
        arguments = [Int(builder, argument) for argument in function.args]
        self.emit(Code(builder, target), *self.constants, *arguments)
        builder.ret_void()
        return function
