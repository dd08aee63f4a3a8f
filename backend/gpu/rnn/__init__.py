"""Recurrent layers on a GPU. docs/shaders.md describes the kernels, and how they are chosen."""

import functools
from collections.abc import Sequence
from typing import get_args

from metalrnn.backend.gpu import gemm
from metalrnn.backend.gpu.gemm import FLOAT32
from metalrnn.backend.gpu.rnn import gradients, loops, plans, sizes, trial
from metalrnn.backend.gpu.rnn.layer import GpuLayer, Plans
from metalrnn.backend.gpu.rnn.loops import Pass
from metalrnn.backend.gpu.runtime import Runtime
from metalrnn.backend.preference import preferred
from metalrnn.backend.protocol import Cell, LayerSpec, Weights
from metalrnn.shaders import Shader

_CACHED_SHAPES = 256


def variants() -> list[Shader]:
    """All that this package and gemm.py can compile."""
    products = [k.shader for entry in ("rnn_inputs", "rnn_gradients") for k in gemm.kernels(entry)]
    time_loops = [
        shader
        for which in get_args(Pass)
        for cell in get_args(Cell)
        for shader in loops.shaders(which, cell)
    ]
    return [*gemm.variants(), *products, *time_loops, plans.PACK_BACKWARD, gradients.SUM_SPLITS]


class Recurrent:
    """The part of the device protocol that is about layers."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        planner, chooser = plans.Planner(runtime, self._failure), runtime.chooser

        @functools.lru_cache(_CACHED_SHAPES)
        def forward(
            spec: LayerSpec, T: int, B: int, training: bool, *_: object
        ) -> plans.ForwardPlan:
            return planner.forward(spec, T, B, training)

        @functools.lru_cache(_CACHED_SHAPES)
        def backward(
            spec: LayerSpec, T: int, B: int, wanted: gradients.Wanted, *_: object
        ) -> plans.BackwardPlan:
            return planner.backward(spec, T, B, wanted)

        self.plans = Plans(
            lambda *call: forward(*call, preferred(), chooser.revision),
            lambda *call: backward(*call, preferred(), chooser.revision),
        )
        self.check_size = functools.lru_cache(_CACHED_SHAPES)(self._check_size)
        self.estimate_seconds = functools.lru_cache(_CACHED_SHAPES)(self._estimate_seconds)

    def layer(self, spec: LayerSpec, weights: Sequence[Weights], frozen: bool) -> GpuLayer:
        return GpuLayer(self._runtime, self.plans, spec, weights)

    saved_width = staticmethod(sizes.saved_width)

    def usable_variants(self) -> list[Shader]:
        """Tuning may choose any variant but one that has failed its check."""
        return [shader for shader in variants() if not self._runtime.chooser.has_failed(shader)]

    def _failure(self, shader: Shader) -> str | None:
        unprofiled = self._runtime.unprofiled()
        return trial.failure(unprofiled, self.plans, shader)

    def _check_size(self, spec: LayerSpec, T: int, B: int, training: bool) -> None:
        padded_H, padded_P = loops.padded_sizes(spec)
        arrays = {
            "the input": (T, B, spec.input_size),
            "the output": (T, B, spec.directions * spec.output_size),
            "one step's gates": (B, sizes.slots_width(spec)),
            "the running state": (B, sizes.vectors_width(spec, padded_H, padded_P)),
            "the packed recurrent weights": (sizes.packed_size(spec, padded_H, padded_P),),
        }
        if training:
            arrays["what training keeps"] = (T, B, sizes.saved_width(spec))
            arrays["the gates' gradient"] = (T, B, sizes.grads_width(spec, padded_P))
            arrays["the weights' gradient"] = (gradients.split_size(spec),)
        for what, shape in arrays.items():
            self._runtime.check_array(shape, FLOAT32, what)

    def _estimate_seconds(self, spec: LayerSpec, T: int, B: int, training: bool) -> float:
        hardware, rows = self._runtime.hardware, max(1, T * B)

        def loop_seconds(which: Pass) -> float:
            candidates = loops.candidates(hardware, which, spec, max(1, B))
            return min(loop.seconds(hardware, spec, T) for loop in candidates)

        copied = 4 * rows * (spec.input_size + spec.directions * spec.output_size)
        inputs = gemm.kernels("rnn_inputs")
        seconds = min(plans.inputs_seconds(hardware, kernel, spec, rows) for kernel in inputs)
        seconds += hardware.launch_seconds + loop_seconds("forward")
        if training:
            copied += copied + 4 * gradients.split_size(spec)
            products = gemm.kernels("rnn_gradients")
            seconds += min(gradients.seconds(hardware, kernel, spec, rows) for kernel in products)
            seconds += 3 * hardware.launch_seconds + loop_seconds("backward")
        # Allocating, copying and waiting cost about this much a pass, whatever the size.
        return seconds + copied / hardware.copy_bandwidth + (2 if training else 1) * 100e-6
