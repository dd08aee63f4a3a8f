"""One step of a cell as a graph. Each node is a vector of floats for one row of the batch.

A node of width 1 may meet a node of any width in an elementwise operation. Truth is 1 or 0.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

MAX_WIDTH = 1 << 16
MAX_PRODUCTS = 16  # in one pass. Products with the same left side count as one
MAX_INSTRUCTIONS = 3000  # in the code of one pass

# The other elementwise operations are "add", "sub", "mul", "div", "neg", "abs" and "where".
FUNCTIONS = ("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "atan", "erf", "tanh", "sigmoid")
FLAT = ("floor", "lt", "le", "eq")  # their gradient is zero
REDUCTIONS = ("sum", "max")
VIEWS = ("slice", "join", "repeat", "stop", "custom")  # they compute nothing

Operand: TypeAlias = "Node | float"
# From the gradient of a node to that of each of its inputs, or None for zero.
Rule: TypeAlias = Callable[["Node"], Sequence["Node | None"]]

Item = TypeVar("Item", bound=Hashable)


class TooLarge(NotImplementedError):
    """A cell is past one of the limits."""


@dataclass(eq=False, repr=False, slots=True)
class Node:
    graph: "Graph"
    number: int  # higher than those of its arguments
    op: str
    args: tuple["Node", ...]
    width: int
    # "read": (array, offset). "literal": its repr. "slice": its start. "custom": (inputs, rule).
    # "product": (its index in `Graph.matrices`, whether it takes the transpose).
    detail: Any
    differentiable: bool
    seams: set[int]  # the columns at which a join that it is made from changes parts
    is_pinned: bool = False  # see `pin`

    def __add__(self, other: Operand) -> "Node":
        return self.graph.apply("add", self, other)

    def __sub__(self, other: Operand) -> "Node":
        return self.graph.apply("sub", self, other)

    def __rsub__(self, other: float) -> "Node":
        return self.graph.apply("sub", other, self)

    def __mul__(self, other: Operand) -> "Node":
        return self.graph.apply("mul", self, other)

    def __truediv__(self, other: Operand) -> "Node":
        return self.graph.apply("div", self, other)

    def __rtruediv__(self, other: float) -> "Node":
        return self.graph.apply("div", other, self)

    def __neg__(self) -> "Node":
        return self.apply("neg")

    def __abs__(self) -> "Node":
        return self.apply("abs")

    def __lt__(self, other: Operand) -> "Node":
        return self.graph.apply("lt", self, other)

    def __le__(self, other: Operand) -> "Node":
        return self.graph.apply("le", self, other)

    def __gt__(self, other: Operand) -> "Node":
        return self.graph.apply("lt", other, self)

    def __ge__(self, other: Operand) -> "Node":
        return self.graph.apply("le", other, self)

    __radd__, __rmul__ = __add__, __mul__

    def equals(self, other: Operand) -> "Node":
        return self.graph.apply("eq", self, other)

    def choose(self, yes: Operand, no: Operand) -> "Node":
        return self.graph.apply("where", self, yes, no)

    def apply(self, op: str) -> "Node":
        return self.graph.apply(op, self)

    def reduce(self, op: str) -> "Node":
        """The sum or the maximum along the row."""
        if op == "max" and self.width > 1:
            self.pin()
        return self if self.width == 1 else self.graph.node(op, (self,), 1)

    def pin(self) -> None:
        """Have these values computed once, and read from memory by all that use them.

        A compiler may round one formula differently in two places, and then no value would equal
        the maximum of them all.
        """
        for node in post_order([self], lambda node: node.args if node.op in VIEWS else ()):
            if node.args and node.op not in (*VIEWS, *REDUCTIONS, "product"):
                node.is_pinned = True

    def slice(self, start: int, width: int) -> "Node":
        if width == self.width and self.op != "product":  # a product may yet grow wider
            return self
        if self.op == "slice":
            return self.args[0].slice(self.detail + start, width)
        if self.op == "repeat":
            return self.args[0].repeat(width)
        if self.op != "join":
            return self.graph.node("slice", (self,), width, start)
        parts, end = [], start + width
        for part in self.args:
            low, high = max(start, 0), min(end, part.width)
            parts += [part.slice(low, high - low)] if low < high else []
            start, end = start - part.width, end - part.width
        return self.graph.join(parts)

    def repeat(self, width: int) -> "Node":
        """At a width that it already has, or from a width of 1."""
        return self if width == self.width else self.graph.node("repeat", (self,), width)

    def stop(self) -> "Node":
        """The same values, through which no gradient flows."""
        return self.graph.node("stop", (self,), self.width) if self.differentiable else self

    def with_gradient(self, inputs: Sequence["Node"], rule: Rule) -> "Node":
        """The same values, whose gradient goes to `inputs` by a rule of its own."""
        node = self.graph.node("custom", (self,), self.width, (tuple(inputs), rule))
        node.differentiable = any(source.differentiable for source in inputs)
        return node


@dataclass(frozen=True)
class Matrix:
    """The right side of a product, (the left side's width, `width`)."""

    handle: Any  # the front end's
    width: int
    differentiable: bool


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.matrices: list[list[Matrix]] = []  # for each product: those that lie side by side
        self._known: dict[Hashable, Node] = {}
        self._open_products: dict[Node, Node] = {}  # by their left sides

    def node(self, op: str, args: tuple[Node, ...], width: int, detail: Any = None) -> Node:
        """A new node, or the one that is already the same."""
        key = op, args, width, detail
        if key not in self._known:
            flows = op not in (*FLAT, "stop") and any(arg.differentiable for arg in args)
            self._known[key] = self._new(op, args, width, detail, flows)
        return self._known[key]

    def read(self, array: str, offset: int, width: int, differentiable: bool = False) -> Node:
        return self._new("read", (), width, (array, offset), differentiable)

    def literal(self, value: float) -> Node:
        return self.node("literal", (), 1, repr(float(value)))

    def apply(self, op: str, *operands: Operand) -> Node:
        """An elementwise operation. What is the same along the row is computed once."""
        args = [a if isinstance(a, Node) else self.literal(a) for a in operands]
        width = max(arg.width for arg in args)
        assert all(arg.width in (1, width) for arg in args)
        args = [arg.args[0] if arg.op == "repeat" else arg for arg in args]
        return self.node(op, tuple(args), max(arg.width for arg in args)).repeat(width)

    def join(self, parts: Sequence[Node]) -> Node:
        flat = [item for part in parts for item in (part.args if part.op == "join" else [part])]
        if len(flat) == 1:
            return flat[0]
        return self.node("join", tuple(flat), sum(part.width for part in flat))

    def product(self, left: Node, matrix: Matrix) -> Node:
        """left @ matrix. All products of one left side become a single wider one."""
        if left not in self._open_products:
            detail = len(self.matrices), False
            self._open_products[left] = self._new("product", (left,), 0, detail, False)
            self.matrices.append([])
        whole = self._open_products[left]
        self.matrices[whole.detail[0]].append(matrix)
        whole.width += matrix.width
        whole.differentiable |= left.differentiable or matrix.differentiable
        return whole.slice(whole.width - matrix.width, matrix.width)

    def close_products(self) -> None:
        """Keep the products that there are at their widths."""
        self._open_products.clear()

    def _new(self, op: str, args: tuple[Node, ...], width: int, detail: Any, flows: bool) -> Node:
        check_limit("floats in a row of one tensor", width, MAX_WIDTH)
        seams = {seam for seam in _seams(op, args, detail) if 0 < seam < width}
        self.nodes.append(Node(self, len(self.nodes), op, args, width, detail, flows, seams))
        return self.nodes[-1]


def _seams(op: str, args: tuple[Node, ...], detail: Any) -> Iterator[int]:
    start = -detail if op == "slice" else 0
    for arg in args if op != "product" else ():
        yield from (start + seam for seam in (0, *arg.seams))
        start += arg.width if op == "join" else 0


def check_limit(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise TooLarge(f"it needs at least {count:,} {what}, and the limit is {limit:,}")


def post_order(roots: Iterable[Item], sources: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """All that the roots need, each after its sources. A long chain would overflow a recursion."""
    done: list[Item] = []
    started: set[Item] = set()
    pending = [(root, False) for root in roots][::-1]
    while pending:
        item, is_ready = pending.pop()
        if is_ready:
            done.append(item)
        elif item not in started:
            started.add(item)
            pending.append((item, True))
            pending += [(source, False) for source in sources(item)][::-1]
    return done
