"""Notes a pass's allocations and launches instead of making them, so that it can be replayed."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple, cast

from metalrnn.backend.errors import UnrecordableError
from metalrnn.backend.gpu.device import GpuDevice
from metalrnn.backend.gpu.rnn.layer import GpuLayer
from metalrnn.backend.launchers.base import Buffer, Launcher, Series
from metalrnn.shaders import Shader

MAX_LAUNCHES = 1024  # a longer pass would fill memory, and gains nothing from a recording


class Launches(NamedTuple):
    """The arguments of one `launch_each`."""

    shader: Shader
    launches: Iterable[tuple[int, bytes]]  # any number of times
    buffers: tuple[int, ...]


class Recorder(GpuDevice):
    """Stands in for a device in a pass of recurrent layers, and chooses the kernels that it would.

    A buffer is a number: 0 for None, then those of the pass's arguments, then the new ones.
    """

    def __init__(self, device: GpuDevice, arguments: int) -> None:
        vars(self).update(vars(device))
        plans = device.recurrent.plans
        self.layer = lambda spec, weights, frozen: GpuLayer(self, plans, spec, weights)
        self.launcher = cast(Launcher, self)
        self.max_buffer_bytes = device.launcher.max_buffer_bytes
        self.steps: list[Launches] = []
        self.allocated: dict[int, int] = {}  # the bytes of each new buffer
        self._first_new, self._room = 1 + arguments, MAX_LAUNCHES

    def allocate(self, nbytes: int) -> int:
        number = self._first_new + len(self.allocated)
        self.allocated[number] = nbytes
        return number

    def launch_each(
        self,
        shader: Shader,
        launches: Iterable[tuple[int, bytes]],
        buffers: Sequence[Buffer | None],
    ) -> None:
        if isinstance(launches, Series):
            self._room -= 1
        else:
            launches = tuple(islice(launches, self._room + 1))
            self._room -= len(launches)
        if self._room < 0:
            raise UnrecordableError
        self.steps.append(Launches(shader, launches, tuple(buffer or 0 for buffer in buffers)))
