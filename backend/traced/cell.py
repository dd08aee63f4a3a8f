"""A traced cell as a value: the code of its two passes, and where each thing lies in its arrays."""

import functools
import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from metalrnn.backend.traced.code import Pass, aligned
from metalrnn.backend.traced.gradients import differentiate
from metalrnn.backend.traced.graph import FUNCTIONS, REDUCTIONS, Graph, Node, post_order
from metalrnn.backend.traced.schedule import Place, Result, schedule

_COSTLY = (*FUNCTIONS, *REDUCTIONS, "div", "product")  # saved, and not computed again


@dataclass(frozen=True, eq=False, repr=False)
class TracedCell:
    """All that the planners know of one. Cells with the same code are the same object."""

    name: str  # a hash of the rest
    forward: Pass
    backward: Pass | None
    y: int  # these three are the widths of the arrays that the passes write
    saved: int
    grads: int

    def code(self, is_backward: bool) -> Pass:
        code = self.backward if is_backward else self.forward
        assert code is not None
        return code


class Step(NamedTuple):
    """What a front end has traced. The first three are "read" nodes, in their arrays' order."""

    state: Sequence[Node]
    steps: Iterable[Node]  # these two may grow while a custom gradient is built
    fixed: Iterable[Node]
    new_state: Sequence[Node]
    outputs: Sequence[Node]


class Gradients(NamedTuple):
    """Where the backward pass leaves each gradient. None stands for zero."""

    steps: list[slice | None]  # in `grads`
    fixed: list[slice | None]  # in the totals
    # For each product: its left side in `saved`, and its own gradient in `grads`.
    products: list[tuple[slice, slice] | None]


class _Columns:
    """Lays nodes side by side in an array, each once."""

    def __init__(self, array: str) -> None:
        self.array, self.width = array, 0
        self.places: dict[Node, Place] = {}

    def add(self, node: Node) -> slice:
        if node not in self.places:
            self.places[node] = self.array, self.width
            self.width += node.width
        return slice(self.places[node][1], self.places[node][1] + node.width)

    def results(self) -> list[Result]:
        return [Result(node, *place) for node, place in self.places.items()]


def build(graph: Graph, step: Step, training: bool) -> tuple[TracedCell, Gradients | None]:
    graph.close_products()
    ends = graph.read("ends", 0, 1)
    y = graph.join(step.outputs)
    leaving = graph.join([ends.choose(0, part) for part in step.new_state])
    results = [Result(y, "y", 0), Result(leaving, "next", 0)]
    saved, grads = _Columns("saved"), _Columns("grads")
    backward = gradients = None
    if training:
        backward, gradients = _backward(step, y, leaving, saved, grads)
    forward = schedule(results + saved.results(), {}, leaving.width, 0)
    return _the_cell(forward, backward, y.width, saved.width, grads.width), gradients


def _backward(
    step: Step, y: Node, leaving: Node, saved: _Columns, grads: _Columns
) -> tuple[Pass, Gradients]:
    """The backward pass is a scan too. Its state is the state's gradient."""
    graph = y.graph
    forward = list(graph.nodes)
    seeds = (y, graph.read("grad_y", 0, y.width)), (leaving, graph.read("state", 0, leaving.width))
    found = differentiate(forward, seeds)

    steps = [grads.add(found[node]) if node in found else None for node in step.steps]
    products: list[tuple[slice, slice] | None] = [None] * len(graph.matrices)
    for node in forward:
        is_used = node.op == "product" and node in found
        if is_used and any(matrix.differentiable for matrix in graph.matrices[node.detail[0]]):
            products[node.detail[0]] = saved.add(node.args[0]), grads.add(found[node])

    entering = [found.get(part) or graph.literal(0).repeat(part.width) for part in step.state]
    results = [*grads.results(), Result(graph.join(entering), "next", 0)]
    fixed: list[slice | None] = []
    totals, first_total = 0, 2 * aligned(leaving.width)
    for node in step.fixed:
        fixed.append(slice(totals, totals + node.width) if node in found else None)
        if node in found:
            results.append(Result(found[node], "work", first_total + totals, "add"))
            totals += node.width

    _save_what_is_needed(forward, [result.node for result in results], saved)
    code = schedule(results, saved.places, leaving.width, totals)
    return code, Gradients(steps, fixed, products)


def _save_what_is_needed(forward: list[Node], results: list[Node], saved: _Columns) -> None:
    """Of the forward nodes that the results use, those that do not follow cheaply from others."""
    needed = set(post_order(results, lambda node: node.args if node.number >= len(forward) else ()))
    at_hand: set[Node] = set()
    for node in forward:
        is_state = node.op == "read" and node.detail[0] == "state"
        can_follow = node.op not in _COSTLY and not is_state and not node.is_pinned
        missing = [arg for arg in node.args if arg not in at_hand]
        if node in needed:  # single numbers take less room than what follows from them
            are_numbers = can_follow and all(arg.width == 1 < node.width for arg in missing)
            for own in missing if are_numbers else [node]:
                saved.add(own)
                at_hand.add(own)
        if node in needed or node in saved.places or (can_follow and not missing):
            at_hand.add(node)


@functools.lru_cache(256)
def _the_cell(forward: Pass, backward: Pass | None, y: int, saved: int, grads: int) -> TracedCell:
    fields = forward, backward, y, saved, grads
    return TracedCell(hashlib.sha256(repr(fields).encode()).hexdigest()[:12], *fields)
