"""A strided view of a buffer that NumPy cannot see."""

from dataclasses import dataclass
from typing import Any

from metalrnn.backend.layout import BasicIndex, Layout
from metalrnn.backend.protocol import DType


@dataclass(slots=True, eq=False)
class View:
    buffer: Any  # a launcher's own, or in a recording its number
    dtype: DType
    layout: Layout

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    def with_layout(self, layout: Layout) -> "View":
        return View(self.buffer, self.dtype, layout)

    def __getitem__(self, key: BasicIndex | tuple[BasicIndex, ...]) -> "View":
        return self.with_layout(self.layout.indexed(key))

    def swapaxes(self, first: int, second: int) -> "View":
        axes = list(range(len(self.shape)))
        axes[first], axes[second] = second, first
        return self.with_layout(self.layout.permuted(axes))
