"""CUDA tensors: memory from torch's allocator, launches on torch's current stream."""

from collections.abc import Callable

import torch

from metalrnn.backend.launchers.cuda import CudaLauncher
from metalrnn.backend.launchers.torch_memory import ALIGNMENT, TensorBuffer, float_count
from metalrnn.backend.program import Mode


class TorchCudaLauncher(CudaLauncher):
    """Torch reuses a freed block only on the stream that had it, so scratch needs no waiting."""

    def __init__(self, home: torch.device, current_stream: Callable[[int], int]) -> None:
        super().__init__(home.index)
        self._home, self._index, self._current_stream = home, home.index, current_stream

    def stream(self) -> int:
        return self._current_stream(self._index)

    def allocate(self, nbytes: int) -> TensorBuffer:
        # Torch parses these arguments faster than those of `empty`.
        shape = (float_count(nbytes),)
        tensor = torch.empty_strided(shape, (1,), dtype=torch.float32, device=self._home)
        return TensorBuffer(tensor, tensor.data_ptr())

    def adopt(self, storage: torch.UntypedStorage, address: int) -> tuple[TensorBuffer, int]:
        skew = address % ALIGNMENT
        return TensorBuffer(None, address - skew), skew

    def end_pass(self, mode: Mode, inputs: object, results: object, saved: object) -> None:
        """CUDA reports a failed launch itself."""

    def abandon_pass(self) -> None:
        pass
