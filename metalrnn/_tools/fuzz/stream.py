"""Numbered cases from a seed, and Hypothesis's shrinker for any one of them.

Hypothesis's own search spends most examples on near copies of earlier ones, and remembers them
all. Its interface for outside fuzzers takes bytes instead, so that case n is a function of the
seed and n alone.
"""

import contextlib
import hashlib
import itertools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import hypothesis
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.database import InMemoryExampleDatabase

from metalrnn._tools.fuzz import draw
from metalrnn._tools.fuzz.case import Case
from metalrnn._tools.fuzz.protocol import Abilities

_BYTES = 4096  # several times what the longest case draws


class _Fails(Exception):
    """Tells Hypothesis that a case still shows the finding."""


class _Enough(BaseException):
    """Stops the shrinker, which would take an `Exception` for another failure."""


class Stream:
    def __init__(self, abilities: Abilities, seed: int) -> None:
        self._cases, self._seed = draw.cases(abilities), seed
        self._drawn: list[Case] = []
        self._feed = _property(self._cases, self._drawn.append).hypothesis.fuzz_one_input

    def __getitem__(self, number: int) -> Case:
        self._feed(self._bytes(number))
        return self._drawn.pop()

    def shrink(self, number: int, fails: Callable[[Case], bool], attempts: int) -> Case:
        """The simplest case that `fails`, of those that Hypothesis makes in so many attempts."""
        failing, attempt = [self[number]], itertools.count()
        is_recording = True

        @st.composite
        def cases(draw: st.DrawFn) -> Case:
            if next(attempt) > attempts:
                raise _Enough
            case = draw(self._cases)
            if is_recording:  # some releases do not shrink a stored example that replays exactly
                draw(st.booleans())
            return case

        def check(case: Case) -> None:
            if case in failing or fails(case):
                failing.append(case)  # each is simpler than the one before
                raise _Fails

        test = _property(cases(), check)
        with contextlib.suppress(_Fails):
            test.hypothesis.fuzz_one_input(self._bytes(number))
        is_recording = False
        with _temporary_home(), contextlib.suppress(_Fails, _Enough):
            test()
        return failing[-1]

    def _bytes(self, number: int) -> bytes:
        return hashlib.shake_128(f"{self._seed}/{number}".encode()).digest(_BYTES)


def _property(cases: st.SearchStrategy[Case], check: Callable[[Case], None]) -> Any:
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        database=InMemoryExampleDatabase(),
        deadline=None,
        phases=[hypothesis.Phase.reuse, hypothesis.Phase.shrink],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(cases)
    def holds(case: Case) -> None:
        check(case)

    return holds


@contextlib.contextmanager
def _temporary_home() -> Iterator[None]:
    """Hypothesis keeps caches in the current folder unless it is told otherwise."""
    with tempfile.TemporaryDirectory() as folder:
        set_hypothesis_home_dir(folder)
        try:
            yield
        finally:
            set_hypothesis_home_dir(None)
