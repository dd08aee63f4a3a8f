"""A traced cell as Metal text, which defines what shaders/loops/scan.h asks for."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from metalrnn.backend.traced.cell import TracedCell
from metalrnn.backend.traced.code import Instruction, Loop, Pass, Write
from metalrnn.backend.traced.graph import REDUCTIONS

INPUTS = ("steps", "saved", "grad_y")  # the arrays with a row for each step, beside `ends`
_AT_ONCE = 4  # reductions that fit in threadgroup memory together

# In shaders/common/functions.h, what is not an operator or Metal's own.
_EXPRESSIONS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "precise::divide({}, {})",
    "neg": "-{}",
    "abs": "fabs({})",
    "floor": "floor({})",
    "lt": "is_less({}, {})",
    "le": "is_at_most({}, {})",
    "eq": "is_equal({}, {})",
    "where": "{} != 0.0f ? {} : {}",
    **{name: f"precise::{name}({{}})" for name in ("exp", "log", "sqrt", "sin", "cos", "atan")},
    **{name: f"safe_{name}({{}})" for name in ("sigmoid", "tanh", "expm1", "log1p", "erf")},
}
_KINDS = {"sum": "Sum", "max": "Largest"}


@functools.lru_cache(256)
def header(cell: TracedCell) -> str:
    lines = [
        f"// A traced cell, {cell.name}. loops/scan.h says what its arrays hold.",
        f"enum {{ Y_WIDTH = {cell.y}, SAVED_WIDTH = {cell.saved}, GRADS_WIDTH = {cell.grads} }};",
        *_pass("Forward", cell.forward),
    ]
    lines += _pass("Backward", cell.backward) if cell.backward else []
    return "\n".join(lines) + "\n"


def packed_offsets(code: Pass) -> list[int]:
    """Where each product's matrix starts, in floats, and then their end. Each is whole quads."""
    sizes = [quads(product.depth) * quads(product.width) * 16 for product in code.products]
    return [sum(sizes[:count]) for count in range(len(sizes) + 1)]


def quads(width: int) -> int:
    return -(-width // 4)


def _pass(name: str, code: Pass) -> Iterator[str]:
    sizes = f"STATE = {code.state}, STATE_PITCH = {code.state_pitch}, TOTALS = {code.totals}"
    read = ", ".join(f"{array.upper()} = {code.reach(array)}" for array in INPUTS)
    weights = [product.depth * product.width for product in code.products]
    largest = weights.index(max(weights)) if weights else 0
    rounds = [number for number, phase in enumerate(code.phases) for _ in phase.products]
    counts = f"ROUNDS = {len(code.phases) - 1}, PRODUCTS = {len(rounds)}, LARGEST = {largest}"
    yield from ("", f"struct {name} {{", f"    enum {{ IS_BACKWARD = {int(name == 'Backward')} }};")
    yield f"    enum {{ {sizes}, WORK = {code.work} }};"
    yield f"    enum {{ {read} }};  // the columns that it reads"
    yield from (f"    enum {{ {counts} }};", "};")

    yield from ("", f"inline Multiplication multiplication({name}, uint index) {{")
    for index, product in enumerate(code.products):
        place = f"{str(product.array == 'state').lower()}, {product.left}, {product.out}"
        matrix = (
            f"{packed_offsets(code)[index] // 4}, {quads(product.depth)}, {quads(product.width)}"
        )
        test = f"if (index == {index}) " if index + 1 < len(rounds) else ""
        yield f"    {test}return Multiplication{{{rounds[index]}, {place}, {matrix}}};"
    yield from [] if rounds else ["    return Multiplication{};"]
    yield "}"

    yield from ("", f"inline void take_phase({name}, uint phase, Row row) {{")
    for number, phase in enumerate(code.phases):
        for stage in phase.stages:
            yield f"    if (phase == {number}) {{"
            yield from (f"        {line}" for line in _stage(stage))
            yield "    }"
    yield "}"


def _stage(loops: tuple[Loop, ...]) -> Iterator[str]:
    writes = [write for loop in loops for write in loop.writes if write.how in REDUCTIONS]
    reductions = list({write.offset: _KINDS[write.how] for write in writes}.items())
    yield from (f"{kind} part{offset};" for offset, kind in reductions)
    for loop in loops:
        yield "if (row.is_active) {"
        yield from (f"    {line}" for line in _loop(loop))
        yield "}"
    for first in range(0, len(reductions), _AT_ONCE):
        own = list(enumerate(reductions[first : first + _AT_ONCE]))
        yield from (f"share(row, {index}, part{offset}.value);" for index, (offset, _) in own)
        yield "wait_for_group();"
        yield from (f"collect<{kind}>(row, {index}, {offset});" for index, (offset, kind) in own)
        yield "wait_for_group();"
    yield from [] if reductions else ["wait_for_group();"]


def _loop(loop: Loop) -> Iterator[str]:
    names = [
        _literal(float(instruction.text)) if instruction.op == "literal" else f"v{number}"
        for number, instruction in enumerate(loop.instructions)
    ]

    def definitions(varying: bool) -> Iterator[str]:
        for name, instruction in zip(names, loop.instructions, strict=True):
            if instruction.varies == varying and instruction.op != "literal":
                yield f"const float {name} = {_expression(instruction, names)};"

    yield from definitions(varying=False)
    yield f"for (uint j = row.lane; j < {loop.length}; j += row.lanes) {{"
    yield from (f"    {line}" for line in definitions(varying=True))
    yield from (f"    {_statement(write, names[write.value])}" for write in loop.writes)
    yield "}"


def _expression(instruction: Instruction, names: list[str]) -> str:
    op, args, varies, array, offset = instruction
    if op == "read":
        return _element(array, offset, varies)
    if op in REDUCTIONS:
        return f"collected<{_KINDS[op]}>(row, {offset})"
    return _EXPRESSIONS[op].format(*(names[arg] for arg in args))


def _statement(write: Write, value: str) -> str:
    if write.how in REDUCTIONS:
        return f"part{write.offset}.take({value});"
    operator = "+=" if write.how == "add" else "="
    array = "to_save" if write.array == "saved" else write.array
    return f"{_element(array, write.offset, True)} {operator} {value};"


def _element(array: str, offset: int, varies: bool) -> str:
    return f"row.{array}[{offset if not varies else f'{offset} + j' if offset else 'j'}]"


def _literal(value: float) -> str:
    with np.errstate(over="ignore"):
        single = np.float32(value)
    if not math.isfinite(single):  # fast math may assume that INFINITY and NAN never occur
        return f"as_type<float>({int(single.view(np.uint32)):#x}u)"
    return f"({single!s}f)" if np.signbit(single) else f"{single!s}f"
