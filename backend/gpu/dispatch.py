"""Cuts a kernel's work into launches that are short enough. The shaders' half is range.h."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from metalrnn.backend.gpu.runtime import Runtime, ceil_div
from metalrnn.backend.launchers.base import LAUNCH_RANGE, Buffer, Series
from metalrnn.backend.preference import SHORT_LAUNCHES, preferred
from metalrnn.shaders import Shader

# macOS kills launches that hold up the display: reports begin at a few hundred milliseconds.
MAX_LAUNCH_SECONDS = 0.08


class Dispatch(NamedTuple):
    """Some groups of a kernel, over some trips of its outer loop. A range's step is a launch's."""

    shader: Shader
    groups: range
    trips: range
    whole: (
        tuple[int, bytes] | None
    )  # the groups and the `LaunchRange` of the launch, if one does it all

    @property
    def launches(self) -> int:
        return len(self.groups) * len(self.trips)

    def run(self, runtime: Runtime, params: bytes, buffers: Sequence[Buffer | None]) -> None:
        """`params` is the rest of the kernel's `Params`, after its `LaunchRange`."""
        if self.whole:
            count, cut = self.whole
            runtime.launch_each(self.shader, ((count, cut + params),), buffers)
        elif len(self.groups) == self.trips.step == 1:
            groups, trips = self.groups, self.trips
            first = LAUNCH_RANGE.pack(groups.start, trips.start, trips.start + 1) + params
            series = Series(groups.stop - groups.start, first, len(trips))
            runtime.launch_each(self.shader, series, buffers)
        else:
            runtime.launch_each(self.shader, self._pieces(params), buffers)

    def _pieces(self, params: bytes) -> Iterator[tuple[int, bytes]]:
        groups = [(first, min(self.groups.step, self.groups.stop - first)) for first in self.groups]
        step, stop = self.trips.step, self.trips.stop
        for trip in self.trips:
            last = trip + step if trip + step < stop else stop
            for first_group, count in groups:
                yield count, LAUNCH_RANGE.pack(first_group, trip, last) + params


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
    if SHORT_LAUNCHES in preferred():
        groups_each = min(groups_each, ceil_div(len(groups), 2))
        trips_each = min(trips_each, ceil_div(len(trips), 3))
    groups, trips = groups[::groups_each], trips[::trips_each]
    whole = groups.stop - groups.start, LAUNCH_RANGE.pack(groups.start, trips.start, trips.stop)
    return Dispatch(shader, groups, trips, whole if len(groups) == len(trips) == 1 else None)
