"""Layers side by side: whether that pays, and which layer takes which steps when.

Time is cut into stretches. In each stage the time loop takes the leading layer through a stretch,
the next layer through the stretch before, and so on, all in the same launches. Between stages, a
product carries each finished stretch to the layer that follows. The shaders' half is loops/stack.h.
"""

import functools
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from metalrnn.backend.gpu import gemm
from metalrnn.backend.gpu.dispatch import Dispatch, dispatch
from metalrnn.backend.gpu.hardware import Hardware
from metalrnn.backend.gpu.rnn import gradients, loops
from metalrnn.backend.gpu.rnn.choice import Kernels, inputs_seconds
from metalrnn.backend.gpu.rnn.loops import Loop, Pass
from metalrnn.backend.gpu.runtime import ceil_div, pack
from metalrnn.backend.preference import IN_TURN, SIDE_BY_SIDE, preferred
from metalrnn.backend.protocol import BackwardPass, ForwardPass, LayerInputs
from metalrnn.backend.spec import LayerSpec

MAX_LAYERS = 4  # in one launch: each has buffers of its own, and Metal binds only 31

_LEAST_GAIN = 1.05  # that is worth the memory of several layers' scratch at once


class Stage(NamedTuple):
    steps: dict[int, range]  # by layer; counted in the order of the pass
    layers: range  # those that have a trip, which may be only their first or last
    loop: Dispatch


class Stack(NamedTuple):
    """How a pass takes some neighbouring layers, counted from the lowest. One alone is a stack."""

    which: Pass
    layers: int
    stretch: int  # steps
    phases: int  # of a step
    loop: Loop  # whose groups are those of all the layers

    def stages(self, steps: range) -> Iterator[Stage]:
        stretches = [steps[n : n + self.stretch] for n in range(0, len(steps), self.stretch)]
        trips, lag, loop = self._trips(steps), self._lag, self.loop
        delays = range(self.layers)[:: 1 if self.which == "forward" else -1]  # in stages
        # A launch's trips are those of the leading layer, which go on past its end.
        origin, count = self._first_trip(steps.start), len(stretches) + self.layers - 1
        edges = [trips.start, *range(origin + lag, origin + count * lag, lag)]
        edges.append(trips.stop + (self.layers - 1) * lag)
        each, seconds = loop.groups // self.layers, loop.step_seconds / self.phases
        for stage, (first, last) in enumerate(pairwise(edges)):
            own_steps, busy = {}, []
            for layer, delay in enumerate(delays):
                if 0 <= stage - delay < len(stretches):
                    own_steps[layer] = stretches[stage - delay]
                if first < trips.stop + delay * lag and trips.start + delay * lag < last:
                    busy.append(layer)
            layers = range(busy[0], busy[-1] + 1)
            groups = range(layers.start * each, layers.stop * each)
            launches = dispatch(loop.shader, groups, seconds, range(first, last), loop.spread)
            yield Stage(own_steps, layers, launches)

    def struct(self, steps: range) -> bytes:
        """The `Stack` of stack.h."""
        trips, groups = self._trips(steps), self.loop.groups // self.layers
        return pack(groups, self.layers - 1, self._lag, trips.start, trips.stop)

    @property
    def _lag(self) -> int:
        return self.stretch * self.phases

    def _first_trip(self, step: int) -> int:
        """A trip is a phase. The portable forward loops start with one that takes in the state."""
        return step * self.phases + (self.which == "forward" and not self.loop.resident)

    def _trips(self, steps: range) -> range:
        """The portable backward loops end with a trip that completes the state's gradient."""
        last = self._first_trip(steps.stop) + (self.which == "backward" and not self.loop.resident)
        return range(steps.start and self._first_trip(steps.start), last)


def alone(kernels: Kernels, which: Pass, layer: LayerInputs) -> Stack:
    spec, (T, B, _) = layer.spec, layer.sizes()
    return Stack(which, 1, T, loops.phases(spec), kernels.loop(which, spec, T, B))


def together(
    kernels: Kernels, which: Pass, passes: Sequence[ForwardPass | BackwardPass], drops: bool
) -> Stack | None:
    """How to take the next few of these layers side by side, or None if in turn is better."""
    top, layers = passes[-1].layer, len(passes)
    spec, (T, B, _) = top.spec, top.sizes()
    if min(layers, T) < 2 or spec.directions == 2 or top.bounds.starts:
        return None
    layers = ceil_div(layers, ceil_div(layers, MAX_LAYERS))  # five go as three and two
    stretches, gain = _estimate(kernels.hardware, which, spec, layers, T, B, drops)
    if SIDE_BY_SIDE in preferred():
        stretches = max(stretches, 3)
    elif gain < _LEAST_GAIN or IN_TURN in preferred():
        return None
    loop = kernels.loop(which, spec, T, B, layers)
    return Stack(which, layers, ceil_div(T, stretches), loops.phases(spec), loop)


@functools.lru_cache(1024)
def _estimate(
    hardware: Hardware, which: Pass, spec: LayerSpec, layers: int, T: int, B: int, drops: bool
) -> tuple[int, float]:
    """The best number of stretches, and how many times faster that is than layers in turn."""
    single, stacked = (
        loops.candidates(hardware, which, spec._replace(directions=n), B) for n in (1, layers)
    )

    def command(loop: Loop, steps: float) -> float:
        return hardware.binding_seconds + loop.seconds(hardware, spec, steps)

    usable = [pair for pair in zip(single, stacked, strict=True) if pair[0].stacks]
    one_layer, all_layers = min(usable, key=lambda pair: command(pair[1], T))
    # The host can prepare the next commands while the GPU runs a product.
    launching = (1 + drops) * (hardware.launch_seconds + hardware.binding_seconds)
    carrying = max(launching, _product_seconds(hardware, which, spec))

    def total(stretches: int) -> float:
        """The last layer starts layers - 1 stages late. In turn, each has one product as well."""
        steps = T / stretches
        filling = command(one_layer, steps) + (stretches - 1) * carrying
        return stretches * command(all_layers, steps) + (layers - 1) * filling

    stretches = 2
    while (more := stretches + ceil_div(stretches, 4)) <= T and total(more) < total(stretches):
        stretches = more
    return stretches, layers * min(command(loop, T) for loop in single) / total(stretches)


def _product_seconds(hardware: Hardware, which: Pass, spec: LayerSpec) -> float:
    """What a product costs however few rows it has."""
    if which == "forward":
        return min(inputs_seconds(hardware, k, spec, 1) for k in gemm.kernels("rnn_inputs"))
    return min(gradients.x_seconds(hardware, k, spec, 1) for k in gemm.kernels("rnn_gradients"))
