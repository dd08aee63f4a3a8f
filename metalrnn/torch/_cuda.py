"""CUDA tensors: memory from torch's allocator, launches on torch's current stream."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from metalrnn.backend.gpu.array import GpuArray
from metalrnn.backend.launchers.cuda import CudaLauncher
from metalrnn.backend.layout import Layout
from metalrnn.torch import _indices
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
        address = tensor.data_ptr()
        if not address and tensor.numel():
            raise RuntimeError("a tensor has no memory: its storage has been freed")
        skew = address % ALIGNMENT
        return Block(tensor, address - skew), skew // tensor.itemsize


class CudaPlace(Resident):
    views_addresses = True

    def __init__(self, home: torch.device) -> None:
        super().__init__(_Launcher(home), home)

    def mover(self, like: GpuArray) -> Callable[[Tensor], GpuArray]:
        dtype, (shape, strides, _) = like.dtype, like.layout
        aligned = Layout(shape, strides, 0)

        def view(tensor: Tensor) -> GpuArray:
            address = tensor.data_ptr()
            skew = address % ALIGNMENT
            layout = aligned._replace(offset=skew // dtype.itemsize) if skew else aligned
            return GpuArray(Block(None, address - skew), dtype, layout)

        return view

    def lengths(self, values: NDArray[np.int32]) -> GpuArray:
        return self.array(_indices.send(torch.from_numpy(values), self.home))
