"""Reduces a finding to a small case that fails in a fresh process."""

import time
from collections.abc import Callable

from metalrnn._tools.fuzz.case import Call, Case, Recurrent
from metalrnn._tools.fuzz.casefile import MAX_CALLS
from metalrnn._tools.fuzz.compare import Problem
from metalrnn._tools.fuzz.runner import Finding
from metalrnn._tools.fuzz.simpler import simpler_cases
from metalrnn._tools.fuzz.stream import Stream
from metalrnn._tools.fuzz.worker import Worker

SECONDS = 30.0  # for each stage that searches
_ATTEMPTS = 2000
_HANG_SECONDS = 2.0  # a guess is enough while shrinking, since the result is checked in full


def shrink(worker: Worker, seed: int, finding: Finding) -> Finding:
    stream, trials = Stream(worker.abilities, seed), _Trials(worker, finding.problem)
    timeout = worker.timeout
    if finding.problem.kind == "hang":
        worker.timeout = min(timeout, _HANG_SECONDS)
    small = finding.case
    # Hypothesis needs hundreds of attempts: too slow for crashes, hangs, programs and cells.
    if finding.problem.kind in ("wrong", "error") and small[0].kind not in ("program", "cell"):
        small = stream.shrink(finding.number, trials.fails, _ATTEMPTS)
    trials.extend()
    small = _tidy(small, trials.fails)
    worker.timeout = timeout

    for case in [small] if small == finding.case else [small, finding.case]:
        if problem := trials.afresh(case):
            return Finding(case, problem, finding.number)

    # The target keeps something from one case to the next, so earlier calls belong in this one.
    first = max(0, finding.number - MAX_CALLS)
    before = tuple(call for number in range(first, finding.number) for call in stream[number])
    histories = [((*before, *trials.calls), small), (before, finding.case)]
    # Each attempt costs a new process, so start with the likeliest single call: a cache keyed by
    # size keeps what the first call of that size left in it.
    guesses = [(_first_of_same_size(history, case), case) for history, case in histories]
    for history, case in [guess for guess in guesses if guess[0]] + histories:
        if joined := _with_history(history[len(case) - MAX_CALLS :], case, trials):
            return Finding(*joined, finding.number, "It fails only after the earlier calls.")
    remark = "It did not fail again in a fresh process: the fault comes and goes."
    return finding._replace(remark=remark)


class _Trials:
    """Runs candidates. One counts as failing only with the same kind of problem as the finding."""

    def __init__(self, worker: Worker, problem: Problem) -> None:
        self._worker, self._kind = worker, _kind(problem)
        self._verdicts: dict[str, bool] = {}
        self.calls: list[Call] = []  # all that were tried, in order
        self.extend()

    def extend(self) -> None:
        self._deadline = time.monotonic() + SECONDS

    def fails(self, case: Case) -> bool:
        if repr(case) not in self._verdicts and time.monotonic() < self._deadline:
            self.calls += case
            self._verdicts[repr(case)] = self._problem(case) is not None
        return self._verdicts.get(repr(case), False)

    def afresh(self, case: Case) -> Problem | None:
        self._worker.reset()
        return self._problem(case)

    def _problem(self, case: Case) -> Problem | None:
        problem = self._worker.run(case).problem
        return problem if problem is not None and _kind(problem) == self._kind else None


def _kind(problem: Problem) -> str:
    """The problem's kind, or for an exception its type."""
    return problem.detail.partition(":")[0] if problem.kind == "error" else problem.kind


def _first_of_same_size(history: Case, case: Case) -> Case:
    def size(call: Call) -> object:
        return isinstance(call, Recurrent) and (call.kind, call.hidden_size, call.proj_size)

    return tuple(call for call in history if size(call) == size(case[-1]))[:1]


def _with_history(history: Case, case: Case, trials: _Trials) -> tuple[Case, Problem] | None:
    """The case after as few of the earlier calls as halving can find."""
    problem = trials.afresh((*history, *case))
    if problem is None:
        return None
    deadline = time.monotonic() + 2 * SECONDS
    *before, last = (*history, *case)[: problem.call + 1 if problem.kind == "wrong" else None]
    span = len(before)
    while span > 1 and time.monotonic() < deadline:
        span = (min(span, len(before)) + 1) // 2
        for start in reversed(range(0, len(before), span)):
            fewer = before[:start] + before[start + span :]
            if fewer and time.monotonic() < deadline and (found := trials.afresh((*fewer, last))):
                before, problem = fewer, found
    return (*before, last), problem


def _tidy(case: Case, fails: Callable[[Case], bool]) -> Case:
    """Simplify field by field. Hypothesis cannot change one field where a draw sets several."""
    while simpler := next(filter(fails, simpler_cases(case)), None):
        case = simpler
    return case
