"""Shaders on tensors that already live on a GPU: torch's memory serves as the launcher's."""

import functools
from typing import Any, Protocol

import torch
from torch import Tensor

from metalrnn.backend.gpu.array import GpuArray
from metalrnn.backend.gpu.device import GpuDevice
from metalrnn.backend.gpu.runtime import MAX_ELEMENTS, ceil_div
from metalrnn.backend.launchers.base import Launcher
from metalrnn.backend.layout import Layout, contiguous
from metalrnn.backend.protocol import DType
from metalrnn.torch._places import DTYPES, Place

ALIGNMENT = 16  # bytes: shaders load four floats at once wherever an offset allows it

_FLOAT32 = DTYPES[torch.float32]


class Block:
    """A launcher's buffer. It starts where `tensor` does, or on CUDA at `address`."""

    __slots__ = ("address", "layout", "tensor")

    def __init__(self, tensor: Any, address: int = 0) -> None:
        self.tensor, self.address = tensor, address
        self.layout: Layout | None = None  # the tensor's, if known


def float_count(nbytes: int) -> int:
    """The size of a tensor for a buffer. An empty tensor has no Metal buffer to bind."""
    return max(ceil_div(nbytes, 4), 1)


def new_block(shape: tuple[int, ...], strides: tuple[int, ...], home: torch.device) -> Block:
    # Torch parses these arguments faster than those of `empty`.
    tensor = torch.empty_strided(shape, strides, dtype=torch.float32, device=home)
    return Block(tensor, tensor.data_ptr())


class TensorLauncher(Launcher, Protocol):
    """A launcher whose `allocate` gives a `Block` of a float32 tensor."""

    def adopt(self, tensor: Tensor) -> tuple[Block, int]:
        """An aligned buffer over a tensor's memory, and the offset of its first element there."""


class _Device(GpuDevice):
    """Allocates results as tensors of their own shape, which most can keep."""

    def __init__(self, launcher: TensorLauncher, home: torch.device) -> None:
        super().__init__(launcher)
        self._home = home
        self._layout = functools.lru_cache(1024)(self._checked_layout)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> GpuArray:
        layout = self._layout(shape) if dtype == _FLOAT32 else None
        if layout is None:
            return super().empty(shape, dtype)
        block = new_block(shape, layout.strides, self._home)
        block.layout = layout
        return GpuArray(block, dtype, layout)

    def _checked_layout(self, shape: tuple[int, ...]) -> Layout | None:
        """None for a shape with no elements."""
        return contiguous(shape) if self.check_array(shape, _FLOAT32) else None


class Resident(Place):
    def __init__(self, launcher: TensorLauncher, home: torch.device) -> None:
        super().__init__(_Device(launcher, home), home)
        self.adopt = launcher.adopt

    def array(self, tensor: Tensor) -> GpuArray:
        if not self.shares(tensor):
            tensor = tensor.resolve_neg().contiguous()
        block, offset = self.adopt(tensor)
        layout = Layout(tuple(tensor.shape), tensor.stride(), offset)
        return GpuArray(block, DTYPES[tensor.dtype], layout)

    def layout(self, tensor: Tensor) -> Layout:
        return self.array(tensor).layout

    def shares(self, tensor: Tensor) -> bool:
        return not tensor.is_neg() and (tensor.is_contiguous() or _is_addressable(tensor))

    def tensor(self, array: GpuArray) -> Tensor:
        owner: Tensor = array.buffer.tensor
        if array.layout is array.buffer.layout:
            return owner
        # In place, because autograd forbids in-place edits of a result that is a view.
        return owner.as_strided_(*array.layout)


def _is_addressable(tensor: Tensor) -> bool:
    """A small view of a huge tensor can reach past the shaders' 32-bit addresses."""
    strides = tensor.stride()
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    return max(reach, *strides) < MAX_ELEMENTS - ALIGNMENT
