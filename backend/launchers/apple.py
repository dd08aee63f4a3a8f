"""What the launchers for Apple GPUs share."""

import os
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from metalrnn.backend.errors import DeviceError

FEWEST_CORES = 8  # taken where macOS does not tell: the smallest Apple GPUs have 7 or 8

# The estimated work in a command buffer, unless one launch alone takes longer. macOS kills command
# buffers that hold up the display: reports begin at a few hundred milliseconds.
COMMAND_BUFFER_SECONDS = 0.04
MAX_DISPATCHES = 512  # in a command buffer, so that the GPU starts while the host goes on

_user: int | None = None  # the process that first used Metal


class Memory(NamedTuple):
    buffer: Any  # the binding's object
    contents: NDArray[np.uint8]  # the same bytes, for the host


def check_process(device: str) -> None:
    """Refuse Metal to a process that was forked after Metal's first use. It would crash or hang."""
    global _user
    _user = _user or os.getpid()
    if _user != os.getpid():
        raise DeviceError(
            f"device {device!r} cannot be used in a process that was forked from one that had "
            "opened Metal. Start workers with multiprocessing's 'spawn' method, or use device 'cpu'"
        )


def too_few_threads(device: str, kernel: str, needed: int, granted: int) -> DeviceError:
    return DeviceError(
        f"kernel {kernel} needs threadgroups of {needed} threads, "
        f"but device {device!r} granted {granted}"
    )
