"""Reverse-mode differentiation of a graph, into further nodes of the same graph."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

from metalrnn.backend.traced.graph import Node

# From the gradient g of y = op(*args): that of each argument.
_RULES: dict[str, Callable[..., list[Node | None]]] = {
    "add": lambda g, y, a, b: [g, g],
    "sub": lambda g, y, a, b: [g, -g],
    "mul": lambda g, y, a, b: [g * b, g * a],
    "div": lambda g, y, a, b: [g / b, -g * (y / b)],
    "neg": lambda g, y, x: [-g],
    "abs": lambda g, y, x: [g * ((x > 0) - (x < 0))],
    "where": lambda g, y, condition, a, b: [None, condition.choose(g, 0), condition.choose(0, g)],
    "exp": lambda g, y, x: [g * y],
    "expm1": lambda g, y, x: [g * (y + 1)],
    "log": lambda g, y, x: [g / x],
    "log1p": lambda g, y, x: [g / (x + 1)],
    "sqrt": lambda g, y, x: [g / (2 * y)],
    "sin": lambda g, y, x: [g * x.apply("cos")],
    "cos": lambda g, y, x: [-g * x.apply("sin")],
    "atan": lambda g, y, x: [g / (x * x + 1)],
    "erf": lambda g, y, x: [g * (2 / math.sqrt(math.pi) * (-x * x).apply("exp"))],
    "tanh": lambda g, y, x: [g * (1 - y * y)],
    "sigmoid": lambda g, y, x: [g * (y * (1 - y))],
    "repeat": lambda g, y, x: [g],
    "sum": lambda g, y, x: [g],
    "max": lambda g, y, x: [x.equals(y) * (g / x.equals(y).reduce("sum"))],  # ties share it
}


def differentiate(forward: list[Node], seeds: Iterable[tuple[Node, Node]]) -> dict[Node, Node]:
    """The gradient of each node that has one, from those of some (node, gradient) pairs."""
    # A node's gradient comes in parts, each for the columns from some start on.
    parts: dict[Node, list[tuple[int, Node]]] = defaultdict(list)
    for node, gradient in seeds:
        parts[node].append((0, gradient))
    gradients = {}
    for node in reversed(forward):
        if node.differentiable and node in parts:
            gradients[node] = _added_up(parts[node], node.width)
            for source, start, part in _passed_on(node, gradients[node]):
                parts[source].append((start, part))
    return gradients


def _added_up(parts: list[tuple[int, Node]], width: int) -> Node:
    graph = parts[0][1].graph
    edges = {0, width, *(edge for start, part in parts for edge in (start, start + part.width))}
    sums = []
    for low, high in pairwise(sorted(edges)):
        terms = [p.slice(low - at, high - low) for at, p in parts if at <= low < at + p.width]
        zeros = graph.literal(0).repeat(high - low)
        sums.append(functools.reduce(operator.add, terms) if terms else zeros)
    return graph.join(sums)


def _passed_on(node: Node, gradient: Node) -> Iterator[tuple[Node, int, Node]]:
    """(source, first column, gradient) for each source that takes one."""
    if node.op == "slice":
        yield node.args[0], node.detail, gradient
    elif node.op == "join":
        start = 0
        for part in node.args:
            yield part, 0, gradient.slice(start, part.width)
            start += part.width
    elif node.op == "product":
        (left,), (index, _) = node.args, node.detail
        back = node.graph.node("product", (gradient,), left.width, (index, True))
        yield left, 0, back
    elif node.op != "read":
        if node.op == "custom":
            sources, found = node.detail[0], node.detail[1](gradient)
        else:
            sources, found = node.args, _RULES[node.op](gradient, node, *node.args)
        for source, part in zip(sources, found, strict=True):
            if part is not None and source.differentiable:
                yield (
                    source,
                    0,
                    part.reduce("sum") if source.width == 1 else part.repeat(source.width),
                )
