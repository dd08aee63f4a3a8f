"""The Metal launcher on the emulator, told what only an emulator can use and tell."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from metalrnn.backend import emulator
from metalrnn.backend.errors import DeviceError
from metalrnn.backend.launchers.apple import Memory
from metalrnn.backend.launchers.base import Launcher
from metalrnn.backend.launchers.metal import MetalLauncher, MetalPipeline
from metalrnn.backend.resources.pool import Lease
from metalrnn.shaders import Shader


class EmulatorLauncher(MetalLauncher):
    """Inherits the Apple launcher's costs as well, so that kernels are chosen as on a Mac."""

    name = "emulator"

    def __init__(self) -> None:
        super().__init__(emulator)

    def read(self, buffer: Lease[Memory], start: int, nbytes: int) -> NDArray[np.uint8]:
        data = super().read(buffer, start, nbytes)
        buffer.block.buffer.poison_unwritten(data, start)
        return data

    def _check_process(self) -> None:
        """Unlike Metal, the emulator works in a forked child."""

    def _function(self, shader: Shader) -> Any:
        # Without metalcompute's lock, so that threads can compile side by side.
        return self._device.kernel(shader.source()).function(shader.entry)

    def _lease(self, nbytes: int, filled: bool) -> Lease[Memory]:
        """The pool's rounding and a block's earlier contents must not hide a fault."""
        lease = super()._lease(nbytes, filled)
        lease.block.buffer.reset(nbytes, filled)
        return lease

    def _run(self, pipeline: MetalPipeline, threads: int, buffers: list[Any]) -> None:
        """Raise what stopped the launch. Nothing leaks here, so there is nothing to warn of."""
        try:
            pipeline.function(threads, *buffers)
            self._device.raise_failure()
        except BaseException:  # after Ctrl-C, the launch must not run later, on reused buffers
            self._device.abandon()
            raise


def open_launcher() -> Launcher:
    try:
        emulator.find_compiler()
    except emulator.error as error:
        raise DeviceError(str(error)) from None
    return EmulatorLauncher()
