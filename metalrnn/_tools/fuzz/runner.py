"""The search: case after case, until one fails."""

import itertools
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from metalrnn._tools.fuzz.case import Case
from metalrnn._tools.fuzz.checker import Outcome
from metalrnn._tools.fuzz.compare import Problem
from metalrnn._tools.fuzz.stream import Stream
from metalrnn._tools.fuzz.worker import Worker

_FEWEST_IF_ALL_SKIPPED = 100  # cases, before time can run out


class Finding(NamedTuple):
    case: Case
    problem: Problem
    number: int = 0  # of the case in its stream
    remark: str = ""


@dataclass
class Summary:
    known_kernels: tuple[str, ...]
    cases: int = 0
    seconds: float = 0.0
    calls: Counter[str] = field(default_factory=Counter)  # by kind, the skipped ones included
    sequences: int = 0
    skipped: Counter[str] = field(default_factory=Counter)  # calls, by what the target lacks
    kernels: Counter[str] = field(default_factory=Counter)  # launches
    finding: Finding | None = None
    interrupted: bool = False

    @property
    def unreached(self) -> list[str]:
        return [name for name in self.known_kernels if name not in self.kernels]

    @property
    def checked(self) -> int:
        """The calls that were not skipped."""
        return self.calls.total() - self.skipped.total()

    def count(self, case: Case, outcome: Outcome) -> None:
        self.cases += 1
        self.sequences += len(case) > 1
        self.calls.update(call.kind for call in case)
        self.skipped += outcome.skipped
        self.kernels.update(outcome.kernels)


def run_with_retry(worker: Worker, case: Case) -> Outcome:
    """Only a case that runs out of time twice has hung: a first run may have had to compile."""
    outcome = worker.run(case)
    if outcome.problem is not None and outcome.problem.kind == "hang":
        return worker.run(case)
    return outcome


def fuzz(
    worker: Worker,
    seed: int = 0,
    cases: int | None = None,
    seconds: float | None = None,
    after_case: Callable[[], object] = lambda: None,
) -> Summary:
    """Run until a finding, either limit or Ctrl-C."""
    stream, summary = Stream(worker.abilities, seed), Summary(worker.abilities.kernels)
    start = time.monotonic()
    try:
        for number in itertools.count() if cases is None else range(cases):
            case = stream[number]
            outcome = run_with_retry(worker, case)
            summary.count(case, outcome)
            summary.seconds = time.monotonic() - start
            after_case()
            if outcome.problem is not None:
                summary.finding = Finding(case, outcome.problem, number)
                break
            is_late = seconds is not None and summary.seconds >= seconds
            if is_late and (summary.checked or summary.cases >= _FEWEST_IF_ALL_SKIPPED):
                break
    except KeyboardInterrupt:
        summary.interrupted = True
    return summary
