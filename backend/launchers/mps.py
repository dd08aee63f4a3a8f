"""MPS tensors, through `torch.mps.compile_shader`: no host copy, and no metalcompute."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from metalrnn.backend.arrays import DType
from metalrnn.backend.errors import DeviceError
from metalrnn.backend.launchers.metal import check_stamps
from metalrnn.backend.launchers.torch_memory import ALIGNMENT, TensorBuffer, float_count
from metalrnn.shaders import Shader

_MAX_UNCHECKED = 256  # launches; bounds the memory that their stamps take


class _Pipeline(NamedTuple):
    shader: Shader
    kernel: Any


class _Unchecked(threading.local):
    """Each thread answers for its own launches."""

    def __init__(self) -> None:
        self.launches: list[tuple[Shader, Tensor]] = []


class MpsLauncher:
    """Launches queue up on torch's stream. `synchronize` reads their stamps, all at once."""

    name = "mps"
    # A guess at zeroing the stamps, encoding and committing.
    launch_seconds = series_seconds = 50e-6
    cores = 8  # as in the Metal launcher
    is_apple = True

    def __init__(self, home: torch.device, mps: Any, chip: str) -> None:
        """`mps` is the module `torch.mps`, or one that looks like it."""
        self._home, self._mps = home, mps
        self.description = f"{chip} (torch {torch.__version__})"
        self.max_buffer_bytes: int = max(2**28, mps.recommended_max_memory() // 2)
        self._unchecked = _Unchecked()
        self._commit = mps.Event().record
        self._placeholder = self.allocate(0)  # torch cannot leave a slot empty

    def compile(self, shader: Shader) -> _Pipeline:
        try:
            kernel = getattr(self._mps.compile_shader(shader.source()), shader.entry)
        except (RuntimeError, SyntaxError) as error:
            message = f"device {self.name!r} cannot compile kernel {shader.name}:\n{error}"
            raise DeviceError(message) from None
        if (granted := kernel.max_threads_per_threadgroup) < shader.threads:
            raise DeviceError(
                f"kernel {shader.name} needs threadgroups of {shader.threads} threads, "
                f"but device {self.name!r} grants {granted}"
            )
        return _Pipeline(shader, kernel)

    def allocate(self, nbytes: int) -> TensorBuffer:
        return TensorBuffer(
            torch.empty(float_count(nbytes), dtype=torch.float32, device=self._home)
        )

    def adopt(self, storage: torch.UntypedStorage, address: int) -> tuple[TensorBuffer, int]:
        """Torch binds a tensor at its storage offset, so make one at an aligned byte."""
        if not address:
            return self._placeholder, 0
        start, skew = divmod(address - storage.data_ptr(), ALIGNMENT)
        first_byte = torch.empty(0, dtype=torch.uint8, device=self._home)
        return TensorBuffer(first_byte.set_(storage, start * ALIGNMENT, (1,), (1,))), skew

    def upload(self, data: NDArray[Any], dtype: DType) -> TensorBuffer:
        host = np.zeros(max(-(-data.size * dtype.itemsize // 4), 1), np.int32)
        np.ndarray(data.shape, dtype, host)[...] = data
        return TensorBuffer(torch.from_numpy(host).to(self._home).view(torch.float32))

    def launch(
        self,
        pipeline: _Pipeline,
        groups: int,
        params: bytes,
        buffers: Sequence[TensorBuffer | None],
    ) -> None:
        shader, kernel = pipeline
        stamps = torch.zeros(1 + groups, dtype=torch.int32, device=self._home)
        try:
            kernel(
                np.frombuffer(params, np.int32).tolist(),  # floats too travel as their bits
                stamps,
                *[(block or self._placeholder).tensor for block in buffers],
                threads=groups * shader.threads,  # whole groups: torch would cut the last one short
                group_size=shader.threads,
                arg_casts={0: "int32"},  # else each field would become an int64
            )
            # Torch gathers launches in one command buffer, which macOS kills if it runs long.
            self._commit()
        except RuntimeError as error:
            message = f"kernel {shader.name} failed on device {self.name!r}: {error}"
            raise DeviceError(message) from None
        self._unchecked.launches.append((shader, stamps))
        if len(self._unchecked.launches) >= _MAX_UNCHECKED:
            self.synchronize()

    def launch_each(
        self,
        pipeline: _Pipeline,
        launches: Iterable[tuple[int, bytes]],
        buffers: Sequence[TensorBuffer | None],
    ) -> None:
        for groups, params in launches:
            self.launch(pipeline, groups, params, buffers)

    def read(self, buffer: TensorBuffer, start: int, nbytes: int) -> NDArray[np.uint8]:
        self.synchronize()
        data: Tensor = buffer.tensor.view(-1).view(torch.uint8)[start : start + nbytes]
        return data.to("cpu", copy=True).numpy()

    def synchronize(self) -> None:
        launches, self._unchecked.launches = self._unchecked.launches, []
        if not launches:
            return
        stamps = torch.cat([own for _, own in launches]).cpu().numpy().view(np.uint32)
        for shader, own in launches:
            check_stamps(self.name, shader, stamps[: len(own)])
            stamps = stamps[len(own) :]

    def end_pass(self) -> None:
        """Waits, so that a dropped launch raises in the call that it spoilt."""
        self.synchronize()
