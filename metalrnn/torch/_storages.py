"""Takes hold of tensors' memory, so that a kernel can use it by its address."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class NoMemoryError(RuntimeError):
    """A tensor has no plain memory, or less than its view needs."""


class Held(NamedTuple):
    """For each tensor, with None or 0 for one that is absent."""

    storages: list[Any]  # they stay alive, even if another thread assigns to a tensor's `.data`
    layouts: list[Any]  # as `Layout`s, from the first element
    addresses: list[int]  # of the first element
    room: list[int]  # the bytes from there to the storage's end


def hold(tensors: Sequence[Tensor | None]) -> Held:
    try:
        held = _describe(tensors)
        if held is None:  # no other thread can reach the detached tensors
            held = _describe([t if t is None else checked(t) for t in tensors])
    except NoMemoryError:
        raise
    except RuntimeError as error:  # sparse, nested or wrapped
        raise NoMemoryError(f"expected dense tensors: {error}") from None
    if held is None:
        raise _too_small()
    return held


def _describe(tensors: Sequence[Tensor | None]) -> Held | None:
    """None if a tensor's values do not start in the storage that it had a moment before.

    That is so for a lazy negation, for a freed storage, and after an assignment to `.data`.
    """
    count = len(tensors)
    storages: list[Any] = [None] * count
    layouts: list[Any] = [None] * count
    addresses, room = [0] * count, [0] * count
    for index, tensor in enumerate(tensors):
        if tensor is None:
            continue
        storages[index] = storage = tensor.untyped_storage()
        layouts[index] = tensor.shape, tensor.stride(), 0
        address, start, size = tensor.data_ptr(), storage.data_ptr(), storage.nbytes()
        if start and start <= address < start + size and not tensor.is_neg():
            addresses[index], room[index] = address, start + size - address
        elif tensor.numel():
            return None
    return Held(storages, layouts, addresses, room)


def check_room(needed: Sequence[int], room: Sequence[int]) -> None:
    """`UntypedStorage.resize_` can leave a storage smaller than the views of it."""
    if not all(map(int.__le__, needed, room)):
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
