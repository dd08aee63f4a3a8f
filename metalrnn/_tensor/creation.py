"""New tensors, and host data as tensors."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from metalrnn import _checks, _placement
from metalrnn._tensor import arguments
from metalrnn._tensor.core import Storage, Tensor
from metalrnn._tensor.dim import Dim, Shape, bound
from metalrnn.backend import registry
from metalrnn.backend.arrays import Array, DType
from metalrnn.backend.layout import contiguous
from metalrnn.backend.protocol import Device

SCALARS = (bool, int, float, np.generic)


def asarray(
    array: Any, device: str = "auto", *, dtype: DTypeLike | None = None, copy: bool | None = None
) -> Tensor:
    """A tensor with a copy of host data, or a tensor itself if its device and type are right.

    Python's floats become float32, and so does float64 data on a GPU. With "auto", a tensor stays
    where it is.
    """
    wanted = None if dtype is None else arguments.dtype(dtype)
    if isinstance(array, Dim):
        array = array._size.copy()
    if isinstance(array, Tensor) and device in ("auto", array.device):
        wanted = array.dtype if wanted is None else wanted
        if copy is not False or wanted == array.dtype:
            return astype(array, wanted, copy=bool(copy))
    if copy is False:
        raise ValueError("copy=False needs a tensor of that device and type; from_dlpack shares")
    target = registry.get(device) if wanted is None else _placement.home(device, wanted)
    return from_host(target, array, wanted)


asarray.__module__ = "metalrnn"  # pickles of tensors name it


def astype(x: Tensor, dtype: DTypeLike, *, copy: bool = True) -> Tensor:
    """A contiguous copy in another type. With `copy=False`, x itself if it has that type."""
    x, wanted = tensor(x), arguments.dtype(dtype)
    _placement.resident("auto", wanted, x._storage.device)
    return x if wanted == x.dtype and not copy else converted(x, wanted)


def full(
    shape: Any, fill_value: Any, dtype: DTypeLike | None = None, device: str = "auto"
) -> Tensor:
    """A tensor of one value. Its shape may hold `Dim`s."""
    sizes = arguments.shape(shape)
    wanted = None if dtype is None else arguments.dtype(dtype)
    value = arguments.host_array(fill_value, wanted)
    if value.ndim:
        raise ValueError(f"fill_value must be one number, got shape {value.shape}")
    needed = arguments.FLOAT32 if wanted is None else wanted
    resident = device_of(sizes)
    if resident is None:
        target = _placement.home(device, needed)
    else:
        target = _placement.resident(device, needed, resident)
    kind = arguments.narrowed(value.dtype, target) if wanted is None else wanted
    result = empty(target, sizes, tuple(map(bound, sizes)), kind)
    target.fill(result._array, arguments.scalar(value, kind))
    return result


def zeros(shape: Any, dtype: DTypeLike | None = None, device: str = "auto") -> Tensor:
    """A tensor of zeros, float32 unless told otherwise. Its shape may hold `Dim`s."""
    return full(shape, 0.0, dtype, device)


def ones(shape: Any, dtype: DTypeLike | None = None, device: str = "auto") -> Tensor:
    """A tensor of ones, float32 unless told otherwise. Its shape may hold `Dim`s."""
    return full(shape, 1.0, dtype, device)


def adopted(device: Device, array: Array, shape: Shape) -> Tensor:
    """A new contiguous array of the device, as a tensor."""
    result = Tensor(Storage(device, array, array.dtype, shape), contiguous(array.shape), shape)
    result._view = array
    return result


def empty(device: Device, shape: Shape, room: tuple[int, ...], dtype: DType) -> Tensor:
    return adopted(device, device.empty(room, dtype), shape)


def converted(x: Tensor, dtype: DType) -> Tensor:
    device = x._storage.device
    result = empty(device, x._shape, x._layout.shape, dtype)
    device.copy(result._view, x._array)
    return result


def from_host(device: Device, data: Any, dtype: DType | None = None) -> Tensor:
    host = arguments.host_array(data, dtype)
    dtype = arguments.narrowed(host.dtype.newbyteorder("="), device) if dtype is None else dtype
    return adopted(device, device.upload(host, dtype), host.shape)


def on(device: Device, value: Any, dtype: DType | None = None) -> Tensor:
    """The value as a tensor on the device. Host data is sent as `dtype`; a tensor is unchanged."""
    if isinstance(value, Dim):
        value = value._size
    if not isinstance(value, Tensor):
        return from_host(device, value, dtype)
    _require_same(device, value._storage.device)
    return value


def together(values: Sequence[Any], weak: tuple[type, ...] = ()) -> list[Any]:
    """The operands as tensors on their common device. Those of a `weak` type stay as they are."""
    device = common_device(values)
    # Beside float64, a list of Python's floats must not be rounded to float32.
    wide = any(getattr(x, "dtype", None) is arguments.FLOAT64 for x in values)
    _checks.unmasked("an operand", values)
    given = (np.asarray(x) if wide and isinstance(x, list | tuple) else x for x in values)
    return [x if isinstance(x, weak) else on(device, x) for x in given]


def tensor(x: Any, name: str = "x") -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a Tensor, got {type(x).__name__}: use metalrnn.asarray")
    return x


def is_operand(value: Any) -> bool:
    return isinstance(value, (Tensor, Dim, np.ndarray, list, tuple, *SCALARS))


def device_of(values: Iterable[Any]) -> Device | None:
    """The one device of the tensors and `Dim`s among the values."""
    found = None
    for value in values:
        if isinstance(value, Tensor | Dim):
            device = value._storage.device if isinstance(value, Tensor) else value._device
            found = found or device
            _require_same(found, device)
    return found


def common_device(values: Iterable[Any]) -> Device:
    device = device_of(values)
    if device is None:
        raise TypeError("expected at least one Tensor among the arguments: use metalrnn.asarray")
    return device


def _require_same(first: Device, second: Device) -> None:
    if first is not second:
        raise ValueError(
            f"expected tensors on one device, got {first.name!r} and {second.name!r}: "
            "move one with to_device"
        )
