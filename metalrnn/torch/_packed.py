"""Checks a `PackedSequence`, and finds its lengths. Kernels read its data where it lies."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from metalrnn.torch import _autograd
from metalrnn.torch._call import transposed_counts


def as_input(packed: PackedSequence) -> tuple[Tensor, Tensor | None]:
    """The data and the lengths, longest first; or (T, B, F) and None if all are known to be equal.

    Users build packed sequences by hand, and packing accepts lengths past T, so all is checked.
    """
    data, batch_sizes, *orders = packed
    if data.dim() != 2:
        raise RuntimeError(f"input must have 2 dimensions, got {data.dim()}")
    # Dynamo breaks its graph where the values are read. Any other tracer would keep them as
    # constants, unless it sees an operator.
    if not (torch.compiler.is_compiling() or _autograd.is_plain(packed)):
        return data, torch.ops.metalrnn.packed_lengths.default(data.detach(), batch_sizes, *orders)
    sizes = _checked_sizes(data, batch_sizes, *orders)
    T, B = len(sizes), sizes[0]
    if sizes[-1] == B:
        return data.reshape(T, B, data.shape[1]), None
    return data, transposed_counts(batch_sizes)


@torch.library.custom_op("metalrnn::packed_lengths", mutates_args=())
def _packed_lengths(
    data: Tensor,
    batch_sizes: Tensor,
    sorted_indices: Tensor | None,
    unsorted_indices: Tensor | None,
) -> Tensor:
    _checked_sizes(data, batch_sizes, sorted_indices, unsorted_indices)
    return transposed_counts(batch_sizes)


@_packed_lengths.register_fake
def _packed_lengths_fake(data: Tensor, batch_sizes: Tensor, *orders: Tensor | None) -> Tensor:
    return batch_sizes.new_empty(torch.library.get_ctx().new_dynamic_size(min=1))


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
