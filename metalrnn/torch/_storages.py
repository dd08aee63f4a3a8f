"""Takes hold of tensors' memory, so that a kernel can use it by its address."""

from collections.abc import Sequence
from operator import le
from typing import Any, TypeAlias

import torch
from torch import Tensor


class NoMemoryError(RuntimeError):
    """A tensor has no plain memory, or less than its view needs."""


# For each tensor, with None or 0 for one that is absent:
#   its storage, which stays alive even if another thread assigns to the tensor's `.data`;
#   its layout, from its first element on;
#   the address of that element;
#   the bytes from there to the storage's end.
Held: TypeAlias = tuple[list[Any], list[Any], list[int], list[int]]


def hold(tensors: Sequence[Tensor | None], is_private: bool = False) -> Held:
    """`is_private` says that no other thread can reach these tensor objects."""
    count = len(tensors)
    storages: list[Any] = [None] * count
    layouts: list[Any] = [None] * count
    addresses, room = [0] * count, [0] * count
    try:
        for index, tensor in enumerate(tensors):
            if tensor is None:
                continue
            storages[index] = storage = tensor.untyped_storage()
            layouts[index] = tensor.shape, tensor.stride(), 0
            address, start = tensor.data_ptr(), storage.data_ptr()
            end = start + storage.nbytes()
            if 0 < start <= address < end and not tensor.is_neg():
                addresses[index], room[index] = address, end - address
            elif tensor.numel():
                break
        else:
            return storages, layouts, addresses, room
    except RuntimeError as error:  # sparse, nested or wrapped
        raise NoMemoryError(f"expected dense tensors: {error}") from None
    # The values are not in the storage that the tensor had a moment before. That is so after an
    # assignment to `.data`, for a lazy negation, and for a freed storage.
    if is_private:
        raise _too_small()
    return hold([t if t is None else checked(t) for t in tensors], is_private=True)


def check_room(needed: Sequence[int], room: Sequence[int]) -> None:
    """`UntypedStorage.resize_` can leave a storage smaller than the views of it."""
    if not all(map(le, needed, room)):
        raise _too_small()


def checked(tensor: Tensor) -> Tensor:
    """A detached tensor whose values are all in memory. Torch's copies do not check that."""
    tensor = tensor.detach()
    if tensor.layout is not torch.strided:
        raise NoMemoryError(f"expected dense tensors, got one of layout {tensor.layout}")
    if tensor.numel() and (tensor.is_cpu or tensor.is_cuda or tensor.is_mps):
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        end = int(tensor.storage_offset()) + sum((n - 1) * stride for n, stride in steps) + 1
        check_room([end * tensor.itemsize], [tensor.untyped_storage().nbytes()])
    return tensor.resolve_neg()


def _too_small() -> NoMemoryError:
    return NoMemoryError(
        "a tensor's storage has been freed, or is too small for its size and strides"
    )
