"""The few figures that the cost models know about a GPU. They rank kernels and size launches."""

from typing import NamedTuple

from metalrnn.backend.launchers.base import Launcher
from metalrnn.shaders import Shader

_ELEMENT_SECONDS = 1e-9  # a strided access on the smallest Apple GPU
_ELEMENTS_A_THREAD = 4
_LOOP_SECONDS = 0.6e-6  # for one thread to go on to its next element


def rough_seconds(shader: Shader, groups: int, work: int | None = None) -> float:
    """The time of a launch without a cost model, whose groups each handle `work` elements."""
    work = work or _ELEMENTS_A_THREAD * shader.threads
    return max(groups * work * _ELEMENT_SECONDS, work / shader.threads * _LOOP_SECONDS)


class Hardware(NamedTuple):
    is_apple: bool
    cores: int
    launch_seconds: float
    series_seconds: float
    fma_rate: float  # multiply-adds a second, on one core
    core_bandwidth: float  # bytes a second from the shared cache, for one core alone
    bandwidth: float  # the same for all cores together
    core_cache: float  # bytes of a repeated read that stay in the core
    latency: float  # seconds for a read from device memory and a barrier
    copy_bandwidth: float  # bytes a second between host arrays and buffers
    binding_seconds: float = 10e-6  # for Python to bind a command's buffers, before its launches

    @staticmethod
    def of(launcher: Launcher) -> "Hardware":
        known = launcher.is_apple, launcher.cores, launcher.launch_seconds, launcher.series_seconds
        if launcher.is_apple:  # published figures for the M1, the slowest
            return Hardware(*known, 160e9, 41e9, launcher.cores * 20e9, 0, 0.6e-6, 10e9)
        return Hardware(*known, 240e9, 200e9, launcher.cores * 90e9, 200e3, 0.4e-6, 8e9)  # an H100

    def seconds(self, groups: int, fmas: float, loaded: float, repeated: bool = False) -> float:
        """The time for groups that each multiply and load that much, leaving latency aside.

        `repeated` says that the group has just loaded the same bytes.
        """
        waves = -(-groups // self.cores)
        on_a_core = waves * max(fmas / self.fma_rate, loaded / self.core_bandwidth)
        return max(on_a_core, groups * (loaded - repeated * self.core_cache) / self.bandwidth)
