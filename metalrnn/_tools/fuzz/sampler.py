"""Weighted choices on Hypothesis's draws. The first alternative is the one to shrink towards."""

import functools
from collections.abc import Sequence
from typing import TypeVar

from hypothesis import strategies as st

from metalrnn._tools.fuzz.arrays import VIEWS
from metalrnn._tools.fuzz.case import View

Item = TypeVar("Item")


def weighted(weights: dict[Item, int]) -> tuple[Item, ...]:
    return tuple(item for item, weight in weights.items() for _ in range(weight))


def _around(boundaries: Sequence[int], weight: int) -> dict[int, int]:
    return {size + side: weight for size in boundaries for side in (-1, 0, 1)}


# Most sizes are tiny, since those cases are quick. The rest lie on both sides of every size at
# which a tile, a vector or a threadgroup fills up or another kernel is chosen.
SIZES = weighted(
    {1: 280, 2: 420, 3: 480, 4: 420, 5: 320, 6: 120, 10: 30}
    | _around((8,), 70)
    | _around((12,), 50)
    | _around((24,), 16)
    | _around((16, 32), 36)
    | _around((48, 96, 192), 5)
    | _around((64, 128), 18)
    | _around((256,), 6)
    | _around((512,), 2)
    | {1023: 1, 1025: 1, 1153: 1}
)
SIZES = tuple(sorted(SIZES))

_VIEWS: tuple[View | None, ...] = (None,) * 9 + tuple((v, a) for v in VIEWS for a in range(3))


@functools.cache
def _below(limit: int) -> st.SearchStrategy[int]:
    return st.integers(0, limit - 1)


class Sampler:
    def __init__(self, draw: st.DrawFn) -> None:
        self.draw = draw

    def below(self, limit: int) -> int:
        return self.draw(_below(limit))

    def pick(self, items: Sequence[Item]) -> Item:
        return items[self.below(len(items))]

    def one_in(self, odds: int) -> bool:
        return self.below(odds) == odds - 1

    def seed(self) -> int:
        return self.below(2**16)

    def size(self) -> int:
        return self.pick(SIZES)

    def view(self) -> View | None:
        return self.pick(_VIEWS)

    def views(self, names: Sequence[str]) -> dict[str, View]:
        if not self.one_in(2):
            return {}
        return {name: view for name in names if (view := self.view())}

    def subset(self, items: Sequence[Item]) -> tuple[Item, ...]:
        bits = self.below(2 ** len(items))
        return tuple(item for place, item in enumerate(items) if bits >> place & 1)
