"""A strided view of a launcher's buffer."""

from dataclasses import dataclass

from metalrnn.backend.launchers.base import Buffer
from metalrnn.backend.layout import BasicIndex, Layout
from metalrnn.backend.protocol import DType


@dataclass(slots=True, eq=False)
class GpuArray:
    buffer: Buffer
    dtype: DType
    layout: Layout

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    def with_layout(self, layout: Layout) -> "GpuArray":
        return GpuArray(self.buffer, self.dtype, layout)

    def __getitem__(self, key: BasicIndex | tuple[BasicIndex, ...]) -> "GpuArray":
        return self.with_layout(self.layout.indexed(key))

    def swapaxes(self, first: int, second: int) -> "GpuArray":
        axes = list(range(len(self.shape)))
        axes[first], axes[second] = second, first
        return self.with_layout(self.layout.permuted(axes))
