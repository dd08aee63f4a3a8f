"""The device protocol on NumPy arrays."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metalrnn.backend import events
from metalrnn.backend.cpu import gates, machine, ops, replay, results, rnn
from metalrnn.backend.cpu.copy import copy, fill
from metalrnn.backend.dropout import mask_arguments
from metalrnn.backend.layout import Layout
from metalrnn.backend.protocol import DTYPES, DType, LayerSpec
from metalrnn.backend.resources import memory
from metalrnn.backend.resources.numba_cache import NumbaCache
from metalrnn.refimpl.tuned import jit
from metalrnn.refimpl.tuned.drivers import dropout as _dropout

MAX_AXIS = 2**31 - 1  # lengths are 32-bit

jit.store = NumbaCache()


class CpuDevice:
    name = "cpu"
    dtypes = DTYPES

    copy = staticmethod(copy)
    fill = staticmethod(fill)
    layer = staticmethod(rnn.layer)
    saved_width = staticmethod(rnn.saved_width)
    estimate_seconds = staticmethod(rnn.estimate_seconds)
    recorded = staticmethod(replay.recorded)
    lstm_gates = staticmethod(gates.forward)
    lstm_gates_backward = staticmethod(gates.backward)

    def __init__(self) -> None:
        self.description = machine.description()
        self.ops = ops.CpuOps()

    def empty(self, shape: tuple[int, ...], dtype: DType) -> NDArray[Any]:
        if (nbytes := math.prod(shape) * dtype.itemsize) > memory.PHYSICAL_BYTES:
            raise memory.too_large(f"an array of shape {shape}", nbytes)
        return results.empty(shape, dtype, nbytes)

    def upload(self, data: NDArray[Any], dtype: DType) -> NDArray[Any]:
        result = self.empty(data.shape, dtype)
        result[...] = data
        return result

    def borrow(self, data: NDArray[Any], dtype: DType) -> NDArray[Any]:
        return data if data.dtype == dtype and data.flags.aligned else self.upload(data, dtype)

    def download(self, array: NDArray[Any]) -> NDArray[Any]:
        events.read_back()
        return array

    def view(self, storage: NDArray[Any], layout: Layout) -> NDArray[Any]:
        if 0 in layout.shape:
            return np.empty(layout.shape, storage.dtype)
        width = storage.itemsize
        strides = [stride * width for stride in layout.strides]
        return np.ndarray(layout.shape, storage.dtype, storage, layout.offset * width, strides)

    def check_size(self, spec: LayerSpec, T: int, B: int, training: bool) -> None:
        if T > MAX_AXIS or B > MAX_AXIS:
            raise ValueError(f"x is too large: T={T:,} and B={B:,}, and the limit is {MAX_AXIS:,}")
        width = spec.directions * spec.output_size
        if training:
            width += spec.input_size + rnn.saved_width(spec)
        if (nbytes := T * B * width * spec.dtype.itemsize) > memory.PHYSICAL_BYTES:
            raise memory.too_large(f"x is too large: a layer at T={T:,} and B={B:,}", nbytes)

    def dropout(self, x: NDArray[Any], probability: float, seed: int, layer: int) -> None:
        _dropout.dropout(x, *mask_arguments(probability, seed, layer))
        events.launched(self.name, "dropout")

    def kernels(self) -> list[str]:
        return [*rnn.kernels(), *gates.KERNELS, "dropout", *ops.kernels()]
