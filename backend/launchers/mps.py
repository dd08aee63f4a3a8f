"""MPS tensors, through `torch.mps.compile_shader`: no host copy, and no metalcompute.

From 2.15 on, torch raises a failed command buffer itself, at the program's next wait. So we never
wait. With an older torch only the kernels' stamps tell of a failure, and reading them is a wait.
"""

import atexit
import math
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage
from torch.torch_version import TorchVersion

from metalrnn.backend import events
from metalrnn.backend.arrays import DType
from metalrnn.backend.errors import DeviceError
from metalrnn.backend.launchers import apple
from metalrnn.backend.launchers.mps_stamps import Stamps
from metalrnn.backend.launchers.torch_memory import ALIGNMENT, TensorBuffer, float_count
from metalrnn.backend.program import Mode
from metalrnn.backend.resources import locks, macos
from metalrnn.shaders import Shader

MAX_DEFERRED = 64  # forward passes whose stamps are left for a backward pass to read


class _Pipeline(NamedTuple):
    shader: Shader
    kernel: Any


class _Deferred(NamedTuple):
    stamps: Stamps
    saved: list[weakref.ref[UntypedStorage]]  # what its backward pass will be given


class _ThreadState(threading.local):
    stamps: Stamps | None = None  # of this thread's launches since its last pass ended


class MpsLauncher:
    """Launches join torch's command buffer, which is committed before it can grow too long."""

    name = "mps"
    launch_seconds = series_seconds = 15e-6  # a guess at torch's handling of the arguments
    is_apple = True

    def __init__(self, home: torch.device, mps: Any, chip: str) -> None:
        """`mps` is the module `torch.mps`, or one that looks like it."""
        self._home, self._mps = home, mps
        self.description = f"{chip} (torch {torch.__version__})"
        self.cores = macos.gpu_cores() or apple.FEWEST_CORES
        self.max_buffer_bytes: int = max(2**28, mps.recommended_max_memory() // 2)
        self._reads_stamps = TorchVersion(torch.__version__) < "2.15"
        self._record_event = mps.Event().record
        self._placeholder = self.allocate(0)  # torch cannot leave a slot empty
        self._unread_stamps = torch.zeros(4096, dtype=torch.int32, device=home)
        self._open_seconds, self._open_launches = 0.0, 0  # ours, in torch's open command buffer
        self._thread = _ThreadState()
        # Autograd runs a backward pass on a thread of its own, so all threads share these.
        self._lock = locks.renewed()
        self._deferred: list[_Deferred] = []
        self._may_defer = 0
        self._spoilt: weakref.WeakKeyDictionary[UntypedStorage, str] = weakref.WeakKeyDictionary()
        atexit.register(_report_at_exit, self._deferred)  # a collection could come inside a trace

    def compile(self, shader: Shader) -> _Pipeline:
        try:
            kernel = getattr(self._mps.compile_shader(shader.source()), shader.entry)
        except (RuntimeError, SyntaxError) as error:
            message = f"device {self.name!r} cannot compile kernel {shader.name}:\n{error}"
            raise DeviceError(message) from None
        if (granted := kernel.max_threads_per_threadgroup) < shader.threads:
            raise apple.too_few_threads(self.name, shader.name, shader.threads, granted)
        return _Pipeline(shader, kernel)

    def granted_threads(self, pipeline: _Pipeline) -> int:
        """`compile` refuses a kernel that cannot have its own size."""
        return pipeline.shader.threads

    def allocate(self, nbytes: int) -> TensorBuffer:
        return TensorBuffer(
            torch.empty(float_count(nbytes), dtype=torch.float32, device=self._home)
        )

    def adopt(self, storage: UntypedStorage, address: int) -> tuple[TensorBuffer, int]:
        """Torch binds a tensor at its storage offset, so make one at an aligned byte."""
        if not address:
            return self._placeholder, 0
        start, skew = divmod(address - storage.data_ptr(), ALIGNMENT)
        first_byte = torch.empty(0, dtype=torch.uint8, device=self._home)
        return TensorBuffer(first_byte.set_(storage, start * ALIGNMENT, (1,), (1,))), skew

    def upload(self, data: NDArray[Any], dtype: DType) -> TensorBuffer:
        host = np.zeros(max(-(-data.size * dtype.itemsize // 4), 1), np.int32)
        np.ndarray(data.shape, dtype, host)[...] = data
        with self._waiting():
            return TensorBuffer(torch.from_numpy(host).to(self._home).view(torch.float32))

    def launch(
        self,
        pipeline: _Pipeline,
        groups: int,
        params: bytes,
        buffers: Sequence[TensorBuffer | None],
        seconds: float = 0.0,
    ) -> None:
        self.launch_each(pipeline, ((groups, params),), buffers, seconds)

    def launch_each(
        self,
        pipeline: _Pipeline,
        launches: Iterable[tuple[int, bytes]],
        buffers: Sequence[TensorBuffer | None],
        seconds: float = 0.0,
    ) -> None:
        shader, kernel = pipeline
        tensors = [(buffer or self._placeholder).tensor for buffer in buffers]
        try:
            for groups, params in launches:
                is_long = self._open_seconds + seconds > apple.COMMAND_BUFFER_SECONDS
                if is_long or self._open_launches >= apple.MAX_DISPATCHES:
                    self._commit()
                kernel(
                    memoryview(params).cast("i").tolist(),  # floats too travel as their bits
                    self._stamps_for(shader, groups),
                    *tensors,
                    threads=groups * shader.threads,  # torch would cut the last group short
                    group_size=shader.threads,
                    arg_casts={0: "int32"},  # else each field would become an int64
                )
                self._open_seconds += seconds
                self._open_launches += 1
        except RuntimeError as error:
            self._thread.stamps = None  # this error stands for them
            message = f"kernel {shader.name} failed on device {self.name!r}: {error}"
            raise DeviceError(message) from None

    def read(self, buffer: TensorBuffer, start: int, nbytes: int) -> NDArray[np.uint8]:
        self._check_stamps()
        data: Tensor = buffer.tensor.view(-1).view(torch.uint8)[start : start + nbytes]
        with self._waiting():
            return data.to("cpu", copy=True).numpy()

    def synchronize(self) -> None:
        if not self._check_stamps():
            with self._waiting():
                self._mps.synchronize()

    def end_pass(
        self, mode: Mode, inputs: Sequence[Any], results: Sequence[Tensor], saved: Sequence[Tensor]
    ) -> None:
        """With a torch before 2.15, wait and raise if a launch was dropped, or defer that.

        A forward pass leaves its wait to the backward pass, so that a training step has only one.
        But a backward pass may never come, so each one earns this for one later forward pass only.
        """
        if not self._reads_stamps:
            return
        with self._lock:
            if mode == "training" and self._may_defer and len(self._deferred) < MAX_DEFERRED:
                self._may_defer -= 1
                self._defer(results, saved)
                return
            if mode == "backward":
                self._may_defer = min(self._may_defer + 1, MAX_DEFERRED)
            self._check_stamps()
            for storage in inputs if self._spoilt else ():
                if storage is not None and storage in self._spoilt:
                    raise DeviceError(f"the forward pass failed: {self._spoilt[storage]}")

    def abandon_pass(self) -> None:
        self._thread.stamps = None

    def _defer(self, results: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
        """The results can be read before the error comes, so the GPU makes spoilt ones NaN."""
        stamps, self._thread.stamps = self._thread.stamps, None
        if stamps is None:
            return
        storages = [weakref.ref(tensor.untyped_storage()) for tensor in saved]
        self._deferred.append(_Deferred(stamps, storages))
        self._commit()  # what follows must not be dropped together with the launches
        is_spoilt = stamps.any_missing()
        for result in results:
            result.masked_fill_(is_spoilt, math.nan)

    def _stamps_for(self, shader: Shader, groups: int) -> Tensor:
        if self._reads_stamps:
            if self._thread.stamps is None:
                self._thread.stamps = Stamps(self._home)
            return self._thread.stamps.add(shader, groups)
        stamps = self._unread_stamps
        if len(stamps) <= groups:
            stamps = self._unread_stamps = stamps.new_zeros(2 * groups)
        return stamps

    def _check_stamps(self) -> bool:
        """Raise if a launch of this thread or of a deferred pass failed. False if there is none."""
        with self._lock:
            own = self._thread.stamps
            passes = self._deferred + ([] if own is None else [_Deferred(own, [])])
            if not passes:
                return False
            self._thread.stamps = None
            with self._waiting():
                causes = Stamps.failures([stamps for stamps, _ in passes])
            for (_, saved), cause in zip(passes, causes, strict=True):
                for reference in saved:
                    if cause and (storage := reference()) is not None:
                        self._spoilt[storage] = cause
            self._deferred.clear()
        if cause := next(filter(None, causes), None):
            raise DeviceError(cause)
        return True

    def _commit(self) -> None:
        """Torch would let its command buffer grow, and macOS kills one that runs long."""
        if self._open_launches:
            self._record_event()  # torch commits when it records an event
            self._committed()

    def _committed(self) -> None:
        self._open_seconds, self._open_launches = 0.0, 0
        events.committed()

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        """Round a call in which torch commits, waits, and may raise a failed command buffer."""
        if self._open_launches:
            self._committed()
        events.waited()
        try:
            yield
        except RuntimeError as error:
            raise DeviceError(f"device {self.name!r} failed to finish its work: {error}") from None


def _report_at_exit(deferred: list[_Deferred]) -> None:
    """No later call has read these stamps. Python prints the error."""
    if deferred:
        for cause in filter(None, Stamps.failures([stamps for stamps, _ in deferred])):
            raise DeviceError(cause)
