"""What the launchers for torch's GPU tensors share: their buffers are torch's own memory."""

from collections.abc import Sequence
from typing import Any, Protocol

from metalrnn.backend.launchers.base import Launcher
from metalrnn.backend.program import Mode

ALIGNMENT = 16  # bytes: shaders load four floats at once wherever an offset allows it


class TensorBuffer:
    """A launcher's buffer. It starts where `tensor` does, or on CUDA at `address`."""

    __slots__ = ("address", "tensor")

    def __init__(self, tensor: Any, address: int = 0) -> None:
        self.tensor, self.address = tensor, address


def float_count(nbytes: int) -> int:
    """The size of a tensor for a buffer. An empty tensor has no Metal buffer to bind."""
    return max(-(-nbytes // 4), 1)


class TensorLauncher(Launcher, Protocol):
    def adopt(self, storage: Any, address: int) -> tuple[TensorBuffer, int]:
        """An aligned buffer in a storage that the caller holds, and its bytes before `address`."""

    def end_pass(
        self, mode: Mode, inputs: Sequence[Any], results: Sequence[Any], saved: Sequence[Any]
    ) -> None:
        """Called after a program's last launch, with its inputs' storages and its outputs."""

    def abandon_pass(self) -> None:
        """Called instead if the program stopped for an error."""
