"""Arrays and their types, as devices see them."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from metalrnn.backend.layout import BasicIndex, Layout

# A device's own array: `numpy.ndarray` on the CPU, `View` elsewhere. Code that serves both
# uses only `shape`, `dtype`, `swapaxes` and basic indexing.
Array: TypeAlias = Any
DType: TypeAlias = np.dtype[Any]

# In the order of the type codes in the kernels.
DTYPES: tuple[DType, ...] = tuple(
    np.dtype(name)
    for name in "bool uint8 int8 int16 int32 int64 float16 float32 float64".split()  # noqa: SIM905
)


@dataclass(slots=True, eq=False)
class View:
    """A strided view of a buffer that NumPy cannot see."""

    buffer: Any  # a launcher's own, or in a program its number
    dtype: DType
    layout: Layout

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    def with_layout(self, layout: Layout) -> "View":
        return View(self.buffer, self.dtype, layout)

    def rows(self, first: int, count: int) -> "View":
        """`self[first : first + count]`, for rows that it is known to have."""
        shape, strides, offset = self.layout
        return self.with_layout(Layout((count, *shape[1:]), strides, offset + first * strides[0]))

    def __getitem__(self, key: BasicIndex | tuple[BasicIndex, ...]) -> "View":
        return self.with_layout(self.layout.indexed(key))

    def swapaxes(self, first: int, second: int) -> "View":
        axes = list(range(len(self.shape)))
        axes[first], axes[second] = second, first
        return self.with_layout(self.layout.permuted(axes))
