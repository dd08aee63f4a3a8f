"""Draws a random cell, and a call of it."""

from metalrnn._tools.fuzz.case import RandomCell, Statement
from metalrnn._tools.fuzz.cell_source import OPERATIONS, OUTPUTS, PRODUCTS
from metalrnn._tools.fuzz.protocol import Abilities
from metalrnn._tools.fuzz.sampler import Sampler, weighted
from metalrnn.backend.cpu.scan_layout import KERNELS
from metalrnn.backend.gpu.scan import ROUTES
from metalrnn.backend.preference import SHORT_LAUNCHES

_COMMON = {"add": 6, "mul": 5, "tanh": 3, "sigmoid": 3, "linear": 8, "slice": 4, "join": 3}
_COMMON |= dict.fromkeys(("layer norm", "product", "wide layer", "three products"), 3)
_OPERATIONS = weighted(dict.fromkeys(OPERATIONS, 1) | _COMMON)
_MOST_STEPS, _MOST_PRODUCTS, _WIDEST = 14, 5, 300


def draw_cell(sampler: Sampler, abilities: Abilities) -> RandomCell:
    # Most widths are the same, as in real cells, so that values meet without being cut.
    usual = min(sampler.size(), _WIDEST)

    def width() -> int:
        return min(sampler.size(), _WIDEST) if sampler.one_in(3) else usual

    def widths(counts: dict[int, int]) -> tuple[int, ...]:
        return tuple(width() for _ in range(sampler.pick(weighted(counts))))

    x, state, constants = widths({1: 3, 2: 1}), widths({1: 3, 2: 3, 3: 1}), widths({0: 2, 1: 1})
    count, body = len(x + state + constants), list[Statement]()
    unused = [len(x), 0, *range(len(x) + 1, count)]

    def value() -> int:
        """Mostly one that nothing uses yet, so that little of the cell is dead code."""
        if unused and not sampler.one_in(3):
            return unused.pop(-1 if body and not sampler.one_in(3) else 0)
        return sampler.below(count + len(body))

    for _ in range(1 + sampler.below(_MOST_STEPS)):
        op = sampler.pick(_OPERATIONS)
        if sum(step.op in PRODUCTS for step in body) >= _MOST_PRODUCTS and op in PRODUCTS:
            op = "add"
        template = OPERATIONS[op]
        inputs = tuple(value() for name in ("a", "b", "other", "c") if f"{{{name}}}" in template)
        options = {"size": width()} if "{W}" in template or "{n}" in template else {}
        options |= {"start": sampler.size()} if "{k}" in template else {}
        body.append(Statement(op, inputs, options))
        unused.append(count + len(body) - 1)

    T, B = 1 + sampler.below(7), sampler.pick((1, 2, 2, 3, 3, 4, 5, 7, 9, 13))
    places = [(t, b) for t in range(T) for b in range(B)]
    routes = tuple(KERNELS.values()) if abilities.device == "cpu" else ROUTES[1:]
    return RandomCell(
        steps=T,
        batch=B,
        x=x,
        state=state,
        constants=constants,
        body=tuple(body),
        new_state=tuple(unused.pop() if unused else value() for _ in state),
        output=sampler.pick(("", *OUTPUTS)),
        dtype="float64" if abilities.float64 and sampler.one_in(4) else "float32",
        training=not sampler.one_in(6),
        reverse=sampler.one_in(3),
        batch_first=sampler.one_in(4),
        lengths=tuple(sampler.below(T + 1) for _ in range(B)) if sampler.one_in(3) else None,
        resets=tuple({sampler.pick(places): 0 for _ in range(B)}) if sampler.one_in(4) else None,
        seed=sampler.seed(),
        prefer=(sampler.pick(routes),) * sampler.below(2) + (SHORT_LAUNCHES,) * sampler.one_in(4),
    )
