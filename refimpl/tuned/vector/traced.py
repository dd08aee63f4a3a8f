"""One phase of a traced cell, for one row. Its stages are those of backend/traced/code.py."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from metalrnn.refimpl.tuned.vector.activations import flushed
from metalrnn.refimpl.tuned.vector.code import Code, Int, Sum, Vector
from metalrnn.refimpl.tuned.vector.functions import OPERATIONS


def _larger(a: Vector, b: Vector) -> Vector:
    """A NaN in either comes through."""
    return b.replaced(a.compare(">", b), a).replaced(a.code.builder.not_(a.compare("==", a)), a)


# How each reduction combines two vectors, and what it starts from.
_REDUCTIONS: dict[str, tuple[Callable[[Vector, Vector], Vector], float]] = {
    "sum": (Vector.__add__, 0.0),
    "max": (_larger, -math.inf),
}


def phase(
    code: Code,
    stages: tuple[Any, ...],
    is_backward: bool,
    work: Int,
    state: Int,
    leaving: Int,
    ends: Int,
    steps: Int,
    fixed: Int,
    saved: Int,
    grad_y: Int,
    result: Int,  # y, or in the backward pass `grads`
) -> None:
    arrays = {"work": work, "state": state, "next": leaving, "ends": ends, "steps": steps}
    arrays |= {"fixed": fixed, "saved": saved, "grad_y": grad_y, "y": result, "grads": result}
    for stage in stages:
        writes = [write for loop in stage for write in loop.writes if write.how in _REDUCTIONS]
        kinds = {write.offset: _REDUCTIONS[write.how] for write in writes}
        parts = {offset: Sum(code, start) for offset, (_, start) in kinds.items()}
        for loop in stage:
            _loop(code, loop, arrays, parts, is_backward)
        for offset, (combine, _) in kinds.items():
            code.store(work + offset * code.itemsize, _across_lanes(parts[offset].total(), combine))


def _loop(
    code: Code, loop: Any, arrays: dict[str, Int], parts: dict[int, Sum], is_backward: bool
) -> None:
    values: dict[int, Vector] = {}

    def compute(varying: bool, at: Int | int) -> None:
        for number, (op, args, varies, text, offset) in enumerate(loop.instructions):
            if varies != varying:
                continue
            if op == "literal":
                values[number] = code.constant(_rounded(float(text), code.itemsize))
            elif op in OPERATIONS:
                values[number] = OPERATIONS[op](*(values[arg] for arg in args))
            else:
                address = arrays[text] + offset * code.itemsize + at
                values[number] = code.load(address) if varies else code.broadcast(address)

    compute(False, 0)
    for at in _vectors_of(code, loop.length):
        compute(True, at)
        for how, number, array, offset in loop.writes:
            value, address = values[number], arrays[array] + offset * code.itemsize + at
            if how in _REDUCTIONS:
                combine, start = _REDUCTIONS[how]
                parts[offset].set(combine(parts[offset].total(), code.in_mask(value, start)))
            elif how == "add":
                code.store(address, code.load(address) + value)
            else:
                code.store(address, flushed(value) if is_backward and array == "next" else value)


def _vectors_of(code: Code, length: int) -> Iterator[Int]:
    """As `Code.vectors_of`. The length is known, so a body that would never run is not emitted."""
    whole, rest = divmod(length, code.lanes)
    if whole:
        with code.loop(code.number(whole)) as index:
            yield index * code.vector_bytes
    if rest:
        with code.masked(code.number(rest)):
            yield code.number(whole * code.vector_bytes)


def _across_lanes(vector: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
    """All its lanes combined, in every lane."""
    lanes = vector.code.lanes
    for bit in range(lanes.bit_length() - 1):
        vector = combine(
            vector, vector.shuffled(vector, [lane ^ 1 << bit for lane in range(lanes)])
        )
    return vector


def _rounded(value: float, itemsize: int) -> float:
    """llvmlite refuses a constant that is past the range of its type."""
    return value * math.inf if itemsize == 4 and abs(value) > 3.4028235e38 else value
