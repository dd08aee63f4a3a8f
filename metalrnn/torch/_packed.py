"""A `PackedSequence` as the padded batch with lengths that kernels take, and back."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from metalrnn.torch import _indices


class Padding(NamedTuple):
    """Where the rows of a packed sequence lie in a (T, B) grid, longest sequence first."""

    T: int
    B: int
    lengths: Tensor | None  # (B,) on the CPU; None if the grid is full
    cells: Tensor | None  # (rows,) t * B + b of each row; None if the grid is full

    def pad(self, data: Tensor) -> Tensor:
        if self.cells is not None:
            data = data.new_zeros(self.T * self.B, data.shape[1]).index_copy_(0, self.cells, data)
        return torch.unflatten(data, 0, (self.T, self.B))

    def pack(self, padded: Tensor) -> Tensor:
        data = padded.flatten(0, 1)
        return data if self.cells is None else data.index_select(0, self.cells)


def padding_of(packed: PackedSequence) -> Padding:
    """Check a packed sequence. Users build them by hand, and packing accepts lengths past T."""
    data, batch_sizes, sorted_indices, unsorted_indices = packed
    if data.dim() != 2:
        raise RuntimeError(f"input must have 2 dimensions, got {data.dim()}")
    sizes = _checked_sizes(batch_sizes, rows=data.shape[0])
    T, B = len(sizes), sizes[0]
    _check_order("sorted_indices", sorted_indices, B)
    _check_order("unsorted_indices", unsorted_indices, B)
    if sizes[-1] == B:
        return Padding(T, B, None, None)
    taken = torch.arange(B, device="cpu") < batch_sizes[:, None]
    cells = taken.flatten().nonzero()[:, 0]
    return Padding(T, B, taken.sum(0), _indices.send(cells, data.device))


def _checked_sizes(batch_sizes: Tensor, rows: int) -> list[int]:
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
    if sum(sizes) != rows:
        raise RuntimeError(
            f"a PackedSequence's batch_sizes must add up to its {rows} rows of data, got "
            f"{sum(sizes)}: was it packed with a length past the end of the sequence?"
        )
    return sizes


def _check_order(name: str, indices: Tensor | None, B: int) -> None:
    if indices is None:
        return
    # Reading a GPU's indices would stall it. Only torch's own `index_select` uses them.
    if indices.shape != (B,) or (indices.is_cpu and sorted(indices.tolist()) != list(range(B))):
        raise RuntimeError(
            f"a PackedSequence's {name} must be a permutation of its {B} sequences, got {indices}"
        )
