"""Cuts the graph of one pass into phases, and writes their code.

A reduction or a product needs all of its argument, so it ends a stage, as a pinned value does.
Any other value is computed in the first stage that uses it, and kept in `work` if a later one uses
it too. Slices and joins turn into offsets, so that the gates of an LSTM, say, all meet in one loop
over its hidden units.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeAlias

from metalrnn.backend.traced.code import Instruction, Loop, Pass, Phase, Product, Write, aligned
from metalrnn.backend.traced.graph import (
    MAX_INSTRUCTIONS,
    MAX_PRODUCTS,
    REDUCTIONS,
    VIEWS,
    Node,
    check_limit,
    post_order,
)

_ENDS_A_STAGE = (*REDUCTIONS, "product")
_MOST_OPTIONAL_CUTS = 16

Place: TypeAlias = tuple[str, int]  # an array, and an offset in it
# A node from a column on, and whether the column moves with the loop.
_Element: TypeAlias = tuple[Node, int, bool]


class Result(NamedTuple):
    node: Node
    array: str
    offset: int
    how: str = "set"  # as in `Write`


def schedule(
    results: Sequence[Result], saved: Mapping[Node, Place], state: int, totals: int
) -> Pass:
    """`saved` has the nodes that are read, not computed. `state` and `totals` are widths."""
    return _Scheduler(results, saved, 2 * aligned(state) + aligned(totals)).finish(state, totals)


class _Scheduler:
    def __init__(self, results: Sequence[Result], saved: Mapping[Node, Place], work: int) -> None:
        self._saved, self._work, self._instructions = saved, work, 0
        self._nodes = post_order([result.node for result in results], self._sources)
        self._results: dict[int, list[Result]] = defaultdict(list)  # by stage
        self._products: dict[int, list[Product]] = defaultdict(list)  # by the stage before them
        self._kept: dict[Node, tuple[int, int]] = {}  # from which stage on, and where in `work`
        self._place_results(results)
        self._keep_for_later_stages()
        self._cuts = self._find_cuts()

    def finish(self, state: int, totals: int) -> Pass:
        phases, stages = [], []
        last = max(self._results)
        for stage in range(last + 1):
            if self._results[stage]:
                stages.append(tuple(self._loops(stage)))
            if self._products[stage] or stage == last:
                phases.append(Phase(tuple(stages), tuple(self._products[stage])))
                stages = []
        return Pass(tuple(phases), state, totals, self._work)

    def _sources(self, node: Node) -> tuple[Node, ...]:
        return () if node in self._saved else node.args

    def _ends_a_stage(self, node: Node) -> bool:
        return (node.op in _ENDS_A_STAGE or node.is_pinned) and node not in self._saved

    def _room(self, width: int) -> int:
        self._work += aligned(width)
        return self._work - aligned(width)

    def _place_results(self, results: Sequence[Result]) -> None:
        """Reductions and products come as early as they can. The results join their stages."""
        ready: dict[Node, int] = {}
        for node in self._nodes:
            stage = ready[node] = max(map(ready.__getitem__, self._sources(node)), default=0)
            if not self._ends_a_stage(node):
                continue
            ready[node], argument, out = stage + 1, node.args[0], self._room(node.width)
            self._kept[node] = stage + 1, out
            if node.is_pinned:
                self._results[stage].append(Result(node, "work", out))
                continue
            if node.op in REDUCTIONS:
                self._results[stage].append(Result(argument, "work", out, node.op))
                continue
            left = self._in_state(argument)
            if left is None:
                left = "work", self._room(argument.width)
                self._results[stage].append(Result(argument, *left))
            index, transposed = node.detail
            product = Product(index, transposed, *left, out, argument.width, node.width)
            self._products[stage].append(product)
        check_limit("matrix products", sum(map(len, self._products.values())), MAX_PRODUCTS)
        stages = {*self._results, max(ready.values())}
        for result in results:
            self._results[min(s for s in stages if s >= ready[result.node])].append(result)

    def _in_state(self, left: Node) -> Place | None:
        """Where a product can read its left side as it lies, in whole and aligned quads."""
        node, start = left, 0
        while node.op in ("slice", "stop", "custom") and node not in self._saved:
            node, start = node.args[0], start + (node.detail if node.op == "slice" else 0)
        if node.op != "read" or node in self._saved:
            return None
        array, offset = node.detail[0], node.detail[1] + start
        return (array, offset) if array == "state" and offset % 4 == left.width % 4 == 0 else None

    def _keep_for_later_stages(self) -> None:
        used_in: dict[Node, set[int]] = defaultdict(set)
        for stage, results in self._results.items():
            for result in results:
                used_in[result.node].add(stage)
        for node in reversed(self._nodes):
            stages = used_in[node]
            if node.op in _ENDS_A_STAGE or not self._sources(node):
                continue
            if node.is_pinned:
                stages = {min(stages)}
            # A single number is cheaper to compute again than to pass from thread to thread.
            if len(stages) > 1 and node.op not in VIEWS and node.width > 1:
                first, offset = min(stages), self._room(node.width)
                self._kept[node], stages = (first + 1, offset), {first}
                self._results[first].append(Result(node, "work", offset))
            for source in node.args:
                used_in[source] |= stages

    def _parts(self, node: Node) -> Iterator[tuple[Node, int]]:
        """The sources whose columns line up with a node's, each with its first column's place."""
        if node.op == "slice" and node not in self._saved:
            yield node.args[0], -node.detail
        elif node.op == "join":
            starts = accumulate((part.width for part in node.args), initial=0)
            yield from zip(self._sources(node), starts, strict=False)
        elif node.op not in _ENDS_A_STAGE:
            yield from ((source, 0) for source in self._sources(node) if source.width > 1)

    def _find_cuts(self) -> dict[Node, list[int]]:
        """The columns at which each node is cut into runs, its two ends included.

        A run cannot cross the seam of a join. It also ends where the runs of the node's users do,
        so that it shares their loop, and is not computed twice.
        """
        needed: dict[Node, set[int]] = {}
        for node in self._nodes:
            seams = {cut + at for source, at in self._parts(node) for cut in needed[source]}
            needed[node] = {0, node.width, *(cut for cut in seams if 0 < cut < node.width)}
        wished: dict[Node, set[int]] = defaultdict(set)
        for node in reversed(self._nodes):
            if len(wished[node]) <= _MOST_OPTIONAL_CUTS:
                needed[node] |= wished[node]
            for source, at in self._parts(node):
                wished[source] |= {cut - at for cut in needed[node] if 0 < cut - at < source.width}
        return {node: sorted(cuts) for node, cuts in needed.items()}

    def _loops(self, stage: int) -> Iterator[Loop]:
        """One for all runs of the same length."""
        runs: dict[int, list[tuple[Result, int]]] = defaultdict(list)
        for result in self._results[stage]:
            for start, end in pairwise(self._cuts[result.node]):
                runs[end - start].append((result, start))
        for length, own in runs.items():
            roots = [(result.node, start, length > 1) for result, start in own]
            instructions, numbers = self._code(roots, stage)
            writes = [
                Write(how, numbers[root], array, offset + (0 if how in REDUCTIONS else root[1]))
                for root, ((_, array, offset, how), _) in zip(roots, own, strict=True)
            ]
            self._instructions += len(instructions) + len(writes)
            check_limit("instructions in a pass", self._instructions, MAX_INSTRUCTIONS)
            yield Loop(length, instructions, tuple(writes))

    def _code(
        self, roots: list[_Element], stage: int
    ) -> tuple[tuple[Instruction, ...], dict[_Element, int]]:
        """A loop's instructions, and the one that gives each element."""

        def place(node: Node) -> Place | None:
            if node in self._kept and stage >= self._kept[node][0]:
                return "work", self._kept[node][1]
            return self._saved.get(node, node.detail if node.op == "read" else None)

        def sources(element: _Element) -> list[_Element]:
            node, column, moves = element
            if place(node):
                return []
            if node.op in ("slice", "join"):
                part, at = [pair for pair in self._parts(node) if pair[1] <= column][-1]
                return [(part, column - at, moves and part.width > 1)]
            return [(a, column, moves) if a.width > 1 else (a, 0, False) for a in node.args]

        def counted(element: _Element) -> list[_Element]:
            """Slices that overlap can make a short graph very long."""
            visited.add(element)
            check_limit("instructions in a pass", len(visited) // 4, MAX_INSTRUCTIONS)
            return sources(element)

        visited: set[_Element] = set()
        code: dict[Instruction, int] = {}
        varies: dict[int, bool] = {}
        numbers: dict[_Element, int] = {}
        for element in post_order(roots, counted):
            node, column, moves = element
            args = tuple(numbers[source] for source in sources(element))
            if found := place(node):
                op = node.op if node.op in REDUCTIONS and found[0] == "work" else "read"
                instruction = Instruction(op, (), moves, found[0], found[1] + column)
            elif node.op in VIEWS:
                numbers[element] = args[0]
                continue
            else:
                text = node.detail if node.op == "literal" else ""
                instruction = Instruction(node.op, args, any(varies[a] for a in args), text)
            numbers[element] = code.setdefault(instruction, len(code))
            varies[numbers[element]] = instruction.varies
        return tuple(code), numbers
