"""The device protocol on any launcher."""

import functools
from collections.abc import Sequence

import numpy as np

from metalrnn.backend import events
from metalrnn.backend.arrays import DTYPES, View
from metalrnn.backend.cell import Cell
from metalrnn.backend.gpu import catalog, ops, pointwise
from metalrnn.backend.gpu.copy import copy, fill
from metalrnn.backend.gpu.gemm import FLOAT32
from metalrnn.backend.gpu.planner import GpuPlanner
from metalrnn.backend.gpu.rnn import choice, gradients, loops, sizes, trial
from metalrnn.backend.gpu.runtime import Runtime
from metalrnn.backend.launchers.base import Buffer, Launcher
from metalrnn.backend.layout import Layout
from metalrnn.backend.program import Program
from metalrnn.backend.spec import LayerSpec
from metalrnn.shaders import Shader


class GpuDevice(Runtime):
    dtypes = frozenset(DTYPES) - {np.dtype(np.float64)}  # Metal has no double

    # These take the runtime first, and so serve as methods.
    copy = copy
    fill = fill
    lstm_gates = pointwise.lstm_gates
    lstm_gates_backward = pointwise.lstm_gates_backward

    def __init__(self, launcher: Launcher) -> None:
        super().__init__(launcher)
        self.ops = ops.GpuOps(self)
        self.planner = GpuPlanner(choice.Kernels(self, self._variant_failure))
        self.estimate_seconds = functools.lru_cache(256)(self._estimate_seconds)

    def settings(self) -> int:
        return self.chooser.revision

    def bind(self, arrays: Sequence[View | None]) -> tuple[list[Layout | None], list[Buffer]]:
        layouts = [None if array is None else array.layout for array in arrays]
        return layouts, [None if array is None else array.buffer for array in arrays]

    def new_outputs(self, program: Program) -> tuple[list[View], list[Buffer]]:
        allocate, sizes = self.launcher.allocate, program.sizes
        arrays = [View(allocate(sizes[v.buffer]), v.dtype, v.layout) for v in program.outputs]
        return arrays, [array.buffer for array in arrays]

    def run(self, program: Program, bindings: Sequence[Buffer], owners: object) -> None:
        allocate, sizes = self.launcher.allocate, program.sizes
        # One more None stands at the end, where the index `NO_BUFFER` finds it.
        buffers = [*bindings, *[None] * (len(sizes) - len(bindings) + 1)]
        for command, (born, dead) in zip(program.commands, program.executable, strict=True):
            for number in born:
                buffers[number] = allocate(sizes[number])
            launches, numbers = command.work
            self.launch_each(
                launches.shader, launches.each, launches.seconds, [buffers[n] for n in numbers]
            )
            for number in dead:
                buffers[number] = None

    def check_size(self, spec: LayerSpec, T: int, B: int, training: bool) -> None:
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
            self.check_array(shape, FLOAT32, what)

    def kernels(self) -> list[str]:
        """Every variant that has not failed its check, since tuning may choose any of them."""
        return [s.name for s in catalog.variants() if not self.chooser.has_failed(s)]

    def _estimate_seconds(self, spec: LayerSpec, T: int, B: int, training: bool) -> float:
        return choice.layer_seconds(self.hardware, spec, T, B, training)

    def _variant_failure(self, shader: Shader, cell: Cell) -> str | None:
        with events.uncounted():
            return trial.failure(self.for_checks(), shader, cell)
