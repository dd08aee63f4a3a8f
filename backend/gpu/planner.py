"""A GPU's half of planning. See `protocol.Planner`."""

from collections.abc import Sequence

import numpy as np

from metalrnn.backend.arrays import View
from metalrnn.backend.gpu import copy, elements, pointwise, windows
from metalrnn.backend.gpu.commands import add
from metalrnn.backend.gpu.rnn import planner as rnn
from metalrnn.backend.gpu.rnn import sizes
from metalrnn.backend.gpu.rnn.choice import Kernels
from metalrnn.backend.program import Builder
from metalrnn.backend.protocol import LayerGradients, LayerInputs, State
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
        rnn.forward(builder, self._kernels, layer, y, final, saved, every_c)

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
        rnn.backward(
            builder, self._kernels, layer, saved, grad_y, grad_final, gradients, grad_every_c
        )

    def dropout(
        self, builder: Builder, x: View, probability: float, seed: View, layer: int
    ) -> None:
        add(builder, pointwise.dropout(x, probability, seed, layer), [x, seed], [x])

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
