"""One layer on random data, for checking and timing the variants."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metalrnn.backend import accuracy
from metalrnn.backend.errors import DeviceError
from metalrnn.backend.gpu import gemm
from metalrnn.backend.gpu.array import GpuArray
from metalrnn.backend.gpu.gemm import FLOAT32
from metalrnn.backend.gpu.rnn import loops, sizes
from metalrnn.backend.gpu.rnn.layer import GpuLayer, Plans
from metalrnn.backend.gpu.runtime import Runtime
from metalrnn.backend.parameters import parameter_shapes
from metalrnn.backend.preference import preferring
from metalrnn.backend.protocol import Cell, LayerSpec, State, Steps, Weights
from metalrnn.shaders import Shader


class Trial:
    def __init__(self, runtime: Runtime, plans: Plans, spec: LayerSpec, T: int, B: int) -> None:
        rng = np.random.default_rng(0)
        D, H, P = spec.directions, spec.hidden_size, spec.output_size

        def random(shape: tuple[int, ...], scale: float = 1.0) -> GpuArray:
            return runtime.upload((2 * rng.random(shape, FLOAT32) - 1) * scale, FLOAT32)

        def state() -> State:
            return State(random((D, B, P)), random((D, B, H)) if spec.cell == "lstm" else None)

        def weights() -> list[Weights]:
            shapes = [parameter_shapes(spec).get(field) for field in Weights._fields]
            scale = 1 / math.sqrt(H)
            return [Weights(*(s and random(s, scale) for s in shapes)) for _ in range(D)]

        self._runtime = runtime
        self._layer = GpuLayer(runtime, plans, spec, weights())
        lengths = runtime.upload(T - np.arange(B) % 2, np.dtype(np.int32))
        self._call = random((T, B, spec.input_size)), state(), Steps(lengths, None)
        self._saved = runtime.empty((T, B, sizes.saved_width(spec)), FLOAT32)
        self._incoming = random((T, B, D * P)), state()
        # The outputs start as noise, so that what a kernel fails to write is wrong.
        self._outputs = random((T, B, D * P)), state()
        self._gradients = random((T, B, spec.input_size)), state(), weights()

    def forward(self) -> None:
        self._layer.forward(*self._call, *self._outputs, self._saved)

    def backward(self) -> None:
        (x, initial, steps), (grad_y, grad_final) = self._call, self._incoming
        self._layer.backward(x, initial, steps, self._saved, grad_y, grad_final, *self._gradients)

    def results(self) -> list[NDArray[Any]]:
        (y, final), (grad_x, grad_initial, grad_weights) = self._outputs, self._gradients
        arrays = [y, *final, grad_x, *grad_initial, *(a for w in grad_weights for a in w)]
        return [self._runtime.download(array) for array in arrays if array is not None]


def plainest(cell: Cell) -> list[str]:
    """The names of the simplest variant of each kernel."""
    products = [gemm.kernels(entry)[0].shader for entry in ("rnn_inputs", "rnn_gradients")]
    both_loops = [loops.shaders("forward", cell)[0], loops.shaders("backward", cell)[0]]
    return [shader.name for shader in products + both_loops]


def with_variant(shader: Shader, cell: Cell) -> list[str]:
    """The names to prefer so that `shader` runs, among the plainest kernels."""
    role = shader.entry.removesuffix("_resident").removesuffix("_spread")
    return [shader.name, *(name for name in plainest(cell) if not name.startswith(role))]


def smallest_full_use(shader: Shader) -> tuple[LayerSpec, int, int]:
    """A small layer, T and B at which all of a variant's threads have work, and some have less."""
    macros = dict(shader.macros)
    cell: Cell = "gru" if macros.get("CELL") == "gru" else "lstm"
    H = int(macros.get("SIZE", 40)) - 3
    T, B = (3, 2) if "SIZE" in macros else (7, 10)
    return LayerSpec(cell, 5 if "SIZE" in macros else 70, H, 0, 2, True, FLOAT32), T, B


def failure(runtime: Runtime, plans: Plans, shader: Shader) -> str | None:
    """How a variant's results differ from those of the plainest kernels, or None."""
    spec, T, B = smallest_full_use(shader)

    def results(names: list[str]) -> list[NDArray[Any]]:
        trial = Trial(runtime, plans, spec, T, B)
        with preferring(*names):
            trial.forward()
            trial.backward()
        return trial.results()

    expected = results(plainest(spec.cell))  # if these fail, the device is at fault
    try:
        found = results(with_variant(shader, spec.cell))
    except DeviceError as error:
        return str(error)
    for got, want in zip(found, expected, strict=True):
        miss = accuracy.error(got, want)
        if not miss <= accuracy.TOLERANCE[FLOAT32]:
            return f"its results are off by {miss:.2g}"
    return None
