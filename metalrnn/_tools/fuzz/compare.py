"""Judges one result, and says what kind of wrong it looks like."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from metalrnn._tools.fuzz.arrays import Array

# An error this small is the mark of short floats rather than of a wrong formula.
_ROUNDING = 5e-3
_SUBJECTS = {
    "error": "the target raised",
    "crash": "the target crashed",
    "hang": "the target hangs",
}


@dataclass(frozen=True)
class Problem:
    """What a target did wrong."""

    kind: Literal["wrong", "error", "crash", "hang"]
    detail: str
    output: str = ""  # the result that is wrong
    likely: str = ""  # the kind of fault, where it can be told
    claim: str = ""  # what a reproduction asserts: {raw} is the result, {got} its NumPy array
    call: int = 0  # the index of the call in its case

    def __str__(self) -> str:
        subject = _SUBJECTS.get(self.kind, f"{self.output} is wrong")
        return f"{subject}: {self.detail}" + (f"\nLikely: {self.likely}" if self.likely else "")


class Wrong(Exception):
    """Ends the check of a call."""

    def __init__(self, output: str, detail: str, claim: str, likely: str = "") -> None:
        self.problem = Problem("wrong", detail, output, likely, claim)


def missing(output: str) -> Wrong:
    return Wrong(output, "the target did not return it", "{raw} is not None", "missing")


def unit_of(output: str, gradient_exponent: int) -> float:
    """What stands for 1 in the accuracy rule. It shrinks with the incoming gradients."""
    return 2.0**gradient_exponent if output.startswith("grad_") else 1.0


def errors(got: Array, want: Array, unit: float = 1.0) -> Array:
    """The accuracy rule, element by element. A NaN is right only where one is wanted."""
    got, want = got.astype(np.float64), want.astype(np.float64)
    same = (got == want) | (np.isnan(got) & np.isnan(want))
    return np.where(same, 0.0, np.nan_to_num(np.abs(got - want), nan=np.inf) / _scale(want, unit))


def error(got: Array, want: Array, unit: float = 1.0) -> float:
    if got.shape != want.shape:
        return np.inf
    # Nearly every comparison passes, and is settled here at a third of the cost.
    difference = np.abs(np.subtract(got, want, dtype=np.float64)).max(initial=0.0)
    if np.isfinite(difference):
        return float(difference / np.abs(want, dtype=np.float64).max(initial=unit))
    return float(errors(got, want, unit).max())


def require_close(
    output: str,
    got: Array,
    want: Array,
    limit: float,
    known_faults: Callable[[], Mapping[str, Array]] = dict,
    unit: float = 1.0,
) -> None:
    """Raise `Wrong` past the limit. `known_faults` gives each known fault's result, by name."""
    if not error(got, want, unit) <= limit:
        likely = next(_diagnoses(got, want, limit, known_faults(), unit), "")
        off = errors(got, want, unit) if got.shape == want.shape else None
        raise Wrong(output, *_describe(got, want, off, limit, unit), likely)


def require_equal(output: str, got: Array, want: Array) -> None:
    """The same for results that must be exact, which float64 cannot judge for int64."""
    if not np.array_equal(got, want, equal_nan=want.dtype.kind == "f"):
        off = None
        if got.shape == want.shape:
            off = (got != want) & ((got == got) | (want == want))  # NaN equals NaN
        raise Wrong(output, *_describe(got, want, off, 0), next(_diagnoses(got, want, 0, {}), ""))


def _scale(want: Array, unit: float) -> float:
    return float(np.abs(want, dtype=np.float64).max(initial=unit, where=np.isfinite(want)))


def _describe(
    got: Array, want: Array, off: Array | None, limit: float, unit: float = 1.0
) -> tuple[str, str]:
    """What is off at the worst place, in words and as a claim."""
    if off is None:
        return f"got shape {got.shape}, wanted {want.shape}", f"{{got}}.shape == {want.shape}"
    place = tuple(map(int, np.unravel_index(off.argmax(), off.shape)))
    allowed = f"; error {off.max():.2g}, limit {limit:.2g}" if limit else ""
    detail = (
        f"at {list(place)} got {got[place]!s}, wanted {want[place]!s} "
        f"({np.count_nonzero(off > limit)} of {off.size} elements are off{allowed})"
    )
    element, wanted = f"{{got}}[{', '.join(map(str, place)) or '()'}]", want[place].item()
    if not np.isfinite(wanted):
        return detail, f"str({element}) == '{wanted}'"
    if not limit:
        return detail, f"{element} == {wanted!r}"
    return detail, f"abs({element} - {wanted!r}) <= {limit * _scale(want, unit):.3g}"


def _diagnoses(
    got: Array, want: Array, limit: float, known_faults: Mapping[str, Array], unit: float = 1.0
) -> Iterator[str]:
    """The kinds of fault that would explain `got`, the most telling first."""
    off = error(got, want, unit)
    if want.ndim >= 2:
        swapped = want.swapaxes(0, 1)
        if got.shape == swapped.shape != want.shape:
            yield "transposed"
        if (
            min(error(got, swapped, unit), error(got, swapped.reshape(want.shape), unit))
            <= limit
            < off / 10
        ):
            yield "transposed"
    if got.shape != want.shape:
        return
    if (np.isnan(got) & ~np.isnan(want)).any():
        yield "NaN"
    if not got.any():
        yield "all zero"
    yield from (name for name, faulty in known_faults.items() if error(got, faulty, unit) <= limit)
    if want.dtype.kind == "f":
        if error(-got, want, unit) <= limit:
            yield "wrong sign"
        if limit and off <= _ROUNDING:
            yield "low precision, such as TF32 or float16"
