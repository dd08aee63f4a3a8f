"""Where a call runs, and how tensors become that device's arrays and back."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch._C import _to_dlpack

from metalrnn.backend import registry
from metalrnn.backend.cpu.threads import HostTeam
from metalrnn.backend.layout import Layout
from metalrnn.backend.protocol import Array, Device, DType

DTYPES: dict[torch.dtype, DType] = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
    torch.int32: np.dtype(np.int32),
    torch.bool: np.dtype(np.bool_),
}

TEAM = HostTeam(torch.get_num_threads, torch._C.__file__)


class Place:
    """A device that works on copies of the tensors, which travel through the host."""

    # Whether the device reads the tensors' own memory, and finds it by address alone.
    views_addresses = False
    # Whether the lengths that reach it come from `Plan.sent_lengths`.
    has_sent_lengths = False

    def __init__(self, device: Device, home: torch.device) -> None:
        self.device = device
        self.home = home
        # run(function, *arguments) calls a function that launches the device's kernels.
        self.run: Callable[..., Any] = TEAM.call

    def array(self, tensor: Tensor) -> Array:
        """A tensor of any strides, for reading during this call."""
        return self.device.borrow(host_view(tensor.cpu()), DTYPES[tensor.dtype])

    def bare_array(self, tensor: Tensor) -> Array:
        """Where `views_addresses`: an `array` that may be kept without keeping the tensor."""
        raise NotImplementedError

    def layout(self, tensor: Tensor) -> Layout:
        """That of the `array` of a tensor which is shared."""
        return Layout(tuple(tensor.shape), tensor.stride(), 0)

    def shares(self, tensor: Tensor) -> bool:
        """Whether `array` takes the tensor's memory as it is, where it takes any."""
        return not tensor.is_neg()

    def lengths(self, values: NDArray[np.int32]) -> Array:
        return self.device.borrow(values, values.dtype)

    def tensor(self, array: Array) -> Tensor:
        """Take over a new array, or a view of the whole of one."""
        return torch.from_numpy(self.device.download(array)).to(self.home)


class _Capsule:
    __slots__ = ("capsule",)

    def __init__(self, capsule: object) -> None:
        self.capsule = capsule

    def __dlpack__(self, **_: object) -> Any:
        return self.capsule


def checked_address(tensor: Tensor) -> int:
    address = tensor.data_ptr()
    if not address and tensor.numel():
        raise RuntimeError("a tensor has no memory: its storage has been freed")
    return address


def host_view(tensor: Tensor) -> NDArray[Any]:
    """A CPU tensor's memory. `Tensor.numpy` would forbid its owner ever to resize it again."""
    checked_address(tensor)  # NumPy would put garbage in place of a freed storage
    if tensor.is_neg():  # a lazy negation, which is not in the memory
        tensor = tensor.resolve_neg()
    return np.from_dlpack(_Capsule(_to_dlpack(tensor)))


# All of the process's memory. It may not start at 0, which NumPy would take for no memory.
_FIRST_ADDRESS = 16
_MEMORY = memoryview((ctypes.c_char * (sys.maxsize - _FIRST_ADDRESS)).from_address(_FIRST_ADDRESS))


class _Host(Place):
    """The CPU device on CPU tensors, in place."""

    views_addresses = True
    array = staticmethod(host_view)
    tensor = staticmethod(torch.from_numpy)  # type: ignore[assignment]

    def bare_array(self, tensor: Tensor) -> Array:
        like = host_view(tensor)
        offset = tensor.data_ptr() - _FIRST_ADDRESS
        return np.ndarray(like.shape, like.dtype, _MEMORY, offset, like.strides)


def check_backend(backend: str | None) -> None:
    """Refuse a backend that is not a device, or that cannot be used here."""
    if backend is None:
        return
    if backend not in registry.NAMES:
        error = ValueError if isinstance(backend, str) else TypeError
        raise error(f"backend must be None or one of {registry.NAMES}, got {backend!r}")
    registry.get(backend)


@functools.cache
def find(backend: str | None, home: torch.device) -> Place:
    """The place for tensors that live on `home`."""
    check_backend(backend)
    if home.type in ("cpu", "meta") and backend in (None, "cpu"):
        return _Host(registry.get("cpu"), home)
    if home.type == "cuda" and backend in (None, "cuda"):
        from metalrnn.torch import _cuda

        return _cuda.CudaPlace(home)
    if home.type == "mps" and backend is None:
        from metalrnn.torch import _mps

        return _mps.open_place(home, torch.mps)
    if backend is None:
        raise RuntimeError(
            f"there are no kernels for tensors on {home}: name a backend to copy them to, "
            f"one of {registry.available()}"
        )
    return Place(registry.get(backend), home)
