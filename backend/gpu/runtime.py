"""Memory and launches on any launcher: what the modules that pick shaders build on."""

import copy
import math
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from metalrnn.backend import events
from metalrnn.backend.arrays import DType, View
from metalrnn.backend.gpu.choice import Chooser
from metalrnn.backend.gpu.hardware import Hardware, rough_seconds
from metalrnn.backend.launchers.base import Buffer, Launcher, Pipeline, Series
from metalrnn.backend.layout import Layout, contiguous
from metalrnn.shaders import Shader

# Shaders index with signed 32-bit integers: 64-bit products are slow on Apple GPUs.
MAX_ELEMENTS = 2**31 - 1


def pack(*values: int | float) -> bytes:
    """A shader's `Params` struct, from the values of its 32-bit fields in order."""
    codes = ["f" if isinstance(v, float) else "i" if v < 0 else "I" for v in values]
    return struct.pack("<" + "".join(codes), *values)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


class Runtime:
    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self.name = launcher.name
        self.description = launcher.description
        # Run before every read: they raise the errors that kernels could only flag.
        self.before_read: list[Callable[[], None]] = []
        self.hardware = Hardware.of(launcher)
        self.chooser = Chooser(launcher.name, launcher.description)
        self._pipelines: dict[Shader, Pipeline] = {}

    def for_checks(self) -> Self:
        """A copy of the device for our own checks. Its reads leave the user's errors pending."""
        twin = copy.copy(self)
        twin.before_read = []
        return twin

    def pipeline(self, shader: Shader) -> Pipeline:
        """The compiled shader, built on first use."""
        pipeline = self._pipelines.get(shader)
        if pipeline is None:
            pipeline = self._pipelines[shader] = self.launcher.compile(shader)
            events.compiled()
        return pipeline

    def launch(
        self,
        shader: Shader,
        groups: int,
        params: bytes,
        arrays: Sequence[View | None],
        work: int | None = None,
    ) -> None:
        """Launch on the arrays' whole buffers: their offsets and strides travel in `params`.

        `work` is the elements that a group handles, if that is more than a few for each thread.
        """
        buffers = [None if array is None else array.buffer for array in arrays]
        seconds = rough_seconds(shader, groups, work)
        self.launcher.launch(self.pipeline(shader), groups, params, buffers, seconds)
        events.launched(self.name, shader.name)

    def launch_each(
        self,
        shader: Shader,
        launches: Iterable[tuple[int, bytes]],
        seconds: float,
        buffers: Sequence[Buffer | None],
    ) -> None:
        """One launch of about `seconds` for each (groups, params), all on the same buffers."""
        if events.is_profiling():
            if isinstance(launches, Series):  # it stays one, so that it takes the same route
                events.launched(self.name, shader.name, launches.count)
            else:
                launches = self._counting(shader, launches)
        self.launcher.launch_each(self.pipeline(shader), launches, buffers, seconds)

    def _counting(
        self, shader: Shader, launches: Iterable[tuple[int, bytes]]
    ) -> Iterator[tuple[int, bytes]]:
        for launch in launches:
            yield launch
            events.launched(self.name, shader.name)

    def check_array(self, shape: tuple[int, ...], dtype: DType, what: str = "an array") -> int:
        """The bytes of an array, or a refusal if it is past the device's limits."""
        size = math.prod(shape)
        nbytes = size * dtype.itemsize
        if size > MAX_ELEMENTS or nbytes > self.launcher.max_buffer_bytes:
            raise ValueError(
                f"{what} of shape {shape} is too large for device {self.name!r}: it has "
                f"{size:,} elements in {nbytes:,} bytes, and the limits are {MAX_ELEMENTS:,} "
                f"elements (32-bit indexing) and {self.launcher.max_buffer_bytes:,} bytes a buffer"
            )
        return nbytes

    def empty(self, shape: tuple[int, ...], dtype: DType) -> View:
        buffer = self.launcher.allocate(self.check_array(shape, dtype))
        return View(buffer, dtype, contiguous(shape))

    def upload(self, data: NDArray[Any], dtype: DType) -> View:
        self.check_array(data.shape, dtype)
        return View(self.launcher.upload(data, dtype), dtype, contiguous(data.shape))

    borrow = upload

    def view(self, storage: View, layout: Layout) -> View:
        offset = storage.layout.offset + layout.offset
        return storage.with_layout(Layout(layout.shape, layout.strides, offset))

    def download(self, array: View) -> NDArray[Any]:
        """Read the bytes that the view spans, and lay the same view over them."""
        for check in self.before_read:
            check()
        events.read_back()
        layout, width = array.layout, array.dtype.itemsize
        low, high = layout.span()
        if low == high:
            return np.empty(layout.shape, array.dtype)
        data = self.launcher.read(array.buffer, low * width, (high - low) * width)
        strides = [stride * width for stride in layout.strides]
        return np.ndarray(layout.shape, array.dtype, data, (layout.offset - low) * width, strides)
