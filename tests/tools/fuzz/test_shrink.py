"""A fault that needs earlier calls keeps just those calls."""

import pytest

from metalrnn._tools.fuzz.case import Recurrent
from metalrnn._tools.fuzz.compare import Problem
from metalrnn._tools.fuzz.shrink import _with_history

HISTORY = tuple(Recurrent(hidden_size=1 + seed % 3, seed=seed) for seed in range(20))
LAST = Recurrent(hidden_size=2, seed=99)


class FailsAfter:
    def __init__(self, culprits):
        self.culprits = set(culprits)

    def afresh(self, case):
        fails = self.culprits <= {call.seed for call in case}
        return Problem("wrong", "", call=len(case) - 1) if fails else None


@pytest.mark.parametrize("culprits", [[0], [19], [7], [3, 11]])
def test_halving_finds_the_earlier_calls_that_matter(culprits):
    case, _ = _with_history(HISTORY, (LAST,), FailsAfter(culprits))
    assert [call.seed for call in case] == [*culprits, LAST.seed]
