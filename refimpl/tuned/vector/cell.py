"""Routines that take a cell's equations down the rows of one block of hidden units.

A block is `width` units, at most a vector. Matrices are passed as in the matrix routines. A cell
type supplies three functions of vectors; its `memory` is the part of its state that each unit
keeps to itself, and `saved` is what training keeps of a step.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from metalrnn.refimpl.tuned.vector.activations import flushed
from metalrnn.refimpl.tuned.vector.code import Code, Int, Vector

SAVED = 5  # values a unit


class CellGradients(NamedTuple):
    from_x: Sequence[Vector]  # of each gate's share of W_ih x + b_ih
    from_h: Sequence[Vector]  # of each gate's share of W_hh h + b_hh; empty if it is the same
    memory: Vector


class Cell(NamedTuple):
    gates: int
    # (from_x, from_h, memory) -> saved
    activate: Callable[[Sequence[Vector], Sequence[Vector], Vector], Sequence[Vector]]
    # saved -> (h, memory)
    advance: Callable[[Sequence[Vector]], tuple[Vector, Vector]]
    # (saved, grad_h, grad_memory) -> the gradients of the arguments of `activate`
    differentiate: Callable[[Sequence[Vector], Vector, Vector], CellGradients]


def activate(
    code: Code,
    cell: Cell,
    saved: Int,  # (rows, SAVED, width), written; it may lie over from_h
    saved_row: Int,
    from_x: Int,  # (rows, gates, width)
    from_x_row: Int,
    from_x_gate: Int,
    from_h: Int,  # (rows, gates, width)
    from_h_row: Int,
    memory: Int,  # (rows, width)
    memory_row: Int,
    y: Int,  # as in `advance`, for which its rows are prefetched
    y_row: Int,
    order: Int,
    order_step: Int,
    rows: Int,
    width: Int,
) -> None:
    """The first half of a step. Two short loops keep more rows in flight than one long one."""
    part = width * code.itemsize
    for _ in code.whole_or_masked(width):
        with code.loop(rows) as r:
            code.prefetch(y + code.load_word(order + r * order_step) * y_row)
            values = cell.activate(
                _load(code, from_x + r * from_x_row, from_x_gate, cell.gates),
                _load(code, from_h + r * from_h_row, part, cell.gates),
                code.load(memory + r * memory_row),
            )
            _store(code, saved + r * saved_row, part, values)


def advance(
    code: Code,
    cell: Cell,
    saved: Int,  # (rows, SAVED, width)
    saved_row: Int,
    h: Int,  # (rows, width), written
    h_row: Int,
    memory: Int,  # (rows, width), written unless 0
    memory_row: Int,
    y: Int,  # (B, width), which unless 0 takes row r of h in its row order[r]
    y_row: Int,
    order: Int,  # (rows,) int64
    order_step: Int,
    rows: Int,
    width: Int,
) -> None:
    """The second half of a step. The backward pass also uses it, to recover h."""
    for _ in code.whole_or_masked(width):
        with code.loop(rows) as r:
            values = _load(code, saved + r * saved_row, width * code.itemsize, SAVED)
            new_h, new_memory = cell.advance(values)
            code.store(h + r * h_row, new_h)
            with code.when(memory.compare("!=", 0)):
                code.store(memory + r * memory_row, new_memory)
            with code.when(y.compare("!=", 0)):
                code.store(y + code.load_word(order + r * order_step) * y_row, new_h)


def differentiate(
    code: Code,
    cell: Cell,
    saved: Int,  # (rows, SAVED, width)
    saved_row: Int,
    grad_h: Int,  # (rows, width)
    grad_h_row: Int,
    grad_y: Int,  # (rows, width)
    grad_y_row: Int,
    grad_memory: Int,  # (rows, width), updated
    grad_memory_row: Int,
    grad_from_x: Int,  # (rows, gates, width), written
    grad_from_h: Int,  # the same, if the cell's two gradients differ
    grad_row: Int,
    grad_gate: Int,
    rows: Int,
    width: Int,
) -> None:
    """One step backwards."""
    for _ in code.whole_or_masked(width):
        with code.loop(rows) as r:
            gradients = cell.differentiate(
                _load(code, saved + r * saved_row, width * code.itemsize, SAVED),
                flushed(code.load(grad_h + r * grad_h_row) + code.load(grad_y + r * grad_y_row)),
                code.load(grad_memory + r * grad_memory_row),
            )
            _store(code, grad_from_x + r * grad_row, grad_gate, gradients.from_x)
            _store(code, grad_from_h + r * grad_row, grad_gate, gradients.from_h)
            code.store(grad_memory + r * grad_memory_row, flushed(gradients.memory))


def _load(code: Code, address: Int, step: Int, count: int) -> list[Vector]:
    return [code.load(address + step * index) for index in range(count)]


def _store(code: Code, address: Int, step: Int, vectors: Sequence[Vector]) -> None:
    for index, vector in enumerate(vectors):
        code.store(address + step * index, vector)
