"""A GPU's half of planning. See `protocol.Planner`."""

from collections.abc import Sequence

import numpy as np

from metalrnn.backend.arrays import View
from metalrnn.backend.gpu import copy, elements, pointwise, windows
from metalrnn.backend.gpu.commands import add
from metalrnn.backend.gpu.rnn import planner as rnn
from metalrnn.backend.gpu.rnn import sizes, stack, step
from metalrnn.backend.gpu.rnn.choice import Kernels
from metalrnn.backend.gpu.scan import plan as plan_scan
from metalrnn.backend.program import Builder
from metalrnn.backend.protocol import (
    BackwardPass,
    Dropout,
    ForwardPass,
    LayerGradients,
    LayerInputs,
    Scan,
    State,
)
from metalrnn.backend.spec import LayerSpec, Weights


class GpuPlanner:
    saved_width = staticmethod(sizes.saved_width)
    copy_window = staticmethod(windows.copy)
    window_boundaries = staticmethod(windows.boundaries)

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def packed_size(self, spec: LayerSpec) -> int:
        """A GPU packs in each call's input product, since the layout depends on the time loop."""
        return 0

    def pack(
        self, builder: Builder, spec: LayerSpec, weights: Sequence[Weights], packed: View
    ) -> None:
        raise AssertionError("`packed_size` is 0")

    def forward(
        self,
        builder: Builder,
        layer: LayerInputs,
        packed: View | None,
        y: View,
        final: State,
        saved: View | None,
        every_c: View | None = None,
    ) -> None:
        if not saved and (loop := step.choose(self._kernels.hardware, layer)):
            step.forward(builder, loop, layer, y, final)
            return
        own = ForwardPass(layer, packed, y, final, saved, every_c)
        rnn.forward(builder, self._kernels, stack.alone(self._kernels, "forward", layer), [own])

    def backward(
        self,
        builder: Builder,
        layer: LayerInputs,
        saved: View,
        grad_y: View | None,
        grad_final: State,
        gradients: LayerGradients,
        grad_every_c: View | None = None,
    ) -> None:
        own = BackwardPass(layer, saved, grad_y, grad_final, gradients, grad_every_c)
        rnn.backward(builder, self._kernels, stack.alone(self._kernels, "backward", layer), [own])

    def forward_together(
        self, builder: Builder, passes: Sequence[ForwardPass], dropout: Dropout | None
    ) -> int:
        chosen = stack.together(self._kernels, "forward", passes, bool(dropout))
        if chosen is None:
            return 0
        rnn.forward(builder, self._kernels, chosen, passes[: chosen.layers], dropout)
        return chosen.layers

    def backward_together(
        self, builder: Builder, passes: Sequence[BackwardPass], dropout: Dropout | None
    ) -> int:
        chosen = stack.together(self._kernels, "backward", passes, bool(dropout))
        if chosen is None:
            return 0
        below = len(passes) - chosen.layers
        dropout = dropout and dropout._replace(layer=dropout.layer + below)
        rnn.backward(builder, self._kernels, chosen, passes[below:], dropout)
        return chosen.layers

    def scan(self, builder: Builder, scan: Scan) -> None:
        plan_scan(builder, self._kernels.runtime, scan, self.copy)

    def dropout(
        self, builder: Builder, x: View, probability: float, seed: View, layer: int
    ) -> None:
        pointwise.dropout(builder, x, probability, seed, layer, range(x.shape[0]))

    def copy(self, builder: Builder, destination: View, source: View | None) -> None:
        if not destination.layout.size:
            return
        if source is None:
            launches = elements.plan("copy", destination, np.float32(0)).launches()
            add(builder, launches, [destination, None, None, None], [destination])
        else:
            launches = copy.plan(destination, source, shared=False).launches()
            add(builder, launches, [destination, source], [destination])

    def executable(
        self, builder: Builder, outputs: Sequence[View]
    ) -> list[tuple[list[int], list[int]]]:
        """When each scratch buffer is taken from the launcher, and when it is given back."""
        builder.settings = self._kernels.runtime.chooser.revision
        return builder.lifetimes()
