"""What a launcher does: compile, allocate, launch, read."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from metalrnn.backend.arrays import DType
from metalrnn.shaders import Shader

MAX_BUFFERS = 29  # of a launch: Metal's 31 slots, less Params and the stamps
MAX_PARAMS_BYTES = 2048

# A launcher's own objects. A buffer is freed, or pooled, when its last reference goes.
Buffer: TypeAlias = Any
Pipeline: TypeAlias = Any

LAUNCH_RANGE = struct.Struct("<3I")  # of range.h
DRY_RUN = 0x7FFFFFFF  # the stamp that asks a kernel for its group size alone, as in launch.h


@dataclass(frozen=True, slots=True)
class Series:
    """Launches of the same groups for one trip after another, as (groups, params).

    `params` are the first one's, and start with its `LaunchRange`.
    """

    groups: int
    params: bytes
    count: int

    def __iter__(self) -> Iterator[tuple[int, bytes]]:
        group, first, last = LAUNCH_RANGE.unpack_from(self.params)
        groups, pack, rest = self.groups, LAUNCH_RANGE.pack, self.params[LAUNCH_RANGE.size :]
        return ((groups, pack(group, first + n, last + n) + rest) for n in range(self.count))

    def after(self, trips: int) -> "Series":
        return Series(self.groups, self._params(trips), self.count - trips)

    def _params(self, trips: int) -> bytes:
        group, first, last = LAUNCH_RANGE.unpack_from(self.params)
        return (
            LAUNCH_RANGE.pack(group, first + trips, last + trips) + self.params[LAUNCH_RANGE.size :]
        )


class Launcher(Protocol):
    """Runs shaders in the order of the calls, which may come from many threads.

    Every failure of the device is a `DeviceError`; running out of memory is a `MemoryError`.
    """

    name: str  # the device's name for users
    description: str  # the hardware
    max_buffer_bytes: int
    launch_seconds: float  # what one more launch costs the host; a constant, never a live timing
    series_seconds: float  # the same for one in a `Series`
    cores: int  # how many threadgroups run side by side, as far as the launcher can tell
    is_apple: bool  # whether kernels should be chosen as for an Apple GPU

    def compile(self, shader: Shader) -> Pipeline:
        """Build `shader.source()`."""

    def allocate(self, nbytes: int) -> Buffer:
        """A buffer that holds garbage, aligned to at least 16 bytes. `nbytes` may be 0."""

    def upload(self, data: NDArray[Any], dtype: DType) -> Buffer:
        """A new buffer with host data of any strides, in row-major order and as `dtype`."""

    def launch(
        self,
        pipeline: Pipeline,
        groups: int,
        params: bytes,
        buffers: Sequence[Buffer | None],
        seconds: float = 0.0,
    ) -> None:
        """Run `groups` >= 1 threadgroups, with the arguments that launch.h describes.

        `buffers` go to the slots from 2 on. None stands for one that the kernel will not touch.
        Metal forbids aliasing: a buffer that the kernel writes is bound to one slot only.
        `seconds` is the launch's estimated time, by which command buffers are kept short.
        """

    def launch_each(
        self,
        pipeline: Pipeline,
        launches: Iterable[tuple[int, bytes]],
        buffers: Sequence[Buffer | None],
        seconds: float = 0.0,
    ) -> None:
        """One `launch` for each (groups, params), all on the same buffers. It may be cheaper."""

    def granted_threads(self, pipeline: Pipeline) -> int:
        """The size of the pipeline's threadgroups here, or 0 if the GPU dropped its launch."""

    def read(self, buffer: Buffer, start: int, nbytes: int) -> NDArray[np.uint8]:
        """A copy of a range of bytes, once all earlier launches have finished."""

    def synchronize(self) -> None:
        """Wait for all earlier launches."""
