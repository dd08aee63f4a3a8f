"""The launcher for NVIDIA GPUs: the same Metal source, through NVRTC and the driver's bindings."""

import ctypes
import importlib
import os
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metalrnn.backend import events
from metalrnn.backend.arrays import DType
from metalrnn.backend.errors import DeviceError
from metalrnn.backend.launchers import nvrtc
from metalrnn.backend.launchers.base import MAX_BUFFERS, MAX_PARAMS_BYTES, Buffer, Launcher, Series
from metalrnn.backend.launchers.cuda_series import Chains, CudaPipeline
from metalrnn.backend.launchers.cuda_source import OVERLAPPING, PARAMS_START, is_for_series
from metalrnn.backend.launchers.metal import MetalLauncher
from metalrnn.backend.launchers.metal_direct import DirectLauncher
from metalrnn.backend.resources import locks
from metalrnn.backend.resources.pool import Lease, Pool
from metalrnn.shaders import Shader

# For `metalrnn bench --like`. It names a Metal launcher: kernels are then chosen with that one's
# costs, and a series is launched one by one, since no Mac has CUDA graphs.
LIKE_VARIABLE = "METALRNN_CUDA_LIKE"

_PACK_POINTERS = [struct.Struct(f"{count}P").pack_into for count in range(MAX_BUFFERS + 1)]


class CudaBuffer:
    __slots__ = ("_lease", "address")

    def __init__(self, lease: Lease[int]) -> None:
        self._lease = lease
        self.address = lease.block


class _Arguments(threading.local):
    """A thread's place for a launch's arguments, with the driver's table of them made only once."""

    def __init__(self) -> None:
        self._values = ctypes.create_string_buffer(PARAMS_START + MAX_PARAMS_BYTES)
        start = ctypes.addressof(self._values)
        addresses = [start + PARAMS_START, *range(start, start + 8 * MAX_BUFFERS, 8)]
        self._table = (ctypes.c_void_p * len(addresses))(*addresses)
        self.values_and_table = memoryview(self._values).cast("B"), ctypes.addressof(self._table)


class CudaLauncher:
    """Launches are asynchronous, on `stream()`, and can be captured in a CUDA graph.

    A launch needs nothing of a buffer but its `address`, so a subclass may allocate elsewhere.
    """

    name = "cuda"
    launch_seconds = 5e-6
    series_seconds = 0.6e-6
    is_apple = False
    _uses_chains = True

    def __init__(self, ordinal: int = 0) -> None:
        self._driver = driver = _load_driver()
        device = self._checked("open the GPU", driver.cuDeviceGet(ordinal))

        def attribute(name: str) -> int:
            code = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(self._checked("query the GPU", driver.cuDeviceGetAttribute(code, device)))

        name = self._checked("query the GPU", driver.cuDeviceGetName(256, device))
        self.description: str = name.partition(b"\0")[0].decode().strip()
        if like := os.environ.get(LIKE_VARIABLE):
            self._imitate(like)
        self.cores = attribute("MULTIPROCESSOR_COUNT")
        self.architecture = 10 * attribute("COMPUTE_CAPABILITY_MAJOR")
        self.architecture += attribute("COMPUTE_CAPABILITY_MINOR")
        if self.architecture not in nvrtc.bindings().nvrtcGetSupportedArchs()[1]:
            raise DeviceError(
                f"the installed NVRTC cannot compile for {self.description} "
                f"(sm_{self.architecture}). For a new GPU, run: pip install -U nvidia-cuda-nvrtc"
            )
        self.max_buffer_bytes = int(self._checked("query the GPU", driver.cuDeviceTotalMem(device)))
        # The primary context is the one that PyTorch uses, so its pointers are valid here.
        self._context = self._checked("open the GPU", driver.cuDevicePrimaryCtxRetain(device))
        self._context_handle = int(self._context)
        overlap = self.architecture >= OVERLAPPING
        self._arguments, self._chains = _Arguments(), Chains(driver, self._checked, overlap)
        # Without the pool, buffers have their exact sizes, which is what compute-sanitizer checks.
        limit = 0 if os.environ.get("METALRNN_CUDA_POOL") == "0" else self.max_buffer_bytes // 16
        self.pool = Pool(self._new_block, self._free_block, limit)

    def stream(self) -> int:
        """The stream for the next call. One stream keeps the reuse of pooled memory in order."""
        return 0

    def compile(self, shader: Shader) -> CudaPipeline:
        driver, what = self._driver, f"load kernel {shader.name}"
        image = nvrtc.cubin(shader, self.architecture)
        module = self._call(what, driver.cuModuleLoadData, image)
        entry = f"metal_{shader.entry}".encode()
        function = self._call(what, driver.cuModuleGetFunction, module, entry)
        post = None
        if is_for_series(shader):
            post = self._call(what, driver.cuModuleGetFunction, module, b"post")
        return CudaPipeline(shader.name, function, shader.threads, post)

    def allocate(self, nbytes: int) -> Buffer:
        return CudaBuffer(self.pool.take(nbytes))

    def upload(self, data: NDArray[Any], dtype: DType) -> Buffer:
        # Were `data` pinned, the GPU would read it later: copy a small one, wait for a large one.
        host = np.array(data, dtype, order="C", copy=True if data.size <= 2**15 else None)
        buffer = self.allocate(host.nbytes)
        if host.nbytes:
            copy = self._driver.cuMemcpyHtoDAsync
            self._call("upload", copy, buffer.address, host.ctypes.data, host.nbytes, self.stream())
            if np.may_share_memory(host, data):
                self.synchronize()
        return buffer

    def launch(
        self,
        pipeline: CudaPipeline,
        groups: int,
        params: bytes,
        buffers: Sequence[Buffer | None],
        seconds: float = 0.0,
    ) -> None:
        self.launch_each(pipeline, ((groups, params),), buffers)

    def launch_each(
        self,
        pipeline: CudaPipeline,
        launches: Iterable[tuple[int, bytes]],
        buffers: Sequence[Buffer | None],
        seconds: float = 0.0,
    ) -> None:
        values, table = self._arguments.values_and_table
        pointers = [0 if buffer is None else buffer.address for buffer in buffers]
        _PACK_POINTERS[len(pointers)](values, 0, *pointers)
        name, function, threads, post = pipeline
        launch, stream = self._driver.cuLaunchKernel, self.stream()
        pushed = self._enter_context()
        try:
            if post is not None:
                table += 8  # its one argument is all of `values`, which the second entry points to
                if self._uses_chains and isinstance(launches, Series):
                    launches = self._chains.launch(pipeline, launches, stream, values, table)
            for groups, params in launches:
                values[PARAMS_START : PARAMS_START + len(params)] = params
                result = launch(function, groups, 1, 1, threads, 1, 1, 0, stream, table, 0)
                if result[0]:
                    self._checked(f"launch kernel {name}", result)
        finally:
            if pushed:
                self._driver.cuCtxPopCurrent()

    def read(self, buffer: Buffer, start: int, nbytes: int) -> NDArray[np.uint8]:
        host = np.empty(nbytes, np.uint8)
        if nbytes:
            copy, source = self._driver.cuMemcpyDtoHAsync, buffer.address + start
            self._call("finish its work", copy, host.ctypes.data, source, nbytes, self.stream())
        self.synchronize()
        return host

    def synchronize(self) -> None:
        events.waited()
        self._call("finish its work", self._driver.cuStreamSynchronize, self.stream())

    def granted_threads(self, pipeline: CudaPipeline) -> int:
        """The largest threadgroup in which the driver would run the pipeline."""
        limit = self._driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        query = self._driver.cuFuncGetAttribute
        return int(self._call(f"query kernel {pipeline.name}", query, limit, pipeline.function))

    def _imitate(self, name: str) -> None:
        costs = {
            kind.name: (kind.launch_seconds, kind.series_seconds)
            for kind in (MetalLauncher, DirectLauncher)
        }
        if name not in costs:
            raise ValueError(f"{LIKE_VARIABLE} must be one of {tuple(costs)}, got {name!r}")
        self.launch_seconds, self.series_seconds = costs[name]
        self._uses_chains = False
        self.description += f" (like {name})"  # so that this GPU's own tuning does not apply

    def _new_block(self, nbytes: int) -> int:
        return int(self._call(f"allocate {nbytes:,} bytes", self._driver.cuMemAlloc, nbytes))

    def _free_block(self, address: int) -> None:
        """Finalisers call this, so a failure is left for the next call to report."""
        pushed = self._enter_context()
        self._driver.cuMemFree(address)  # waits for the kernels that use it
        if pushed:
            self._driver.cuCtxPopCurrent()

    def _enter_context(self) -> bool:
        """Make our context this thread's. True if it hides another GPU's, and must be popped."""
        current = int(self._driver.cuCtxGetCurrent()[1] or 0)
        if current == self._context_handle:
            return False
        (self._driver.cuCtxPushCurrent if current else self._driver.cuCtxSetCurrent)(self._context)
        return current != 0

    def _call(self, what: str, function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
        pushed = self._enter_context()
        try:
            return self._checked(what, function(*arguments))
        finally:
            if pushed:
                self._driver.cuCtxPopCurrent()

    def _checked(self, what: str, result: tuple[Any, ...]) -> Any:
        """The value that a driver call returned after its status."""
        status = result[0]
        if not status:
            return result[-1]
        kind = MemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else DeviceError
        raise kind(f"device {self.name!r} failed to {what}: {status.name}")


def _load_driver() -> Any:
    try:
        with locks.importing:
            driver = importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise DeviceError(f"cuda-bindings cannot be imported ({error}). {nvrtc.INSTALL}") from None
    advice = "It needs an NVIDIA GPU and driver 580 or later. To check them, run: nvidia-smi"
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError):
        raise DeviceError(f"CUDA has no driver here. {advice}") from None
    if status:
        raise DeviceError(f"CUDA cannot start ({status.name}). {advice}")
    if driver.cuDriverGetVersion()[1] < 13000:
        raise DeviceError(f"CUDA's driver is too old. {advice}")
    return driver


def open_launcher() -> Launcher:
    try:
        return CudaLauncher()
    except MemoryError as error:  # other processes have left no room for a context
        raise DeviceError(str(error)) from None
