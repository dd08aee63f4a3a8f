"""Routines that take a cell's equations down the rows of one block of hidden units.

A block is `width` units, at most a vector. Matrices are passed as in the matrix routines. The
`local` state is the part that each unit keeps to itself: its states besides h, and then h too if
the cell reads it. `saved` is what training keeps of a step.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from metalrnn.refimpl.tuned.vector.activations import flushed
from metalrnn.refimpl.tuned.vector.code import Code, Int, Vector

Vectors: TypeAlias = Sequence[Vector]


class CellGradients(NamedTuple):
    from_x: Vectors  # of each gate's share of W_ih x + b_ih
    from_h: Vectors  # of each gate's share of W_hh h + b_hh; empty unless some gates are split
    local: Vectors


class Equations(NamedTuple):
    """A cell, as three functions of vectors."""

    # (from_x, from_h, local) -> saved
    activate: Callable[[Vectors, Vectors, Vectors], Vectors]
    # saved -> (h, local)
    advance: Callable[[Vectors], tuple[Vector, Vectors]]
    # (saved, grad_h, grad_local) -> the gradients of the arguments of `activate`
    differentiate: Callable[[Vectors, Vector, Vectors], CellGradients]


class Counts(NamedTuple):
    """How many vectors a cell's equations have for the gates, the local state and `saved`."""

    gates: int
    local: int
    saved: int


def activate(
    code: Code,
    cell: Equations,
    counts: Counts,
    saved: Int,  # (rows, values, width), written; it may lie over from_h
    saved_row: Int,
    from_x: Int,  # (rows, gates, width)
    from_x_row: Int,
    from_x_gate: Int,
    from_h: Int,  # (rows, gates, width)
    from_h_row: Int,
    local: Int,  # (rows, parts, width)
    local_row: Int,
    local_part: Int,
    y: Int,  # as in `advance`, for which its rows are prefetched
    y_row: Int,
    order: Int,
    order_step: Int,
    rows: Int,
    width: Int,
) -> None:
    """The first half of a step. In two short loops, the CPU overlaps more rows than in one."""
    part = width * code.itemsize
    for _ in code.whole_or_masked(width):
        with code.loop(rows) as r:
            code.prefetch(y + code.load_word(order + r * order_step) * y_row)
            values = cell.activate(
                _load(code, from_x + r * from_x_row, from_x_gate, counts.gates),
                _load(code, from_h + r * from_h_row, part, counts.gates),
                _load(code, local + r * local_row, local_part, counts.local),
            )
            _store(code, saved + r * saved_row, part, values)


def advance(
    code: Code,
    cell: Equations,
    counts: Counts,
    saved: Int,  # (rows, values, width)
    saved_row: Int,
    h: Int,  # (rows, width), written
    h_row: Int,
    local: Int,  # (rows, parts, width), written unless 0
    local_row: Int,
    local_part: Int,
    y: Int,  # (B, width), written unless 0: row r of h goes to its row order[r]
    y_row: Int,
    order: Int,  # (rows,) int64
    order_step: Int,
    rows: Int,
    width: Int,
) -> None:
    """The second half of a step. The backward pass also uses it, to recover h."""
    for _ in code.whole_or_masked(width):
        with code.loop(rows) as r:
            values = _load(code, saved + r * saved_row, width * code.itemsize, counts.saved)
            new_h, new_local = cell.advance(values)
            code.store(h + r * h_row, new_h)
            with code.when(local.compare("!=", 0)):
                _store(code, local + r * local_row, local_part, new_local)
            with code.when(y.compare("!=", 0)):
                code.store(y + code.load_word(order + r * order_step) * y_row, new_h)


def differentiate(
    code: Code,
    cell: Equations,
    counts: Counts,
    saved: Int,  # (rows, values, width)
    saved_row: Int,
    grad_h: Int,  # (rows, width)
    grad_h_row: Int,
    grad_y: Int,  # (rows, width)
    grad_y_row: Int,
    grad_local: Int,  # (rows, parts, width), updated
    grad_local_row: Int,
    grad_local_part: Int,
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
                _load(code, saved + r * saved_row, width * code.itemsize, counts.saved),
                flushed(code.load(grad_h + r * grad_h_row) + code.load(grad_y + r * grad_y_row)),
                _load(code, grad_local + r * grad_local_row, grad_local_part, counts.local),
            )
            _store(code, grad_from_x + r * grad_row, grad_gate, gradients.from_x)
            _store(code, grad_from_h + r * grad_row, grad_gate, gradients.from_h)
            onward = [*map(flushed, gradients.local)]
            _store(code, grad_local + r * grad_local_row, grad_local_part, onward)


def _load(code: Code, address: Int, step: Int, count: int) -> list[Vector]:
    return [code.load(address + step * index) for index in range(count)]


def _store(code: Code, address: Int, step: Int, vectors: Vectors) -> None:
    for index, vector in enumerate(vectors):
        code.store(address + step * index, vector)
