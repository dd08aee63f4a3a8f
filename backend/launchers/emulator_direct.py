"""The direct Metal launcher on the emulator, told what only an emulator can use and tell."""

import numpy as np
from numpy.typing import NDArray

from metalrnn.backend import emulator
from metalrnn.backend.emulator import pyobjc
from metalrnn.backend.errors import DeviceError
from metalrnn.backend.launchers.base import Launcher
from metalrnn.backend.launchers.metal_direct import DirectBuffer, DirectLauncher


class EmulatorDirectLauncher(DirectLauncher):
    """Inherits the direct launcher's costs as well, so that kernels are chosen as on a Mac."""

    name = "emulator-direct"

    def __init__(self) -> None:
        super().__init__(pyobjc, pyobjc)

    def read(self, buffer: DirectBuffer, start: int, nbytes: int) -> NDArray[np.uint8]:
        data = super().read(buffer, start, nbytes)
        buffer.lease.block.buffer.memory.poison_unwritten(data, start)
        return data

    def _check_process(self) -> None:
        """Unlike Metal, the emulator works in a forked child."""

    def _buffer(self, nbytes: int, filled: bool) -> DirectBuffer:
        """The pool's rounding and a block's earlier contents must not hide a fault."""
        buffer = super()._buffer(nbytes, filled)
        buffer.lease.block.buffer.reset(nbytes, filled)
        return buffer


def open_launcher() -> Launcher:
    try:
        emulator.find_compiler()
    except emulator.error as error:
        raise DeviceError(str(error)) from None
    return EmulatorDirectLauncher()
