"""The launcher for Apple GPUs, on metalcompute 0.2.9 or a module that looks like it."""

import importlib
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from metalrnn.backend import events
from metalrnn.backend.arrays import DType
from metalrnn.backend.errors import DeviceError
from metalrnn.backend.launchers import apple, pipeline_trial
from metalrnn.backend.launchers.apple import Memory
from metalrnn.backend.launchers.base import DRY_RUN, MAX_BUFFERS, MAX_PARAMS_BYTES, Launcher
from metalrnn.backend.resources import locks, macos
from metalrnn.backend.resources.pool import Lease, Pool
from metalrnn.shaders import Shader

LAUNCHES_BEFORE_WARNING = 5_000  # about where the cost of a launch is expected to have doubled

# metalcompute's C and Swift halves number their errors differently, so this is what it says when
# Metal refuses to build a pipeline.
_REFUSED_PIPELINE = "Cannot create command encoder"
_REFUSAL = "Metal refused to build its pipeline, as it does when a kernel needs what the GPU lacks"

# metalcompute's tables belong to the process and have no lock, and its completion handler reads
# them on another thread. So one launch is in flight at a time, and nothing else is called then.
_lock = locks.renewed()


class MetalPipeline(NamedTuple):
    shader: Shader
    function: Any


class MetalLauncher:
    """Each launch is waited for, and its stamps are checked, before the call returns."""

    name = "metal"
    # Third parties report 120 us to commit and wait, without a pipeline.
    launch_seconds = series_seconds = 200e-6
    is_apple = True

    def __init__(self, module: Any, cores: int = apple.FEWEST_CORES) -> None:
        self._check_process()
        self._error = module.error
        self.cores = cores
        try:
            with _lock:
                self._device = module.Device()
                gpus = module.get_devices()
        except self._error as error:
            raise DeviceError(f"metalcompute finds no Metal GPU here: {error}") from None
        # The device shows its name only in its text, "metalcompute.Device(Apple M1)".
        gpu = next((gpu for gpu in gpus if f"({gpu.deviceName})" in str(self._device)), gpus[0])
        self.description: str = gpu.deviceName
        # Metal's own limit is out of reach, but it is at least 256 MB.
        self.max_buffer_bytes: int = max(2**28, gpu.recommendedWorkingSetSize // 2)
        self.pool = Pool(self._new_memory, lambda memory: None, self.max_buffer_bytes // 16)
        self._launches = 0
        self._placeholder = self.allocate(0)  # metalcompute cannot leave a slot empty

    def compile(self, shader: Shader) -> MetalPipeline:
        try:
            return MetalPipeline(shader, self._function(shader))
        except self._error as error:
            message = f"device {self.name!r} cannot compile kernel {shader.name}:\n{error}"
            raise DeviceError(message) from None

    def allocate(self, nbytes: int) -> Lease[Memory]:
        return self._lease(nbytes, filled=False)

    def upload(self, data: NDArray[Any], dtype: DType) -> Lease[Memory]:
        buffer = self._lease(data.size * dtype.itemsize, filled=True)
        np.ndarray(data.shape, dtype, buffer.block.contents)[...] = data
        return buffer

    def launch(
        self,
        pipeline: MetalPipeline,
        groups: int,
        params: bytes,
        buffers: Sequence[Lease[Memory] | None],
        seconds: float = 0.0,
    ) -> None:
        stamps = self._dispatch(pipeline, groups, params, buffers, first_stamps=0)
        check_stamps(self.name, pipeline.shader, stamps)

    def launch_each(
        self,
        pipeline: MetalPipeline,
        launches: Iterable[tuple[int, bytes]],
        buffers: Sequence[Lease[Memory] | None],
        seconds: float = 0.0,
    ) -> None:
        for groups, params in launches:
            self.launch(pipeline, groups, params, buffers)

    def read(self, buffer: Lease[Memory], start: int, nbytes: int) -> NDArray[np.uint8]:
        with _lock:
            return buffer.block.contents[start : start + nbytes].copy()

    def synchronize(self) -> None:
        with _lock:
            pass

    def granted_threads(self, pipeline: MetalPipeline) -> int:
        """The size of the pipeline's threadgroups here, from a launch that does no work."""
        stamps = self._dispatch(pipeline, 1, bytes(MAX_PARAMS_BYTES), [None] * MAX_BUFFERS, DRY_RUN)
        return int(stamps[0])

    def _dispatch(
        self,
        pipeline: MetalPipeline,
        groups: int,
        params: bytes,
        buffers: Sequence[Lease[Memory] | None],
        first_stamps: int,
    ) -> NDArray[np.uint32]:
        """Run a launch to its end, and return its stamps."""
        constants = self._lease(len(params), filled=True)
        constants.block.contents.data[: len(params)] = params
        stamp_buffer = self._lease(4 * (1 + groups), filled=True)
        stamps = np.ndarray(1 + groups, np.uint32, stamp_buffer.block.contents)
        stamps[0], stamps[1:] = 0, first_stamps
        bound = [(b or self._placeholder).block.buffer for b in (constants, stamp_buffer, *buffers)]
        try:
            with _lock:
                self._run(pipeline, groups * pipeline.shader.threads, bound)
        except self._error as error:
            cause = _REFUSAL if str(error) == _REFUSED_PIPELINE else error
            message = f"kernel {pipeline.shader.name} failed on device {self.name!r}: {cause}"
            raise DeviceError(message) from None
        events.committed()
        events.waited()
        return stamps.copy()

    def _check_process(self) -> None:
        apple.check_process(self.name)

    def _function(self, shader: Shader) -> Any:
        self._check_process()
        with _lock:
            function = self._device.kernel(shader.source()).function(shader.entry)
        if pipeline_trial.is_refused(shader, self.description):
            raise self._error(_REFUSAL)
        return function

    def _new_memory(self, nbytes: int) -> Memory:
        try:
            with _lock:
                buffer = self._device.buffer(nbytes)
        except self._error as error:
            message = f"device {self.name!r} cannot allocate {nbytes:,} bytes: {error}"
            raise MemoryError(message) from None
        return Memory(buffer, np.frombuffer(buffer, np.uint8))

    def _lease(self, nbytes: int, filled: bool) -> Lease[Memory]:
        """A buffer from the pool. `filled` says whether the host is about to write all of it."""
        self._check_process()
        return self.pool.take(nbytes)

    def _run(self, pipeline: MetalPipeline, threads: int, buffers: list[Any]) -> None:
        pipeline.function(threads, *buffers)  # dropping the handle that this returns waits for it
        self._launches += 1
        if self._launches == LAUNCHES_BEFORE_WARNING:
            warnings.warn(
                f"metalcompute has made {self._launches:,} launches. It keeps every command "
                "buffer, so memory use and the cost of a launch grow until the process ends. "
                "For long jobs, use device 'metal-direct', or metalrnn.torch on mps tensors.",
                RuntimeWarning,
                stacklevel=2,
            )


def check_stamps(device: str, shader: Shader, stamps: NDArray[np.uint32]) -> None:
    """Raise unless the launch ran to its end in groups of its own size. See launch.h."""
    granted, groups = int(stamps[0]), len(stamps) - 1
    if granted not in (0, shader.threads):
        raise apple.too_few_threads(device, shader.name, shader.threads, granted)
    finished = np.count_nonzero(stamps[1:])
    if finished != groups:
        raise DeviceError(
            f"kernel {shader.name} did not finish on device {device!r}: {finished} of its "
            f"{groups} threadgroups reached their end. The GPU dropped or killed the launch, "
            "as it does after a fault, when memory is short, or when a kernel runs too long"
        )


def open_launcher() -> Launcher:
    try:
        with locks.importing, warnings.catch_warnings():
            # Its import warns of a type of its own. As an error, that would be a SystemError.
            warnings.filterwarnings("ignore", ".*metalcompute", DeprecationWarning)
            module = importlib.import_module("metalcompute")
    except ImportError as error:
        raise DeviceError(
            f"metalcompute cannot be imported ({error}). "
            "On a Mac, use device 'metal-direct', or run: pip install 'metalrnn[metal]'"
        ) from None
    return MetalLauncher(module, macos.gpu_cores() or apple.FEWEST_CORES)
