"""A `PackedSequence` as the padded batch with lengths that kernels take, and back."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from metalrnn.torch import _autograd, _indices


class Padding(NamedTuple):
    """Where the rows of a packed sequence lie in a (T, B) grid, longest sequence first."""

    T: int
    B: int
    lengths: Tensor | None  # (B,) on the CPU; None if the grid is known to be full
    positions: Tensor | None  # (rows,) t * B + b of each row; None if the grid is known to be full

    def pad(self, data: Tensor) -> Tensor:
        if self.positions is not None:
            data = data.new_zeros(self.T * self.B, data.shape[1]).index_copy_(
                0, self.positions, data
            )
        return data.reshape(self.T, self.B, data.shape[1])

    def pack(self, padded: Tensor) -> Tensor:
        data = padded.flatten(0, 1)
        return data if self.positions is None else data.index_select(0, self.positions)


def padding_of(packed: PackedSequence) -> Padding:
    """Check a packed sequence. Users build them by hand, and packing accepts lengths past T."""
    data, batch_sizes, *orders = packed
    if data.dim() != 2:
        raise RuntimeError(f"input must have 2 dimensions, got {data.dim()}")
    # Dynamo breaks its graph where the values are read. Any other tracer would keep them as
    # constants, unless it sees an operator.
    if not (torch.compiler.is_compiling() or _autograd.is_plain(packed)):
        lengths, positions = torch.ops.metalrnn.padding.default(data.detach(), batch_sizes, *orders)
        return Padding(batch_sizes.shape[0], lengths.shape[0], lengths, positions)
    sizes = _checked_sizes(data, batch_sizes, *orders)
    T, B = len(sizes), sizes[0]
    if sizes[-1] == B:
        return Padding(T, B, None, None)
    lengths, positions = _lengths_and_positions(batch_sizes, B)
    return Padding(T, B, lengths, _indices.send(positions, data.device))


@torch.library.custom_op("metalrnn::padding", mutates_args=())
def _padding(
    data: Tensor,
    batch_sizes: Tensor,
    sorted_indices: Tensor | None,
    unsorted_indices: Tensor | None,
) -> tuple[Tensor, Tensor]:
    B = _checked_sizes(data, batch_sizes, sorted_indices, unsorted_indices)[0]
    lengths, positions = _lengths_and_positions(batch_sizes, B)
    return lengths, _indices.send(positions, data.device).clone()


@_padding.register_fake
def _padding_fake(data: Tensor, batch_sizes: Tensor, *orders: Tensor | None) -> tuple[Tensor, ...]:
    B = torch.library.get_ctx().new_dynamic_size(min=1)
    return batch_sizes.new_empty(B), data.new_empty(data.shape[0], dtype=torch.int64)


def _lengths_and_positions(batch_sizes: Tensor, B: int) -> tuple[Tensor, Tensor]:
    taken = torch.arange(B, device="cpu") < batch_sizes[:, None]
    return taken.sum(0), taken.flatten().nonzero()[:, 0]


def _checked_sizes(
    data: Tensor,
    batch_sizes: Tensor,
    sorted_indices: Tensor | None,
    unsorted_indices: Tensor | None,
) -> list[int]:
    if batch_sizes.dim() != 1 or batch_sizes.dtype != torch.int64 or not len(batch_sizes):
        raise RuntimeError(
            "a PackedSequence's batch_sizes must be a non-empty 1-D int64 tensor, got "
            f"{batch_sizes.dtype} of shape {tuple(batch_sizes.shape)}"
        )
    sizes: list[int] = batch_sizes.tolist()
    if sizes[-1] < 1 or sizes != sorted(sizes, reverse=True):
        raise RuntimeError(
            f"a PackedSequence's batch_sizes must be positive and never rise, got {batch_sizes}"
        )
    if sum(sizes) != data.shape[0]:
        raise RuntimeError(
            f"a PackedSequence's batch_sizes must add up to its {data.shape[0]} rows of data, got "
            f"{sum(sizes)}: was it packed with a length past the end of the sequence?"
        )
    _check_order("sorted_indices", sorted_indices, sizes[0])
    _check_order("unsorted_indices", unsorted_indices, sizes[0])
    return sizes


def _check_order(name: str, indices: Tensor | None, B: int) -> None:
    if indices is None:
        return
    # Reading a GPU's indices would stall it. Only torch's own `index_select` uses them.
    if indices.shape != (B,) or (indices.is_cpu and sorted(indices.tolist()) != list(range(B))):
        raise RuntimeError(
            f"a PackedSequence's {name} must be a permutation of its {B} sequences, got {indices}"
        )
