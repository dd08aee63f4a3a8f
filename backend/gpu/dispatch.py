"""Divides a kernel's work into launches that are short enough. The shaders' half is range.h."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from metalrnn.backend.gpu.hardware import rough_seconds
from metalrnn.backend.gpu.runtime import ceil_div
from metalrnn.backend.launchers.base import LAUNCH_RANGE, Series
from metalrnn.backend.preference import PURE, SHORT_LAUNCHES, preferred
from metalrnn.shaders import Shader

# macOS kills launches that hold up the display: reports begin at a few hundred milliseconds.
MAX_LAUNCH_SECONDS = 0.08


class Launches(NamedTuple):
    """What `Launcher.launch_each` takes, but for the buffers."""

    shader: Shader
    each: Iterable[tuple[int, bytes]]  # (groups, params). It can be gone through many times
    seconds: float  # the estimated time of one launch


def single(shader: Shader, groups: int, params: bytes) -> Launches:
    return Launches(shader, ((groups, params),), rough_seconds(shader, groups))


class Dispatch(NamedTuple):
    """Some groups of a kernel, over some trips of its outer loop.

    The `step` of each range is how many groups, or trips, one launch takes.
    """

    shader: Shader
    groups: range
    trips: range
    seconds: float  # the estimated time of one launch

    @property
    def launches(self) -> int:
        return len(self.groups) * len(self.trips)

    def with_params(self, params: bytes) -> Launches:
        """`params` is the rest of the kernel's `Params`, after its `LaunchRange`."""
        each: Iterable[tuple[int, bytes]] = _Pieces(self.groups, self.trips, params)
        if self.launches == 1:
            each = tuple(each)
        elif len(self.groups) == self.trips.step == 1:
            each = Series(*next(iter(each)), len(self.trips))
        return Launches(self.shader, each, self.seconds)


@dataclass(frozen=True, slots=True)
class _Pieces:
    """A dispatch's launches, made as they are needed, since a long call can have millions."""

    groups: range
    trips: range
    params: bytes

    def __iter__(self) -> Iterator[tuple[int, bytes]]:
        groups = [(first, min(self.groups.step, self.groups.stop - first)) for first in self.groups]
        for trip in self.trips:
            last = min(trip + self.trips.step, self.trips.stop)
            for first_group, count in groups:
                yield count, LAUNCH_RANGE.pack(first_group, trip, last) + self.params


def dispatch(
    shader: Shader,
    groups: range,
    trip_seconds: float,
    trips: range = range(1),
    one_trip_each: bool = False,
) -> Dispatch:
    """`trip_seconds` is the estimated time of one trip, for all the groups together."""
    affordable = MAX_LAUNCH_SECONDS / trip_seconds
    groups_each = max(1, int(len(groups) * min(1.0, affordable)))
    trips_each = 1 if one_trip_each else max(1, int(affordable))
    if PURE in preferred():
        groups_each, trips_each = len(groups), 1 if one_trip_each else len(trips)
    elif SHORT_LAUNCHES in preferred():
        groups_each = min(groups_each, ceil_div(len(groups), 2))
        trips_each = min(trips_each, ceil_div(len(trips), 3))
    seconds = trip_seconds * min(trips_each, len(trips)) * groups_each / len(groups)
    return Dispatch(shader, groups[::groups_each], trips[::trips_each], seconds)
