"""A strict look-alike of what we use of PyObjC's `Metal` and `objc`, on the emulator.

The emulated GPU does its work as late as Metal allows:

- A command buffer runs only after its commit, when the host waits for it or for a later one.
- From the commit until then, a buffer that it may write reads as 0xFF bytes, which are NaNs.
- A kernel's fault ends its command buffer, and only `status` and `error` tell of it.

What would abort, block, leak or race on a Mac raises `Misuse`. Methods marked `@selector` are
Metal's; tests compare them with PyObjC's metadata.
"""

import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from metalrnn.backend import emulator
from metalrnn.backend.emulator.machine import Library
from metalrnn.backend.emulator.memory import Buffer
from metalrnn.backend.launchers import translate
from metalrnn.backend.resources import locks

MTLCommandBufferStatusNotEnqueued = 0
MTLCommandBufferStatusCommitted = 2
MTLCommandBufferStatusCompleted = 4
MTLCommandBufferStatusError = 5
MTLLanguageVersion2_3 = 0x20003
MTLResourceStorageModeShared = 0

_SLOTS = 31
_MAX_SET_BYTES = 4096
_MAX_UNFINISHED = 64  # command buffers in a queue
_POISON = 0xFF

Method = TypeVar("Method", bound=Callable[..., Any])
Size = tuple[int, int, int]


class Misuse(AssertionError):
    """The caller broke a rule of Metal or of PyObjC."""


def _require(condition: object, rule: str) -> None:
    if not condition:
        raise Misuse(rule)


class _Pools(threading.local):
    depth = 0


_pools = _Pools()


@contextmanager
def autorelease_pool() -> Iterator[None]:
    depth = _pools.depth
    try:
        _pools.depth = depth + 1
        yield
    finally:
        _pools.depth = depth


def selector(method: Method) -> Method:
    """Marks a method of Metal's, which takes no keywords and needs an autorelease pool."""

    @functools.wraps(method)
    def checked(*arguments: Any) -> Any:
        if not _pools.depth:
            raise Misuse(f"{method.__name__} was called without an autorelease pool")
        return method(*arguments)

    return cast(Method, checked)


@selector
def MTLCreateSystemDefaultDevice() -> "MTLDevice":
    return MTLDevice()


class NSError:
    def __init__(self, text: str) -> None:
        self._text = text

    @selector
    def localizedDescription(self) -> str:
        return self._text


class MTLCompileOptions:
    @classmethod
    @selector
    def alloc(cls) -> "MTLCompileOptions":
        return cls()

    @selector
    def init(self) -> "MTLCompileOptions":
        return self

    @selector
    def setFastMathEnabled_(self, enabled: bool) -> None:
        _require(enabled, "the emulator has fast math only")

    @selector
    def setLanguageVersion_(self, version: int) -> None:
        _require(version == MTLLanguageVersion2_3, "the emulator has MSL 2.3 only")


class MTLDevice:
    def __init__(self) -> None:
        self._compiler = emulator.find_compiler()
        (self._info,) = emulator.get_devices()

    @selector
    def name(self) -> str:
        return self._info.deviceName

    @selector
    def recommendedMaxWorkingSetSize(self) -> int:
        return self._info.recommendedWorkingSetSize

    @selector
    def maxBufferLength(self) -> int:
        return self._info.recommendedWorkingSetSize // 2

    @selector
    def newCommandQueue(self) -> "MTLCommandQueue":
        return MTLCommandQueue()

    @selector
    def newBufferWithLength_options_(self, length: int, options: int) -> "MTLBuffer | None":
        _require(0 < length <= self.maxBufferLength(), f"a buffer cannot have {length} bytes")
        _require(options == MTLResourceStorageModeShared, "the emulator has shared storage only")
        try:
            return MTLBuffer(length)
        except OSError:
            return None

    @selector
    def newLibraryWithSource_options_error_(
        self, source: str, options: MTLCompileOptions, error: None
    ) -> "tuple[MTLLibrary | None, NSError | None]":
        try:
            return MTLLibrary(Library(source, self._compiler), source), None
        except emulator.error as failure:
            return None, NSError(str(failure))

    @selector
    def newComputePipelineStateWithFunction_error_(
        self, function: "MTLFunction", error: None
    ) -> "tuple[MTLComputePipelineState | None, NSError | None]":
        return MTLComputePipelineState(function), None


class MTLFunction(NamedTuple):
    name: str
    library: Library
    address: int
    max_threads: int
    writable_slots: frozenset[int]


class MTLLibrary:
    def __init__(self, library: Library, source: str) -> None:
        self._library = library
        self._kernels = {kernel.name: kernel for kernel in translate.kernels(source)}

    @selector
    def newFunctionWithName_(self, name: str) -> MTLFunction | None:
        if name not in self._kernels:
            return None
        library, slots = self._library, self._kernels[name].writable_slots()
        return MTLFunction(name, library, library.address(name), library.max_threads(name), slots)


class MTLComputePipelineState:
    def __init__(self, function: MTLFunction) -> None:
        self.function = function

    @selector
    def maxTotalThreadsPerThreadgroup(self) -> int:
        return self.function.max_threads


class MTLBuffer:
    """While it is in flight, the GPU's bytes are kept aside, and the host's must not change."""

    def __init__(self, length: int) -> None:
        self.memory = Buffer(length)
        self.users = 0  # committed command buffers that have not run
        self.writers = 0  # those of them that may write it
        self._bytes: NDArray[np.uint8] = np.asarray(self.memory)
        self._kept: NDArray[np.uint8] | None = None

    @selector
    def contents(self) -> SimpleNamespace:
        def as_buffer(count: int) -> memoryview:
            _require(count <= len(self.memory), "as_buffer was asked for more than the buffer")
            return self.memory.data[:count]

        return SimpleNamespace(as_buffer=as_buffer)

    def reset(self, nbytes: int, filled: bool) -> None:
        """As `Buffer.reset`. Metal has no such method."""
        _require(not self.users, "a buffer was reused while it was in flight")
        self.memory.reset(nbytes, filled)
        self._bytes = np.asarray(self.memory)[:nbytes]

    def hide(self) -> None:
        if self.users:
            self._kept = self._bytes.copy()
            if self.writers:
                self._bytes[:] = _POISON

    def reveal(self) -> None:
        kept, self._kept = self._kept, None
        if kept is not None:
            untouched = (self._bytes == (_POISON if self.writers else kept)).all()
            self._bytes[:] = kept
            _require(untouched, "the host wrote to a buffer that was in flight")


class _Dispatch(NamedTuple):
    function: MTLFunction
    threads: int
    arguments: list[MTLBuffer | bytes]  # by slot


class MTLCommandQueue:
    def __init__(self) -> None:
        self.lock = locks.renewed()
        self.committed: deque[MTLCommandBuffer] = deque()
        self.open_encoders = 0
        self._constants = [Buffer(_MAX_SET_BYTES) for _ in range(_SLOTS)]

    @selector
    def commandBuffer(self) -> "MTLCommandBuffer":
        _require(not self.open_encoders, "an earlier encoder was left open")
        _require(len(self.committed) < _MAX_UNFINISHED, "the queue is full, so this would block")
        return MTLCommandBuffer(self)

    def run(self, dispatch: _Dispatch) -> None:
        buffers = []
        for argument, constants in zip(dispatch.arguments, self._constants, strict=False):
            if isinstance(argument, bytes):
                constants.data[: len(argument)] = argument
                constants.reset(len(argument), filled=True)
            buffers.append(constants if isinstance(argument, bytes) else argument.memory)
        function = dispatch.function
        function.library.run(function.address, dispatch.threads, buffers, emulator.WATCHDOG_SECONDS)


class MTLCommandBuffer:
    def __init__(self, queue: MTLCommandQueue) -> None:
        self.queue = queue
        self.dispatches: list[_Dispatch] = []
        self.is_encoding = False
        self._buffers: dict[MTLBuffer, bool] = {}  # and whether each may be written
        self._status = MTLCommandBufferStatusNotEnqueued
        self._error: NSError | None = None
        self._start = self._end = 0.0

    @selector
    def computeCommandEncoder(self) -> "MTLComputeCommandEncoder":
        self._require_open()
        return MTLComputeCommandEncoder(self)

    @selector
    def commit(self) -> None:
        self._require_open()
        for function, _, arguments in self.dispatches:
            for slot, buffer in enumerate(arguments):
                if isinstance(buffer, MTLBuffer) and not self._buffers.get(buffer):
                    self._buffers[buffer] = slot in function.writable_slots
        with self.queue.lock:
            for buffer, is_written in self._buffers.items():
                buffer.reveal()
                buffer.users += 1
                buffer.writers += is_written
                buffer.hide()
            self._status = MTLCommandBufferStatusCommitted
            self.queue.committed.append(self)

    @selector
    def waitUntilCompleted(self) -> None:
        committed = self._status != MTLCommandBufferStatusNotEnqueued
        _require(committed, "a wait for a command buffer that is not committed would never end")
        with self.queue.lock:
            while self._status == MTLCommandBufferStatusCommitted:
                self.queue.committed[0]._run()

    @selector
    def status(self) -> int:
        return self._status

    @selector
    def error(self) -> NSError | None:
        return self._error

    @selector
    def GPUStartTime(self) -> float:
        return self._start

    @selector
    def GPUEndTime(self) -> float:
        return self._end

    def _require_open(self) -> None:
        _require(self._status == MTLCommandBufferStatusNotEnqueued, "it is already committed")
        _require(not self.is_encoding, "the command buffer has an open encoder")

    def _run(self) -> None:
        """Unlike a GPU, the emulator stops for Ctrl-C. The command buffer has then failed."""
        start, failure = time.perf_counter(), cast(str | None, "it was interrupted")
        try:
            for buffer in self._buffers:
                buffer.reveal()
            for dispatch in self.dispatches:
                self.queue.run(dispatch)
            failure = None
        except emulator.error as fault:
            failure = f"kernel {dispatch.function.name}: {fault}"
        finally:
            self._error = None if failure is None else NSError(failure)
            self._status = (
                MTLCommandBufferStatusError if failure else MTLCommandBufferStatusCompleted
            )
            self.queue.committed.popleft()
            self._start, self._end = start, time.perf_counter()
            for buffer, is_written in self._buffers.items():
                buffer.reveal()
                buffer.users -= 1
                buffer.writers -= is_written
                buffer.hide()
            self.dispatches, self._buffers = [], {}


class MTLComputeCommandEncoder:
    """As in Metal, what is bound to a slot stays there for later dispatches."""

    def __init__(self, command_buffer: MTLCommandBuffer) -> None:
        self._command_buffer: MTLCommandBuffer | None = command_buffer
        self._function: MTLFunction | None = None
        self._slots: list[MTLBuffer | bytes] = []
        command_buffer.is_encoding = True
        command_buffer.queue.open_encoders += 1

    @selector
    def setComputePipelineState_(self, state: MTLComputePipelineState) -> None:
        self._owner()
        self._function = state.function

    @selector
    def setBuffer_offset_atIndex_(self, buffer: MTLBuffer, offset: int, index: int) -> None:
        _require(isinstance(buffer, MTLBuffer), "setBuffer takes an MTLBuffer")
        _require(offset == 0, "the emulator binds whole buffers only")
        self._bind(index, buffer)

    @selector
    def setBytes_length_atIndex_(self, data: bytes, length: int, index: int) -> None:
        _require(0 < length <= _MAX_SET_BYTES, "setBytes takes from 1 byte to 4 KB")
        _require(length <= len(data), "setBytes was given fewer bytes than its length")
        self._bind(index, bytes(data[:length]))

    @selector
    def dispatchThreadgroups_threadsPerThreadgroup_(self, groups: Size, threads: Size) -> None:
        function = self._function
        if function is None:
            raise Misuse("a dispatch needs a pipeline state")
        _require(groups[0] > 0, "a dispatch needs at least one threadgroup")
        _require(groups[1:] == threads[1:] == (1, 1), "the emulator has one dimension only")
        _require(threads[0] <= function.max_threads, "the threadgroup is too large")
        _require(threads[0] == function.max_threads, "the emulator runs the largest groups only")
        dispatch = _Dispatch(function, groups[0] * threads[0], self._slots.copy())
        self._owner().dispatches.append(dispatch)

    @selector
    def endEncoding(self) -> None:
        owner, self._command_buffer = self._owner(), None
        owner.is_encoding = False
        owner.queue.open_encoders -= 1

    def _bind(self, index: int, argument: MTLBuffer | bytes) -> None:
        self._owner()
        _require(0 <= index < _SLOTS, f"there is no buffer slot {index}")
        self._slots += [b""] * (index + 1 - len(self._slots))
        self._slots[index] = argument

    def _owner(self) -> MTLCommandBuffer:
        if self._command_buffer is None:
            raise Misuse("the encoder has ended")
        return self._command_buffer
