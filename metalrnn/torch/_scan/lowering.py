"""Turns the recorded calls that depend on the state into a graph that knows no framework."""

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from metalrnn.backend.traced.graph import Graph, Matrix, Node, check_limit, post_order
from metalrnn.torch._scan import elementwise, products, refusals
from metalrnn.torch._scan.refusals import Line, refusal
from metalrnn.torch._scan.rows import MAX_MADE_UP_WEIGHTS, VIEWS, Arranger, MixesRows, Rows
from metalrnn.torch._scan.values import Call, Level, Value, derive, leaves

_MOVES = VIEWS | {"cat", "stack", "repeat", "flip", "roll", "slice_scatter", "select_scatter"}
_MOVES_BY_POSITIONS = ("take", "put")  # memory.py's. The first argument is a constant
_MOST_REDUCTIONS = 16  # of one call. More of them are a product, or elementwise sums


class Lowering(Arranger):
    def __init__(self, B: int, home: torch.device, dtype: torch.dtype) -> None:
        super().__init__(Graph(), B, home, dtype)
        self.state: list[Node] = []

    def add_state(self, value: Value) -> None:
        offset, width = sum(part.width for part in self.state), value.size // self.B
        self.state.append(self.graph.read("state", offset, width, value.differentiable))
        self.rows[value] = Rows(self.state[-1], width)

    def result(self, value: Value, line: Line) -> Node:
        """A tensor that the cell returns, with the batch as its first axis."""
        try:
            return self._at(value, value.shape, value.size // self.B).node
        except MixesRows:
            where = value.call.line if value.call else line
            raise refusal("this result", refusals.MIXES_ROWS, where) from None

    def _at(self, value: Value, shape: Sequence[int], inner: int | None) -> Rows:
        def pending(value: Value) -> list[Value]:
            is_done = value.level is not Level.STATE or value in self.rows
            return [] if is_done else value.sources()

        for own in post_order([value], pending):
            if own.level is Level.STATE and own not in self.rows and own.size:
                assert own.call
                try:
                    self.rows[own] = self._lower(own.call, own)
                except MixesRows:
                    raise refusal(own.call.name, refusals.MIXES_ROWS, own.call.line) from None
        return self.broadcast(value, shape, inner)

    def _lower(self, call: Call, value: Value) -> Rows:
        name, is_first = call.name, value is call.outputs[0]
        if value.dtype is torch.bool:
            name = name.replace("bitwise", "logical")
        if name in _MOVES or name in _MOVES_BY_POSITIONS:
            return self._moved(call, value)
        if name == "custom":
            return self._custom(call, value)
        if value.dtype.is_complex or not is_first:
            raise refusal(name, refusals.UNKNOWN, call.line)
        if name in ("mm", "bmm"):
            return self._product(call)
        if name in ("sum", "amax"):
            return self._reduced(call, "sum" if name == "sum" else "max")
        if name != "_to_copy" and name not in elementwise.RULES:
            raise refusal(name, refusals.UNKNOWN, call.line)

        leader = next(source for source in call.inputs if source.level is Level.STATE)
        first, inner = self.broadcast(leader, value.shape, None)
        if name == "_to_copy":
            return Rows(self._converted(first, leader.dtype, value.dtype, call.line), inner)
        rule = elementwise.RULES[name]
        node = call.run(lambda source: self.broadcast(source, value.shape, inner).node, rule)
        if value.dtype is torch.bool and name == "add":
            node = elementwise.truth(node)
        return Rows(node.repeat(first.width), inner)

    def _converted(self, node: Node, old: torch.dtype, new: torch.dtype, line: Line) -> Node:
        if new is torch.bool:
            return elementwise.truth(node)
        if not old.is_floating_point:
            return node
        if not new.is_floating_point:
            return elementwise.truncated(node)
        if new.itemsize < 4 and new not in (old, self._dtype):
            raise refusal(f"rounding to {new}", refusals.UNKNOWN, line)
        return node

    def _moved(self, call: Call, value: Value) -> Rows:
        positions = call.inputs[0] if call.name in _MOVES_BY_POSITIONS else None

        def move(numbers: Callable[[Value], Tensor]) -> Tensor:
            def given(source: Value) -> Tensor:
                table = source.constant if source is positions else None
                return numbers(source) if table is None else table.cpu()

            results: list[Tensor] = [*leaves(call.run(given), Tensor)]
            return results[call.outputs.index(value)]

        picked = self.move([source for source in call.inputs if source is not positions], move)
        return Rows(self.gather(picked.node, picked.columns), picked.inner)

    def _reduced(self, call: Call, op: str) -> Rows:
        source, (_, axes, *_) = call.inputs[0], (*call.args, None)
        axes = sorted(axis % max(len(source.shape), 1) for axis in axes or range(len(source.shape)))
        count = source.size // call.outputs[0].size
        last = list(range(-len(axes), 0))
        node, columns, inner = self.move([source], lambda n: n(source).movedim(axes, last))
        if inner % count:
            raise MixesRows
        groups = columns.reshape(-1, count)
        is_few, terms_are_slices = count <= _MOST_REDUCTIONS, (groups[1:] - groups[:-1] == 1).all()
        if len(groups) <= min(count, _MOST_REDUCTIONS):
            result = self._each_reduced(node, groups, op)
        elif op == "max" and is_few and (terms_are_slices or len(groups) > _MOST_REDUCTIONS):
            result = elementwise.largest([self.gather(node, term) for term in groups.T])
        elif op == "max":
            result = self._each_reduced(node, groups, op)
        elif count == 1 or is_few and terms_are_slices:
            result = functools.reduce(operator.add, [self.gather(node, term) for term in groups.T])
        else:
            result = self.sums(node, groups)
        return Rows(result, inner // count)

    def _each_reduced(self, node: Node, groups: NDArray[np.int64], op: str) -> Node:
        check_limit("maxima in one call", len(groups), _MOST_REDUCTIONS)
        return self.graph.join([self.gather(node, group).reduce(op) for group in groups])

    def _product(self, call: Call) -> Rows:
        (left, right), shape = call.inputs, call.outputs[0].shape
        if left.level is Level.FIXED:
            return self._at(products.with_matrix_on_the_right(call), shape, None)
        if right.level is Level.FIXED:
            (node, inner), (*_, height, depth), width = self.rows[left], left.shape, shape[-1]
            if inner % depth:
                raise MixesRows
            if self.B == 1 or height * depth % (inner * self.B) == 0:  # all rows share each matrix
                size = node.width * (node.width // depth * width)
                if node.width > depth:
                    check_limit("weights in a block-diagonal matrix", size, MAX_MADE_UP_WEIGHTS)
                whole = products.block_diagonal(right, height // self.B, call)
                matrix = Matrix(whole, whole.shape[1], whole.differentiable)
                return Rows(self.graph.product(node, matrix), inner // depth * width)
        if len(shape) == 2 and self.B > 1 and right.level is Level.STATE is left.level:
            raise MixesRows
        return self._at(products.as_a_sum(call), shape, None)

    def _custom(self, call: Call, value: Value) -> Rows:
        """All of a custom function's outputs are one node, so that its backward runs once."""
        (results, inputs), backward = call.args, call.op
        outputs = [self._own_rows(result) for result in results]
        pairs = zip(inputs, backward.gradients, strict=False)
        routes = [_before_sums(*pair) for pair in pairs if pair[1] is not None]
        sources = [self._own_rows(source, gradient.shape) for source, gradient in routes]

        def parts(whole: Node) -> list[Rows]:
            starts = [sum(rows.node.width for rows in outputs[:n]) for n in range(len(outputs))]
            pairs = zip(starts, outputs, strict=True)
            return [Rows(whole.slice(at, node.width), inner) for at, (node, inner) in pairs]

        def rule(grad: Node) -> list[Node]:
            self.rows.update(zip(backward.incoming, parts(grad), strict=True))
            try:
                pairs = zip(routes, sources, strict=True)
                return [self._at(g, g.shape, rows.inner).node for (_, g), rows in pairs]
            except MixesRows:
                raise refusal("a custom backward", refusals.MIXES_ROWS, call.line) from None

        joined = self.graph.join([rows.node for rows in outputs])
        whole = joined.with_gradient([rows.node for rows in sources], rule)
        self.rows.update(zip(call.outputs, parts(whole), strict=True))
        return self.rows[value]

    def _own_rows(self, value: Value, shape: Sequence[int] | None = None) -> Rows:
        """A hoisted value is taken to have the batch as its first axis."""
        shape = value.shape if shape is None else shape
        inner = None if value in self.rows else torch.Size(shape).numel() // self.B
        return self.broadcast(value, shape, inner)


def _before_sums(source: Value, gradient: Value) -> tuple[Value, Value]:
    """A parameter's gradient for each row, if a custom backward ends by adding up the rows."""
    chain, value = [], gradient
    while source.level is Level.FIXED and value.call and value.call.name in ("sum", "neg", *VIEWS):
        chain.append(value.call)
        value = value.call.inputs[0]
        if chain[-1].name == "sum" and _sums_to(chain, value, source):
            if sum(call.name == "neg" for call in chain) % 2:
                value = derive("neg", torch.neg, [value], value.shape, chain[0].line)
            return source, value
    return source, gradient


def _sums_to(chain: list[Call], terms: Value, source: Value) -> bool:
    """Whether the calls, last first, add up just the axes along which `source` was broadcast."""
    pairs = zip(source.shape[::-1], terms.shape[::-1], strict=False)
    if len(source.shape) > len(terms.shape) or any(own not in (1, size) for own, size in pairs):
        return False
    total = numbers = torch.arange(terms.size, device="cpu").view(terms.shape) ** 2 % 1009
    for call in reversed(chain):
        total = total if call.name == "neg" else call.run({call.inputs[0]: total}.__getitem__)
    return torch.is_tensor(total) and total.equal(numbers.sum_to_size(source.shape))
