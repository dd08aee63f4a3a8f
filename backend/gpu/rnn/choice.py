"""Which variants of the time loop and of the products serve a layer, and what they cost."""

from collections.abc import Callable
from typing import NamedTuple

from metalrnn.backend.cell import Cell
from metalrnn.backend.gpu import gemm
from metalrnn.backend.gpu.gemm import Gemm
from metalrnn.backend.gpu.hardware import Hardware
from metalrnn.backend.gpu.rnn import gradients, loops, sizes
from metalrnn.backend.gpu.rnn.loops import Loop, Pass
from metalrnn.backend.gpu.runtime import Runtime
from metalrnn.backend.spec import LayerSpec
from metalrnn.shaders import Shader


class Kernels(NamedTuple):
    runtime: Runtime
    check: Callable[[Shader, Cell], str | None]  # what is wrong with a variant on this device

    @property
    def hardware(self) -> Hardware:
        return self.runtime.hardware

    def loop(self, which: Pass, spec: LayerSpec, T: int, B: int) -> Loop:
        candidates = loops.candidates(self.hardware, which, spec, B)
        seconds = {loop: loop.seconds(self.hardware, spec, T) for loop in candidates}
        problem = loops.problem(which, spec, B)
        return self.runtime.chooser.choose(
            problem, seconds, lambda loop: self.check(loop.shader, spec.cell)
        )

    def inputs(self, spec: LayerSpec, rows: int) -> Gemm:
        return self._gemm("rnn_inputs", spec, rows, inputs_seconds)

    def gradients(self, spec: LayerSpec, rows: int) -> Gemm:
        return self._gemm("rnn_gradients", spec, rows, gradients.seconds)

    def _gemm(
        self,
        entry: str,
        spec: LayerSpec,
        rows: int,
        seconds: Callable[[Hardware, Gemm, LayerSpec, int], float],
    ) -> Gemm:
        return gemm.choose(
            self.runtime,
            entry,
            product_sizes(spec, rows),
            lambda product: seconds(self.hardware, product, spec, rows),
            lambda product: self.check(product.shader, spec.cell),
        )


def product_sizes(spec: LayerSpec, rows: int) -> tuple[int, int, int]:
    """M, N and K of the input product. They stand for the gradients' products too."""
    return rows, sizes.slots_width(spec), spec.input_size


def inputs_seconds(hardware: Hardware, product: Gemm, spec: LayerSpec, rows: int) -> float:
    tiles = spec.directions * product.tiles(rows, sizes.slots_pitch(spec))
    return product.seconds(hardware, tiles, spec.input_size)


def layer_seconds(hardware: Hardware, spec: LayerSpec, T: int, B: int, training: bool) -> float:
    """Roughly what a layer costs from host arrays to host arrays."""
    rows = max(1, T * B)

    def loop_seconds(which: Pass) -> float:
        candidates = loops.candidates(hardware, which, spec, max(1, B))
        return min(loop.seconds(hardware, spec, T) for loop in candidates)

    copied = 4 * rows * (spec.input_size + spec.directions * spec.output_size)
    seconds = min(inputs_seconds(hardware, k, spec, rows) for k in gemm.kernels("rnn_inputs"))
    seconds += hardware.launch_seconds + loop_seconds("forward")
    if training:
        copied += copied + 4 * gradients.split_size(spec)
        products = gemm.kernels("rnn_gradients")
        seconds += min(gradients.seconds(hardware, kernel, spec, rows) for kernel in products)
        seconds += 3 * hardware.launch_seconds + loop_seconds("backward")
    # Allocating, copying and waiting cost about this much a pass, whatever the size.
    return seconds + copied / hardware.copy_bandwidth + (2 if training else 1) * 100e-6
