"""Which variants of the time loop and of the products serve a layer, and what they cost."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from metalrnn.backend.cell import Cell
from metalrnn.backend.gpu import gemm
from metalrnn.backend.gpu.choice import size_class
from metalrnn.backend.gpu.gemm import Gemm
from metalrnn.backend.gpu.hardware import Hardware
from metalrnn.backend.gpu.rnn import gradients, loops, sizes
from metalrnn.backend.gpu.rnn.loops import Loop, Pass
from metalrnn.backend.gpu.runtime import Runtime, ceil_div, round_up
from metalrnn.backend.preference import PURE, preferred
from metalrnn.backend.spec import LayerSpec
from metalrnn.shaders import Shader

# The largest H at which MLX's time loop is one launch. Past it, one threadgroup for a row would
# lose to MLX's plain loop, whose products use the whole GPU.
PURE_ONE_LAUNCH_SIZE = 256


class Kernels(NamedTuple):
    runtime: Runtime
    check: Callable[[Shader, Cell], str | None]  # what is wrong with a variant on this device

    @property
    def hardware(self) -> Hardware:
        return self.runtime.hardware

    def loop(self, which: Pass, spec: LayerSpec, T: int, B: int, layers: int = 1) -> Loop:
        return _loop(self, which, spec, T, B, layers, preferred(), self.runtime.chooser.revision)

    def inputs(self, spec: LayerSpec, rows: int) -> Gemm:
        return self._product("rnn_inputs", spec, rows)

    def gradients(self, spec: LayerSpec, rows: int) -> Gemm:
        return self._product("rnn_gradients", spec, rows)

    def _product(self, entry: str, spec: LayerSpec, rows: int) -> Gemm:
        """Packed batches seldom have the same number of rows, so near numbers share a choice."""
        rows = round_up(rows, ceil_div(size_class(rows), 16))
        return _product(self, entry, spec, rows, preferred(), self.runtime.chooser.revision)


# The unnamed arguments only key the caches: they are what else a choice depends on.


@functools.lru_cache(1024)
def _loop(
    kernels: Kernels, which: Pass, spec: LayerSpec, T: int, B: int, layers: int, *_: object
) -> Loop:
    # To the choice of a loop, layers side by side are like directions: so many times the groups.
    spec = spec._replace(directions=layers * spec.directions)
    candidates = loops.candidates(kernels.hardware, which, spec, B)
    candidates = [loop for loop in candidates if loop.stacks or layers == 1]
    if PURE in preferred():
        spread = spec.hidden_size > PURE_ONE_LAUNCH_SIZE
        candidates = [c for c in candidates if c.spread == spread or c.shader.name in preferred()]
    seconds = {loop: loop.seconds(kernels.hardware, spec, T) for loop in candidates}
    return kernels.runtime.chooser.choose(
        loops.problem(which, spec, B), seconds, lambda loop: kernels.check(loop.shader, spec.cell)
    )


@functools.lru_cache(1024)
def _product(kernels: Kernels, entry: str, spec: LayerSpec, rows: int, *_: object) -> Gemm:
    seconds = inputs_seconds if entry == "rnn_inputs" else gradients.seconds
    return gemm.choose(
        kernels.runtime,
        entry,
        product_sizes(spec, rows),
        lambda product: seconds(kernels.hardware, product, spec, rows),
        lambda product: kernels.check(product.shader, spec.cell),
    )


def product_sizes(spec: LayerSpec, rows: int) -> tuple[int, int, int]:
    """M, N and K of the input product. They stand for the gradients' products too."""
    return rows, sizes.slots_width(spec), spec.input_size


def inputs_seconds(hardware: Hardware, product: Gemm, spec: LayerSpec, rows: int) -> float:
    tiles = spec.directions * product.tiles(rows, sizes.slots_pitch(spec))
    return product.seconds(hardware, tiles, spec.input_size)


def forward_seconds(hardware: Hardware, spec: LayerSpec, T: int, B: int) -> float:
    """The input product and the time loop, with the variants that are estimated to be fastest."""
    rows, products = max(1, T * B), gemm.kernels("rnn_inputs")
    seconds = min(inputs_seconds(hardware, product, spec, rows) for product in products)
    return seconds + hardware.launch_seconds + _loop_seconds(hardware, "forward", spec, T, B)


def _loop_seconds(hardware: Hardware, which: Pass, spec: LayerSpec, T: int, B: int) -> float:
    candidates = loops.candidates(hardware, which, spec, max(1, B))
    return min(loop.seconds(hardware, spec, T) for loop in candidates)


def layer_seconds(hardware: Hardware, spec: LayerSpec, T: int, B: int, training: bool) -> float:
    """Roughly what a layer costs from host arrays to host arrays."""
    rows = max(1, T * B)
    copied = 4 * rows * (spec.input_size + spec.directions * spec.output_size)
    seconds = forward_seconds(hardware, spec, T, B)
    if training:
        copied += copied + 4 * gradients.split_size(spec)
        products = gemm.kernels("rnn_gradients")
        seconds += min(gradients.seconds(hardware, kernel, spec, rows) for kernel in products)
        seconds += 3 * hardware.launch_seconds + _loop_seconds(hardware, "backward", spec, T, B)
    # Allocating, copying and waiting cost about this much a pass, whatever the size.
    return seconds + copied / hardware.copy_bandwidth + (2 if training else 1) * 100e-6
