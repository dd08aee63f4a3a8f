"""Which variant of a kernel serves a call."""

import warnings
from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

from metalrnn import shaders
from metalrnn.backend.preference import preferred
from metalrnn.backend.resources import locks, tuning
from metalrnn.shaders import Shader


class Candidate(Protocol):
    @property
    def shader(self) -> Shader: ...

    @property
    def portable(self) -> bool:
        """Whether it keeps to what every Metal device has: 256 threads, no SIMD functions."""


C = TypeVar("C", bound=Candidate)


def size_class(size: int, ratio: int = 2) -> int:
    """The first power of `ratio` that is not below `size`. Tuning is stored by such classes."""
    power = 1
    while power < size:
        power *= ratio
    return power


class Chooser:
    def __init__(self, name: str, description: str) -> None:
        self._name = name
        self._store = f"{name}: {description}"
        self._failures: dict[Shader, str | None] = {}
        self._tuned: dict[str, str] | None = None
        self._lock = locks.renewed()
        self.revision = 0  # changes with the tuning: whatever caches a choice must key on it

    @property  # up to Python 3.11, `cached_property` has a lock that a fork could leave taken
    def tuned(self) -> dict[str, str]:
        """The fastest variant's name for each class of problem that has been timed."""
        if self._tuned is None:
            self._tuned = tuning.load(self._store, shaders.digest())
        return self._tuned

    def retune(self, choices: dict[str, str]) -> str:
        """Replace the stored tuning, and return the place where it is kept."""
        tuning.save(self._store, shaders.digest(), choices)
        self._tuned = choices
        self.revision += 1
        return str(tuning.path(self._store))

    def choose(
        self, problem: str, seconds: Mapping[C, float], check: Callable[[C], str | None]
    ) -> C:
        """A preferred candidate, else the tuned one, else the one estimated to be fastest.

        One that is not portable must first pass `check`, which says what is wrong with it.
        """
        wanted, tuned = preferred(), self.tuned.get(problem)
        forced = [c for c in seconds if c.shader.name in wanted]
        if forced:
            return min(forced, key=seconds.__getitem__)
        ranked = sorted(seconds, key=lambda c: (c.shader.name != tuned, seconds[c]))
        return next(c for c in ranked if c.portable or self._passes(c, check))

    def has_failed(self, shader: Shader) -> bool:
        return self._failures.get(shader) is not None

    def _passes(self, candidate: C, check: Callable[[C], str | None]) -> bool:
        shader = candidate.shader
        with self._lock:
            if shader not in self._failures:
                failure = self._failures[shader] = check(candidate)
                if failure is not None:
                    message = f"device {self._name!r} will do without {shader.name}: {failure}"
                    warnings.warn(message, RuntimeWarning, stacklevel=2)
        return not self.has_failed(shader)
