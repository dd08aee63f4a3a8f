"""Which value each tensor holds while a cell runs, through views and changes in place."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from metalrnn.torch._scan import refusals
from metalrnn.torch._scan.refusals import Line, refusal
from metalrnn.torch._scan.values import Value, constant, derive, detached


def take(positions: Tensor, whole: Tensor) -> Tensor:
    return whole.reshape(-1)[positions]


def put(positions: Tensor, part: Tensor, whole: Tensor) -> Tensor:
    return whole.reshape(-1).index_put([positions], part).reshape(whole.shape)


@dataclass(eq=False)
class _Storage:
    owner: Tensor  # the tensor that it was made for
    geometry: tuple[Any, ...]  # the owner's, at that time
    value: Value  # the owner's, now
    is_input: bool
    version: int = 0


@dataclass(eq=False)
class _Entry:
    tensor: Tensor  # kept alive, so that no other takes its id or its address
    value: Value
    storage: _Storage
    version: int


class Memory:
    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._storages: dict[int, _Storage] = {}

    def tensors(self) -> Iterator[Tensor]:
        return (entry.tensor for entry in list(self._entries.values()))

    def bind(self, tensor: Tensor, value: Value, is_input: bool = False) -> None:
        """Say what a tensor holds, without changing any other."""
        address = tensor.untyped_storage().data_ptr()
        storage = self._storages.get(address) if address else None
        if storage is None:
            storage = self._storages[address] = _Storage(tensor, _geometry(tensor), value, is_input)
        elif storage.owner is tensor and storage.geometry == _geometry(tensor):
            storage.value = value
        self._entries[id(tensor)] = _Entry(tensor, value, storage, storage.version)

    def read(self, tensor: Tensor, name: str, line: Line) -> Value:
        entry = self._entry(tensor, name, line)
        storage = entry.storage
        if entry.version != storage.version:
            entry.value, entry.version = storage.value, storage.version
            if _geometry(tensor) != storage.geometry:
                sources = constant(_positions(tensor, storage)), storage.value
                entry.value = derive("take", take, sources, tensor.shape, line)
            if not tensor.requires_grad:
                entry.value = detached(entry.value, line)
        return entry.value

    def check_writable(self, tensor: Tensor, name: str, line: Line) -> None:
        storage = self._entry(tensor, name, line).storage
        if storage.is_input:
            raise refusal(name, refusals.CHANGES_INPUT, line)
        if storage.owner.requires_grad and not (torch.is_grad_enabled() and tensor.requires_grad):
            raise refusal(name, refusals.CHANGES_UNSEEN, line)

    def write(self, tensor: Tensor, value: Value, line: Line) -> None:
        """Change a tensor in place, and with it every other view of the same memory."""
        entry = self._entries[id(tensor)]
        storage = entry.storage
        if _geometry(tensor) == storage.geometry:
            storage.value = value
        else:
            sources = constant(_positions(tensor, storage)), value, storage.value
            storage.value = derive("put", put, sources, storage.value.shape, line)
        storage.version += 1
        entry.value, entry.version = value, storage.version

    def knows(self, tensor: Tensor) -> bool:
        return id(tensor) in self._entries or bool(self._aliases(tensor))

    def _entry(self, tensor: Tensor, name: str, line: Line) -> _Entry:
        if not self.knows(tensor):
            raise refusal(name, refusals.FOREIGN, line)
        if id(tensor) not in self._entries:
            self.bind(tensor, detached(self.read(self._aliases(tensor)[0], name, line), line))
        return self._entries[id(tensor)]

    def _aliases(self, tensor: Tensor) -> list[Tensor]:
        """`.data` and autograd's saved tensors are new objects that no operator has made."""
        place = tensor.data_ptr(), _geometry(tensor)
        return [known for known in self.tensors() if (known.data_ptr(), _geometry(known)) == place]


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _positions(view: Tensor, storage: _Storage) -> Tensor:
    """For each element of a view: its index in the storage's owner, in row-major order."""
    size = view.untyped_storage().nbytes() // view.itemsize
    indices = torch.zeros(size, dtype=torch.int64, device=view.device)
    owner = indices.as_strided(*storage.geometry)
    owner.copy_(torch.arange(owner.numel(), device=view.device).view(owner.shape))
    return indices.as_strided(*_geometry(view)).clone()
