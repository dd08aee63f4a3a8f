"""CUDA tensors: memory from torch's allocator, launches on torch's current stream."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from metalrnn.backend.gpu.array import GpuArray
from metalrnn.backend.launchers.cuda import CudaLauncher
from metalrnn.torch import _indices
from metalrnn.torch._places import checked_address
from metalrnn.torch._resident import ALIGNMENT, Block, Resident, float_count, new_block


class _Launcher(CudaLauncher):
    """Torch reuses a freed block only on the stream that had it, so scratch needs no waiting."""

    def __init__(self, home: torch.device) -> None:
        super().__init__(home.index)
        self._home, self._index = home, home.index

    def stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self._index)

    def allocate(self, nbytes: int) -> Block:
        return new_block((float_count(nbytes),), (1,), self._home)

    def adopt(self, tensor: Tensor) -> tuple[Block, int]:
        address = checked_address(tensor)
        skew = address % ALIGNMENT
        return Block(tensor, address - skew), skew // tensor.itemsize


class CudaPlace(Resident):
    views_addresses = True

    def __init__(self, home: torch.device) -> None:
        super().__init__(_Launcher(home), home)

    def bare_array(self, tensor: Tensor) -> GpuArray:
        array = self.array(tensor)
        return GpuArray(Block(None, array.buffer.address), array.dtype, array.layout)

    def lengths(self, values: NDArray[np.int32]) -> GpuArray:
        return self.array(_indices.send(torch.from_numpy(values), self.home))
