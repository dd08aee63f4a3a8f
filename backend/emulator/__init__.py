"""A look-alike of metalcompute 0.2.9 that runs kernels on the host and checks their every access.

It keeps the quirks that a launcher could trip over:

- A count is rounded up to whole threadgroups of the largest size that the kernel allows.
- An argument that is not a buffer is copied, and an integer becomes that many zero bytes.
- A launch is not finished until its handle, or a later one, is dropped.
- A launch that fails looks like one that succeeded. Only `Device.raise_failure`, which
  metalcompute lacks, tells why it stopped.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from metalrnn.backend.emulator.compiler import error, find_compiler
from metalrnn.backend.emulator.machine import Library
from metalrnn.backend.emulator.memory import Buffer
from metalrnn.backend.resources import locks
from metalrnn.backend.resources.finalisers import when_dropped

__all__ = ["Device", "error", "find_compiler", "get_devices"]

# The processor time after which a launch is killed, as macOS kills one that runs too long.
WATCHDOG_SECONDS = 600.0

_MAX_BUFFERS = 31


class DeviceInfo(NamedTuple):
    deviceName: str
    recommendedWorkingSetSize: int = 2**32
    maxTransferRate: int = 0
    hasUnifiedMemory: bool = True


def get_devices() -> tuple[DeviceInfo, ...]:
    return (DeviceInfo(f"Metal emulator, built with {find_compiler().name}"),)


class Device:
    def __init__(self, index: int = -1) -> None:
        if index > 0:
            raise error("Cannot create device")
        self._compiler = find_compiler()
        self._name = get_devices()[0].deviceName
        self._queue: deque[Callable[[], None]] = deque()
        self._lock = locks.renewed()
        self._failure: BaseException | None = None

    def __str__(self) -> str:
        return f"metalcompute.Device({self._name})"

    def kernel(self, source: str) -> "Kernel":
        return Kernel(self, Library(source, self._compiler))

    def buffer(self, length_or_data: Any) -> Buffer:
        try:
            data = memoryview(length_or_data)
        except TypeError:
            return _new_buffer(length_or_data)
        if not data.c_contiguous:
            raise error("Unsupported input format")
        buffer = _new_buffer(data.nbytes)
        buffer[:] = np.frombuffer(data, np.uint8)
        return buffer

    def raise_failure(self) -> None:
        """Raise what stopped a launch since the last call, if anything did."""
        failure, self._failure = self._failure, None
        if failure is not None:
            try:
                raise failure
            finally:
                del failure  # its traceback holds this frame, and the launch's buffers

    def abandon(self) -> None:
        """Forget the launches that have not run, and any failure. metalcompute lacks this too."""
        self._queue.clear()
        self._failure = None

    def _finish(self, launch: Callable[[], None]) -> None:
        """Run the queue up to `launch`. This is called by a finaliser, which cannot raise."""
        with self._lock:
            while launch in self._queue:
                try:
                    self._queue.popleft()()
                except BaseException as failure:
                    self._failure = failure


class Kernel:
    """A compiled source."""

    def __init__(self, device: Device, library: Library) -> None:
        self._device = device
        self._library = library

    def function(self, name: str) -> "Function":
        if name not in self._library.names:
            raise error("Function not found")
        return Function(self._device, self._library, self._library.address(name))


class Function:
    def __init__(self, device: Device, library: Library, address: int) -> None:
        self._device = device
        self._library = library
        self._address = address

    def __call__(self, count: int, *arguments: Any) -> "Run":
        if not 0 < len(arguments) <= _MAX_BUFFERS:
            raise error("Buffer not found")
        device, threads = self._device, int(count)
        buffers = [a if isinstance(a, Buffer) else device.buffer(a) for a in arguments]

        def launch() -> None:
            if threads > 0:
                self._library.run(self._address, threads, buffers, WATCHDOG_SECONDS)

        return Run(device, launch)


class Run:
    """The handle of a launch. Dropping it waits for the launch."""

    def __init__(self, device: Device, launch: Callable[[], None]) -> None:
        self._token = when_dropped(device._finish, launch)
        with device._lock:
            device._queue.append(launch)


def _new_buffer(length: Any) -> Buffer:
    try:
        nbytes = int(length)
    except (TypeError, ValueError):
        raise error("Unsupported input format") from None
    if nbytes <= 0:
        raise error("Could not make buffer")
    try:
        return Buffer(nbytes)
    except (OSError, OverflowError):
        raise error("Could not make buffer") from None
