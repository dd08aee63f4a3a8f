"""Sharing host memory with other libraries."""

from typing import Any

import numpy as np

from metalrnn import _checks
from metalrnn._tensor import arguments, creation
from metalrnn._tensor.core import Storage, Tensor
from metalrnn.backend import registry
from metalrnn.backend.layout import Layout

_HOST, _EXTENSION_DEVICE = (1, 0), (12, 0)  # DLPack's kDLCPU and kDLExtDev


def from_dlpack(x: Any, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """A CPU tensor that shares the memory of another library's host array.

    Its storage is the range of memory that the array spans. Any other `device` gets a copy.
    """
    if not isinstance(x, Tensor):
        if not hasattr(x, "__dlpack__"):
            raise TypeError(f"x must have a __dlpack__ method, got {type(x).__name__}")
        _checks.unmasked("x", x)
        x = _sharing(np.from_dlpack(x))
    return creation.asarray(x, device or x.device, copy=copy)


def _sharing(host: Any) -> Tensor:
    dtype, width = arguments.dtype(host.dtype), host.itemsize
    if not host.flags.aligned:
        raise BufferError(f"x is not aligned for {dtype}: copy it with metalrnn.asarray")
    layout = Layout(host.shape, tuple(stride // width for stride in host.strides), 0)
    low, high = layout.span()
    lowest = host[(..., *(slice(None, None, -1 if s < 0 else 1) for s in host.strides))]
    memory = np.lib.stride_tricks.as_strided(lowest, (high - low,), (width,))
    storage = Storage(registry.get("cpu"), memory, dtype, memory.shape, host.flags.writeable)
    return Tensor(storage, layout._replace(offset=-low), host.shape)


def device_of(x: Tensor) -> tuple[int, int]:
    return _HOST if isinstance(x._storage.array, np.ndarray) else _EXTENSION_DEVICE


def export(x: Tensor, **options: Any) -> Any:
    """A DLPack capsule of the real elements. A GPU tensor can only give a copy on the host."""
    if device_of(x) == _HOST:
        return x._pinned()._array.__dlpack__(**options)
    if options.get("dl_device") != _HOST or options.get("copy") is False:
        raise BufferError(
            f"a tensor on device {x.device!r} cannot share its memory: copy it with numpy.asarray"
        )
    return np.asarray(x).__dlpack__(**options)
