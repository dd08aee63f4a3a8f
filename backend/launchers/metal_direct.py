"""The launcher for Apple GPUs on Metal's own API, through PyObjC or modules that look like it.

A launch only joins a list. The list is encoded and committed as one command buffer when it is
full, or when the host reads. So no encoder and no autorelease pool outlives a call.
"""

import importlib
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from metalrnn.backend import events
from metalrnn.backend.arrays import DType
from metalrnn.backend.errors import DeviceError
from metalrnn.backend.launchers import apple, translate
from metalrnn.backend.launchers.apple import Memory
from metalrnn.backend.launchers.base import Launcher
from metalrnn.backend.resources import locks, macos
from metalrnn.backend.resources.pool import Lease, Pool
from metalrnn.refimpl._interrupts import interrupts_deferred
from metalrnn.shaders import Shader

MAX_IN_FLIGHT = 16  # command buffers; Metal's own limit is 64

_PARAMS_SLOT, _STAMPS_SLOT, _FIRST_SLOT = range(3)  # as in shaders/common/launch.h


class DirectBuffer:
    __slots__ = ("failure", "lease")

    def __init__(self, lease: Lease[Memory]) -> None:
        self.lease = lease
        self.failure: str | None = None  # why its contents cannot be trusted


class DirectPipeline(NamedTuple):
    shader: Shader
    state: Any
    outputs: frozenset[int]  # the places, among a launch's buffers, of those that it may write


class _Launch(NamedTuple):
    pipeline: DirectPipeline
    groups: int
    params: bytes
    buffers: tuple[DirectBuffer | None, ...]


@dataclass(slots=True)
class _Batch:
    """The launches of one command buffer. They keep their buffers out of the pool until it ends."""

    launches: list[_Launch] = field(default_factory=list)
    seconds: float = 0.0  # estimated
    allocated_bytes: int = 0  # while it was being filled: the most memory that it alone can hold
    command_buffer: Any = None


class DirectLauncher:
    """Launches are asynchronous, so a failed command buffer is raised by a later call.

    Whatever it wrote, and whatever is computed from that, raises each time that it is read.
    `synchronize` raises a failure that no read has raised.
    """

    name = "metal-direct"
    launch_seconds = series_seconds = 4e-6  # an estimate, of two calls through PyObjC
    is_apple = True

    def __init__(self, metal: Any, objc: Any, cores: int = apple.FEWEST_CORES) -> None:
        """`metal` and `objc` are PyObjC's modules `Metal` and `objc`."""
        self._metal, self._autorelease_pool = metal, objc.autorelease_pool
        self.cores = cores
        self._check_process()
        with self._autorelease_pool():
            self._device = metal.MTLCreateSystemDefaultDevice()
            self._queue: Any = None if self._device is None else self._device.newCommandQueue()
            if self._queue is None:
                raise DeviceError("Metal finds no GPU here")
            self.description = str(self._device.name())
            self.max_buffer_bytes: int = self._device.maxBufferLength()
            working_set: int = self._device.recommendedMaxWorkingSetSize()
        self.pool = Pool(self._new_memory, lambda memory: None, working_set // 32)
        self.max_held_bytes = working_set // 8  # by unfinished launches
        self._lock = locks.renewed()
        self._batch = _Batch()
        self._in_flight: deque[_Batch] = deque()
        self._unreported: str | None = None  # a failure that no call has raised yet
        self._has_failed = False
        self._placeholder = self._buffer(0, filled=False)  # for slots that a kernel will not touch
        # Kernels write stamps. Nothing reads them, since Metal itself reports a failure here.
        self._stamps = self._new_memory(4096)

    def compile(self, shader: Shader) -> DirectPipeline:
        self._check_process()
        metal, source = self._metal, shader.source()
        with self._autorelease_pool():
            options = metal.MTLCompileOptions.alloc().init()  # the same as metalcompute's
            options.setFastMathEnabled_(True)
            options.setLanguageVersion_(metal.MTLLanguageVersion2_3)
            library, error = self._device.newLibraryWithSource_options_error_(source, options, None)
            function = None if library is None else library.newFunctionWithName_(shader.entry)
            state = None
            if function is not None:
                state, error = self._device.newComputePipelineStateWithFunction_error_(
                    function, None
                )
            if state is None:
                raise DeviceError(
                    f"device {self.name!r} cannot compile kernel {shader.name}:\n{_text(error)}"
                )
            granted = state.maxTotalThreadsPerThreadgroup()
        if granted < shader.threads:
            raise apple.too_few_threads(self.name, shader.name, shader.threads, granted)
        (kernel,) = translate.kernels(source)
        outputs = frozenset(slot - _FIRST_SLOT for slot in kernel.writable_slots())
        return DirectPipeline(shader, state, outputs)

    def allocate(self, nbytes: int) -> DirectBuffer:
        return self._allocate(nbytes, filled=False)

    def upload(self, data: NDArray[Any], dtype: DType) -> DirectBuffer:
        buffer = self._allocate(data.size * dtype.itemsize, filled=True)
        np.ndarray(data.shape, dtype, buffer.lease.block.contents)[...] = data
        return buffer

    def launch(
        self,
        pipeline: DirectPipeline,
        groups: int,
        params: bytes,
        buffers: Sequence[DirectBuffer | None],
        seconds: float = 0.0,
    ) -> None:
        self.launch_each(pipeline, ((groups, params),), buffers, seconds)

    def launch_each(
        self,
        pipeline: DirectPipeline,
        launches: Iterable[tuple[int, bytes]],
        buffers: Sequence[DirectBuffer | None],
        seconds: float = 0.0,
    ) -> None:
        self._check_process()
        bound = tuple(buffers)
        with self._lock:
            for groups, params in launches:
                if self._batch.seconds + seconds > apple.COMMAND_BUFFER_SECONDS:
                    self._commit()
                batch = self._batch
                batch.launches.append(_Launch(pipeline, groups, params, bound))
                batch.seconds += seconds
                if len(batch.launches) >= apple.MAX_DISPATCHES:
                    self._commit()

    def read(self, buffer: DirectBuffer, start: int, nbytes: int) -> NDArray[np.uint8]:
        self._check_process()
        with self._lock:
            self._drain()
            if buffer.failure is not None:
                self._unreported = None
                raise DeviceError(f"this result is spoilt, because {buffer.failure}")
            return buffer.lease.block.contents[start : start + nbytes].copy()

    def synchronize(self) -> None:
        self._check_process()
        with self._lock:
            self._drain()
            failure, self._unreported = self._unreported, None
        if failure is not None:
            raise DeviceError(failure)

    def granted_threads(self, pipeline: DirectPipeline) -> int:
        """The size of the pipeline's threadgroups. `compile` refuses one that cannot have it."""
        return pipeline.shader.threads

    def _check_process(self) -> None:
        apple.check_process(self.name)

    def _allocate(self, nbytes: int, filled: bool) -> DirectBuffer:
        self._check_process()
        with self._lock:
            held = self._batch.allocated_bytes + sum(b.allocated_bytes for b in self._in_flight)
            if held > self.max_held_bytes:
                self._drain()
            try:
                buffer = self._buffer(nbytes, filled)
            except MemoryError:
                self._drain()  # finished launches give their buffers back
                buffer = self._buffer(nbytes, filled)
            self._batch.allocated_bytes += nbytes
        return buffer

    def _buffer(self, nbytes: int, filled: bool) -> DirectBuffer:
        """A buffer from the pool. `filled` says whether the host is about to write all of it."""
        return DirectBuffer(self.pool.take(nbytes))

    def _new_memory(self, nbytes: int) -> Memory:
        if nbytes <= self.max_buffer_bytes:  # Metal's validation aborts on a longer one
            with self._autorelease_pool():
                shared = self._metal.MTLResourceStorageModeShared
                buffer = self._device.newBufferWithLength_options_(nbytes, shared)
                if buffer is not None:
                    contents = buffer.contents().as_buffer(nbytes)
                    return Memory(buffer, np.frombuffer(contents, np.uint8))
        raise MemoryError(f"device {self.name!r} cannot allocate {nbytes:,} bytes")

    def _drain(self) -> None:
        """Finish every launch."""
        self._commit()
        if self._in_flight:
            self._wait(len(self._in_flight))
        self._batch.allocated_bytes = 0

    def _commit(self) -> None:
        """Send the open batch to the GPU. If that fails, the batch stays open."""
        batch = self._batch
        if not batch.launches:
            return
        self._retire_finished()
        if len(self._in_flight) >= MAX_IN_FLIGHT:
            self._wait(MAX_IN_FLIGHT // 2)
        stamp_bytes = 4 * (1 + max(launch.groups for launch in batch.launches))
        if stamp_bytes > self._stamps.contents.size:
            # Not from the pool. A command buffer retains the old one for as long as it needs it.
            self._stamps = self._new_memory(2 * stamp_bytes)
        # Ctrl-C must neither leave an encoder open, which Metal aborts on, nor repeat a launch.
        with interrupts_deferred(), self._autorelease_pool():
            command_buffer = self._queue.commandBuffer()
            encoder = None if command_buffer is None else command_buffer.computeCommandEncoder()
            if encoder is None:
                raise DeviceError(f"device {self.name!r} cannot make a command buffer")
            try:
                self._encode(encoder, batch.launches)
            finally:
                encoder.endEncoding()
            command_buffer.commit()
            batch.command_buffer = command_buffer
            self._in_flight.append(batch)
            self._batch = _Batch()
        events.committed()

    def _encode(self, encoder: Any, launches: list[_Launch]) -> None:
        """The encoder is serial: each dispatch sees what the earlier ones wrote."""
        set_buffer, set_bytes = encoder.setBuffer_offset_atIndex_, encoder.setBytes_length_atIndex_
        dispatch = encoder.dispatchThreadgroups_threadsPerThreadgroup_
        set_buffer(self._stamps.buffer, 0, _STAMPS_SLOT)
        last_pipeline = last_buffers = None
        bound: dict[int, DirectBuffer] = {}  # by slot. Most of a time loop's hold the placeholder
        for pipeline, groups, params, buffers in launches:
            if pipeline is not last_pipeline:
                encoder.setComputePipelineState_(pipeline.state)
            if buffers is not last_buffers:
                for slot, buffer in enumerate(buffers, _FIRST_SLOT):
                    if bound.get(slot) is not (buffer := buffer or self._placeholder):
                        bound[slot] = buffer
                        set_buffer(buffer.lease.block.buffer, 0, slot)
            set_bytes(params, len(params), _PARAMS_SLOT)
            dispatch((groups, 1, 1), (pipeline.shader.threads, 1, 1))
            last_pipeline, last_buffers = pipeline, buffers

    def _wait(self, count: int) -> None:
        """Block until the oldest `count` command buffers have ended."""
        events.waited()
        with self._autorelease_pool():
            for batch in list(self._in_flight)[:count]:
                batch.command_buffer.waitUntilCompleted()
        self._retire_finished()

    def _retire_finished(self) -> None:
        """Drop the batches that have ended, which frees their buffers. Does not block."""
        metal = self._metal
        with self._autorelease_pool():
            while self._in_flight:
                batch = self._in_flight[0]
                command_buffer, failure = batch.command_buffer, None
                status = command_buffer.status()
                if status == metal.MTLCommandBufferStatusError:
                    failure = self._describe_failure(batch)
                    self._unreported, self._has_failed = self._unreported or failure, True
                elif status != metal.MTLCommandBufferStatusCompleted:
                    return
                elif events.is_profiling():
                    events.gpu_worked(command_buffer.GPUEndTime() - command_buffer.GPUStartTime())
                if self._has_failed:
                    _mark_spoilt(batch.launches, failure)
                self._in_flight.popleft()

    def _describe_failure(self, batch: _Batch) -> str:
        kernels = ", ".join(dict.fromkeys(launch.pipeline.shader.name for launch in batch.launches))
        cause = _text(batch.command_buffer.error())
        return f"a command buffer failed on device {self.name!r}: {cause}\nIts kernels: {kernels}"


def _mark_spoilt(launches: list[_Launch], failure: str | None) -> None:
    """Mark the outputs of failed launches, and of launches that were given a spoilt buffer."""
    for pipeline, _, _, buffers in launches:
        if cause := failure or next((b.failure for b in buffers if b and b.failure), None):
            for place, buffer in enumerate(buffers):
                if buffer and place in pipeline.outputs:
                    buffer.failure = cause


def _text(error: Any) -> str:
    """Of an NSError."""
    return "Metal gave no reason" if error is None else str(error.localizedDescription())


def open_launcher() -> Launcher:
    try:
        with locks.importing:
            # `Metal` imports AppKit, and so loads CoreGraphics, without which there is no device.
            metal, objc = importlib.import_module("Metal"), importlib.import_module("objc")
    except ImportError as error:
        raise DeviceError(
            f"PyObjC's Metal cannot be imported ({error}). "
            "On a Mac, run: pip install 'pyobjc-framework-Metal>=13.1'"
        ) from None
    return DirectLauncher(metal, objc, macos.gpu_cores() or apple.FEWEST_CORES)
