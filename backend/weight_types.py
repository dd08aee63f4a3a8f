"""The narrow types that a forward pass can read weights in. Its arithmetic stays in float32."""

from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metalrnn.backend.arrays import DType

# Kernels enlarge a scale by 2**24, which must not overflow. No weight is rounded up past this one.
_INT8_LARGEST = 127 * 2.0**93
_SMALLEST_SCALE = 2.0**-100
_SCALE_BITS = 16  # so that a scale times a whole number up to 127 is exact in float32


class WeightType(IntEnum):
    """As in shaders/common/weight_types.h."""

    WIDE = 0  # the layer's own `dtype`
    FLOAT16 = 1
    BFLOAT16 = 2  # NumPy lacks it, so its arrays hold the bits
    # A matrix is one array of bytes: its rows of whole numbers, padding to a multiple of four
    # bytes, and a float32 scale for each row. It starts at a multiple of four bytes.
    INT8 = 3

    def dtype(self, wide: DType) -> DType:
        return _DTYPES.get(self, wide)

    def shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the array that stores a weight."""
        if self is not WeightType.INT8:
            return shape
        rows, columns = shape
        return (-(-rows * columns // 4) * 4 + 4 * rows,)

    def narrowed(self, values: NDArray[Any]) -> NDArray[Any]:
        """The array that stores the nearest values. Narrowing those again changes nothing."""
        if self is WeightType.BFLOAT16:
            bits = values.astype(np.float32, order="C").view(np.uint32)
            return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
        if self is not WeightType.INT8:
            return values.astype(self.dtype(values.dtype), order="C")
        largest = np.abs(values).max(axis=1, keepdims=True).astype(np.float64)
        digits, exponent = np.frexp(np.maximum(largest / 127, _SMALLEST_SCALE))
        scales = np.ldexp(np.rint(digits * 2**_SCALE_BITS), exponent - _SCALE_BITS)
        scales = scales.astype(np.float32)
        stored = np.zeros(self.shape(values.shape), np.int8)
        stored[: values.size] = np.rint(values / scales).ravel()
        stored[-scales.nbytes :] = scales.ravel().view(np.int8)
        return stored

    def widened(self, stored: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
        """A new array with the exact values of a stored weight."""
        if self is WeightType.BFLOAT16:
            return (stored.astype(np.uint32) << 16).view(np.float32)
        if self is not WeightType.INT8:
            return stored.astype(np.promote_types(stored.dtype, np.float32))
        rows, columns = shape
        scales = stored[-4 * rows :].view(np.float32)
        values: NDArray[Any] = stored[: rows * columns].reshape(shape) * scales[:, None]
        return values

    def misfit(self, values: NDArray[Any]) -> tuple[float, str] | None:
        """The first value that the type cannot hold, and what it can."""
        sizes = np.abs(values.astype(np.promote_types(values.dtype, np.float32), copy=False))
        if self is WeightType.INT8:
            outside, limit = ~(sizes <= _INT8_LARGEST), f"finite values up to {_INT8_LARGEST:g}"
        elif self is WeightType.FLOAT16:  # from 65520 on, a value would round to infinity
            outside, limit = (sizes >= 65520) & np.isfinite(sizes), "values up to 65504"
        else:
            return None
        return (float(values[outside][0]), limit) if outside.any() else None


_DTYPES: dict[WeightType, DType] = {
    WeightType.FLOAT16: np.dtype(np.float16),
    WeightType.BFLOAT16: np.dtype(np.uint16),
    WeightType.INT8: np.dtype(np.int8),
}
NARROW = tuple(_DTYPES)
