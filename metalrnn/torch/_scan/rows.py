"""Finds where each row of the batch lies in a tensor, and which of its elements go where.

In row-major order a tensor is (outer, B, inner), and a row's node has its outer * inner columns.
To follow an operator that moves elements, each element is given a number, and torch moves the
numbers. So no such operator needs a rule of its own, and one that mixes rows is always caught.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from metalrnn.backend.traced.graph import MAX_WIDTH, Graph, Matrix, Node, check_limit
from metalrnn.torch._scan.values import Level, Value, constant, leaves

# Operators that only move the elements of their one tensor.
VIEWS = {"view", "_unsafe_view", "alias", "clone", "expand", "t", "transpose", "permute"}
VIEWS |= {"squeeze", "unsqueeze", "slice", "narrow", "select", "unbind", "diagonal", "unfold"}
VIEWS |= {"split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"}

MAX_RUNS = 32  # of columns. A finer shuffle is a product with a matrix of zeros and ones
MAX_MADE_UP_WEIGHTS = 1 << 24  # in such a matrix, or in a block-diagonal one


class MixesRows(Exception):
    pass


class Rows(NamedTuple):
    node: Node
    inner: int


class Operand(NamedTuple):
    """A hoisted value, as the loop reads it."""

    value: Value
    inner: int  # 0 if every row reads all of it


class Picked(NamedTuple):
    """A tensor as some columns of a node."""

    node: Node
    columns: NDArray[np.int64]
    inner: int


class Arranger:
    def __init__(self, graph: Graph, B: int, home: torch.device, dtype: torch.dtype) -> None:
        self.graph, self.B, self._home, self._dtype = graph, B, home, dtype
        self.rows: dict[Value, Rows] = {}  # of the values that depend on the state
        self.operands: dict[Level, dict[Operand, Node]] = {Level.STEP: {}, Level.FIXED: {}}

    def broadcast(self, value: Value, shape: Sequence[int], inner: int | None) -> Rows:
        """A value of any level at a shape, with the given `inner` or else its own."""
        own = self.rows.get(value)
        if own and value.shape == shape and inner in (None, own.inner):
            return own
        picked = self.move([value], lambda numbers: numbers(value).expand(shape), inner)
        return Rows(self.gather(picked.node, picked.columns), picked.inner)

    def move(
        self,
        values: Sequence[Value],
        function: Callable[[Callable[[Value], Tensor]], Tensor],
        inner: int | None = None,
    ) -> Picked:
        """What `function` makes of some values. It is given a way to get their numbers."""
        starts: dict[Value, int] = {}
        for root in map(_root, values):
            starts.setdefault(root, sum(earlier.size for earlier in starts))

        def numbers(value: Value) -> Tensor:
            if value in starts:
                first = starts[value]
                return torch.arange(first, first + value.size, device="cpu").view(value.shape)
            assert value.call
            return [*leaves(value.call.run(numbers), Tensor)][value.call.outputs.index(value)]  # type: ignore[no-any-return]

        moved = function(numbers)
        width, rest = divmod(moved.numel(), self.B)
        check_limit("floats in a row of one tensor", width, MAX_WIDTH)
        flat = moved.reshape(-1).numpy()
        for own in [inner] if inner else [n for n in range(width, 0, -1) if width % n == 0]:
            if not rest and (picked := self._pick(flat.reshape(-1, self.B, own), starts)):
                return picked
        raise MixesRows

    def gather(self, node: Node, columns: NDArray[np.int64]) -> Node:
        steps, at = np.append(np.diff(columns), -1), 0
        runs: list[Node] = []
        while at < len(columns) and len(runs) < MAX_RUNS:
            length = 1 + int(np.argmax(steps[at:] != steps[at])) if steps[at] in (0, 1) else 1
            runs.append(node.slice(int(columns[at]), length if steps[at] else 1).repeat(length))
            at += length
        joined = self.graph.join(runs)  # a run that crosses the seam of a join is several
        if at == len(columns) and len(joined.seams) <= max(MAX_RUNS - 1, len(node.seams)):
            return joined
        return self.sums(node, columns[:, None])

    def sums(self, node: Node, columns: NDArray[np.int64]) -> Node:
        """The sum of each row of `columns`, by one product."""
        first, depth = int(columns.min()), int(np.ptp(columns)) + 1
        check_limit("weights to rearrange a row", depth * len(columns), MAX_MADE_UP_WEIGHTS)
        matrix = np.zeros((depth, len(columns)), np.float32)
        np.add.at(matrix, (columns - first, np.arange(len(columns))[:, None]), 1)
        weights = constant(torch.from_numpy(matrix).to(self._home, self._dtype))
        return self.graph.product(node.slice(first, depth), Matrix(weights, len(columns), False))

    def _pick(self, numbers: NDArray[np.int64], starts: dict[Value, int]) -> Picked | None:
        """None unless each row of `numbers`, (outer, B, inner), comes from that row alone."""
        B, first = self.B, numbers[:, 0].reshape(-1)
        steps = numbers[:, min(1, B - 1)] - numbers[:, 0]
        if not (np.diff(numbers, axis=1) == steps[:, None]).all():
            return None
        columns, sources, width = np.empty_like(first), [], 0
        for value, start in starts.items():
            own = (start <= first) & (first < start + value.size)
            if not own.any():
                continue
            at, step = first[own] - start, steps.reshape(-1)[own]
            inner = int(step[0]) if B > 1 else value.size * (value.level is not Level.FIXED)
            if (step != step[0]).any() or not self._can_have(value, inner):
                return None
            if inner and (at // inner % B).any():
                return None
            columns[own] = width + (at // (inner * B) * inner + at % inner if inner else at)
            sources.append(Operand(value, inner))
            width += value.size // (B if inner else 1)
        return Picked(self.graph.join([*map(self._node, sources)]), columns, numbers.shape[2])

    def _can_have(self, value: Value, inner: int) -> bool:
        if value in self.rows:
            return inner == self.rows[value].inner
        if inner == 0:
            return value.level is Level.FIXED
        return inner > 0 and value.size % (inner * self.B) == 0

    def _node(self, operand: Operand) -> Node:
        value, inner = operand
        if value in self.rows:
            return self.rows[value].node
        width = value.size // (self.B if inner else 1)
        if (number := _uniform(value)) is not None:
            return self.graph.literal(number).repeat(width)
        known = self.operands[value.level]
        if operand not in known:
            array = "steps" if value.level is Level.STEP else "fixed"
            offset = sum(node.width for node in known.values())
            known[operand] = self.graph.read(array, offset, width, value.differentiable)
        return known[operand]


def _root(value: Value) -> Value:
    """The loop reads the gates of a hoisted product where they lie, and not as copies."""
    while value.level is Level.STEP and value.call and value.call.name in VIEWS:
        value = value.call.inputs[0]
    return value


def _uniform(value: Value) -> Any:
    """The one number in a tensor that the cell spells out, if all its elements are the same."""
    while value.call and value.call.name in VIEWS:
        value = value.call.inputs[0]
    tensor = value.constant
    if tensor is None or not bool((tensor == tensor.reshape(-1)[0]).all()):
        return None
    return tensor.reshape(-1)[0].item()
