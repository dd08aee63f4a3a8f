"""The tensor class. Its methods hand the work to `Functions`, from this package's other modules."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from metalrnn._tensor.dim import Shape, Size
from metalrnn.backend.arrays import Array, DType
from metalrnn.backend.layout import MAX_AXES, Layout
from metalrnn.backend.ops import Operation
from metalrnn.backend.protocol import Device


class Storage(NamedTuple):
    """Memory that views share."""

    device: Device
    array: Array  # contiguous
    dtype: DType
    shape: Shape  # as it was allocated, which tells where its padding is
    writable: bool = True


class Shift(NamedTuple):
    """A part of a view's offset that depends on a real size, as that of `x[-1]` does."""

    position: Callable[[], "Tensor"]  # () int64; -1 if the view has no elements to show
    stride: int


class Functions(NamedTuple):
    """The functions that `Tensor` calls. Their modules import it, so `__init__.py` passes them."""

    is_operand: Callable[..., bool]
    apply: Callable[..., "Tensor"]
    update: Callable[..., None]
    product: Callable[..., Size]
    permute_dims: Callable[..., "Tensor"]
    moved: Callable[..., "Tensor"]
    converted: Callable[..., "Tensor"]
    asarray: Callable[..., "Tensor"]
    resolved: Callable[..., "Tensor"]
    get: Callable[..., "Tensor"]
    put: Callable[..., None]
    negative: Callable[..., "Tensor"]
    invert: Callable[..., "Tensor"]
    matmul: Callable[..., "Tensor"]
    replace: Callable[..., None]
    sum: Callable[..., "Tensor"]
    export: Callable[..., Any]
    dlpack_device: Callable[..., tuple[int, int]]


functions = cast(Functions, None)


def _operator(operation: Operation, swapped: bool = False) -> Callable[["Tensor", Any], "Tensor"]:
    def method(self: "Tensor", other: Any) -> Any:
        if not functions.is_operand(other):
            return NotImplemented
        return functions.apply(operation, *((other, self) if swapped else (self, other)))

    return method


def _in_place(operation: Operation) -> Callable[["Tensor", Any], "Tensor"]:
    def method(self: "Tensor", other: Any) -> "Tensor":
        functions.update(operation, self, other)
        return self

    return method


class Tensor:
    """An array on a device: a strided view of a storage. Make one with `asarray`."""

    __module__ = "metalrnn"
    __slots__ = ("__weakref__", "_layout", "_shape", "_shifts", "_storage", "_view")
    __array_priority__ = 100  # so that `ndarray + tensor` stays on the device

    def __init__(
        self, storage: Storage, layout: Layout, shape: Shape, shifts: tuple[Shift, ...] = ()
    ) -> None:
        if len(shape) > MAX_AXES:
            raise ValueError(f"a tensor can have {MAX_AXES} axes, got shape {shape}")
        self._storage = storage
        self._layout = layout
        self._shape = shape
        self._shifts = shifts
        self._view: Array = None

    @property
    def shape(self) -> Shape:
        """An int for each static axis, and a `Dim` for each bounded one."""
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> Size:
        return functions.product(self._shape)

    @property
    def dtype(self) -> DType:
        return self._storage.dtype

    @property
    def device(self) -> str:
        return self._storage.device.name

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
        return self._layout.strides

    @property
    def offset(self) -> int:
        """In elements, from the start of the storage."""
        return self._layout.offset + sum(int(s.position()) * s.stride for s in self._shifts)

    @property
    def T(self) -> "Tensor":
        """A view with the axes in reverse order."""
        return functions.permute_dims(self, range(self.ndim)[::-1])

    @property
    def mT(self) -> "Tensor":
        """A view with the last two axes swapped."""
        return functions.moved(self, -1, -2)

    def copy(self) -> "Tensor":
        """A contiguous copy."""
        return functions.converted(self, self.dtype)

    def to_device(self, device: str) -> "Tensor":
        return functions.asarray(self, device)

    @property
    def _array(self) -> Array:
        """The device's array, padding included. That of a shifted view is a copy."""
        if self._shifts:
            return functions.resolved(self)._array
        if self._view is None:
            self._view = self._storage.device.view(self._storage.array, self._layout)
        return self._view

    def _with(self, layout: Layout, shape: Shape) -> "Tensor":
        return Tensor(self._storage, layout, shape, self._shifts)

    def _pinned(self) -> "Tensor":
        """A static view of the real elements. It reads the real sizes back."""
        shape = tuple(map(int, self._shape))
        return Tensor(self._storage, Layout(shape, self.strides, self.offset), shape)

    def __getitem__(self, key: Any) -> "Tensor":
        return functions.get(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        functions.put(self, key, value, adds=False)

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swapped=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __and__ = __rand__ = _operator("bitwise_and")
    __or__ = __ror__ = _operator("bitwise_or")
    __xor__ = __rxor__ = _operator("bitwise_xor")
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __iadd__, __isub__ = _in_place("add"), _in_place("subtract")
    __imul__, __itruediv__ = _in_place("multiply"), _in_place("divide")
    __iand__, __ior__ = _in_place("bitwise_and"), _in_place("bitwise_or")
    __ixor__ = _in_place("bitwise_xor")

    def __neg__(self) -> "Tensor":
        return functions.negative(self)

    def __pos__(self) -> "Tensor":
        return self.copy()

    def __invert__(self) -> "Tensor":
        return functions.invert(self)

    def __matmul__(self, other: Any) -> "Tensor":
        return functions.matmul(self, other)

    def __rmatmul__(self, other: Any) -> "Tensor":
        return functions.matmul(other, self)

    def __imatmul__(self, other: Any) -> Self:
        functions.replace(self, self @ other)
        return self

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("a tensor with no axes has no length")
        return int(self._shape[0])

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[i] for i in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(functions.sum(self == value))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("reading a tensor copies it: use numpy.from_dlpack to share memory")
        array = self._pinned()._array
        host = self._storage.device.download(array)
        return np.array(host, dtype, copy=True if host is array else None, order="C")

    def __dlpack__(self, **options: Any) -> Any:
        return functions.export(self, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return functions.dlpack_device(self)

    def item(self) -> Any:
        """The only element, as a Python number."""
        return self._only_element(ValueError)

    def tolist(self) -> Any:
        return np.asarray(self).tolist()

    def __bool__(self) -> bool:
        return bool(self._only_element(ValueError))

    def __float__(self) -> float:
        return float(self._only_element(TypeError))

    def __int__(self) -> int:
        return int(self._only_element(TypeError))

    def __index__(self) -> int:
        if self._shape or self.dtype.kind not in "iu":
            raise TypeError(f"expected one integer, got {self.dtype} of shape {self._shape}")
        return operator.index(self.item())

    def _only_element(self, error: type[Exception]) -> Any:
        pinned = self._pinned()
        if pinned._layout.size != 1:
            raise error(f"expected a tensor of one element, got shape {pinned.shape}")
        return np.asarray(pinned).item()

    def __reduce__(self) -> tuple[Any, ...]:
        return functions.asarray, (np.asarray(self), self.device)

    def __format__(self, spec: str) -> str:
        return format(self._only_element(TypeError), spec) if spec else repr(self)

    def __repr__(self) -> str:
        values = np.array2string(np.asarray(self), separator=", ", prefix="Tensor(")
        return f"Tensor({values}, shape={self._shape}, dtype={self.dtype}, device={self.device!r})"
