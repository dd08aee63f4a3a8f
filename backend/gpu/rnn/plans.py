"""Everything about a call that follows from its sizes alone, so that it can be worked out once."""

from collections.abc import Callable
from typing import NamedTuple

from metalrnn.backend.gpu import gemm
from metalrnn.backend.gpu.dispatch import Dispatch, dispatch
from metalrnn.backend.gpu.gemm import Gemm
from metalrnn.backend.gpu.hardware import Hardware
from metalrnn.backend.gpu.rnn import gradients, loops, sizes
from metalrnn.backend.gpu.rnn.gradients import GradientsPlan, Wanted
from metalrnn.backend.gpu.rnn.loops import Loop, Pass
from metalrnn.backend.gpu.runtime import Runtime, ceil_div, pack
from metalrnn.backend.preference import SHORT_LAUNCHES, preferred
from metalrnn.backend.protocol import LayerSpec
from metalrnn.shaders import Shader, variant

PACK_BACKWARD = variant("pack_backward", 256)


class Window(NamedTuple):
    """Some steps of the forward pass."""

    inputs: Dispatch
    inputs_params: bytes
    loop: Dispatch
    loop_params: bytes


class ForwardPlan(NamedTuple):
    windows: list[Window]
    parts: bytes  # the end of `Packing`
    slots_bytes: int
    packed_bytes: int
    vectors_bytes: int  # 0 if the loop needs none


class BackwardPlan(NamedTuple):
    sizes: bytes
    parts: bytes
    packing_groups: int
    loop: Dispatch
    loop_params: bytes
    gradients: GradientsPlan
    gradients_params: bytes
    packed_bytes: int
    grads_bytes: int


class Planner(NamedTuple):
    runtime: Runtime
    check: Callable[[Shader], str | None]  # what is wrong with a variant on this device

    def forward(self, spec: LayerSpec, T: int, B: int, training: bool) -> ForwardPlan:
        hardware = self.runtime.hardware
        length = T if training else _window_length(spec, T, B)
        loop = self._loop("forward", spec, T, B)
        product = self._gemm("rnn_inputs", spec, length * B, inputs_seconds)
        layer = sizes.sizes_struct(spec, T, B, loop)
        loop_params = layer + pack(loop.slices) + sizes.planes_struct(spec, T, B, training)
        windows = []
        for first in range(0, T, length):
            last = min(first + length, T)
            rows, steps = (last - first) * B, pack(first, last)
            groups = spec.directions * product.tiles(rows, 4 * spec.hidden_size)
            if first == 0:
                groups += sizes.packing_groups(spec, loop, product.tile.threads)
            seconds = inputs_seconds(hardware, product, spec, rows)
            inputs = dispatch(product.shader, range(groups), seconds)
            trips = range(first, last)
            if not loop.resident:  # its trips are phases, of which the first takes in the state
                phases = loops.phases(spec)
                trips = range(1 + first * phases if first else 0, 1 + last * phases)
            windows.append(
                Window(
                    inputs, layer + steps, _loop_dispatch(spec, loop, trips), loop_params + steps
                )
            )
        padded = loop.padded_H, loop.padded_P
        return ForwardPlan(
            windows,
            pack(loop.parts),
            slots_bytes=4 * length * B * sizes.slots_width(spec),
            packed_bytes=4 * sizes.packed_size(spec, *padded),
            vectors_bytes=0 if loop.resident else 4 * B * sizes.vectors_width(spec, *padded),
        )

    def backward(self, spec: LayerSpec, T: int, B: int, wanted: Wanted) -> BackwardPlan:
        loop = self._loop("backward", spec, T, B)
        product = self._gemm("rnn_gradients", spec, T * B, gradients.seconds)
        products = gradients.plan(self.runtime.hardware, product, spec, T * B, wanted)
        layer, planes = sizes.sizes_struct(spec, T, B, loop), sizes.planes_struct(spec, T, B, True)
        trips = range(T if loop.resident else T * loops.phases(spec) + 1)
        return BackwardPlan(
            sizes=layer,
            parts=pack(loop.parts),
            packing_groups=sizes.packing_groups(spec, loop, PACK_BACKWARD.threads),
            loop=_loop_dispatch(spec, loop, trips),
            loop_params=layer + pack(loop.slices) + planes,
            gradients=products,
            gradients_params=layer + planes + products.params,
            packed_bytes=4 * sizes.packed_size(spec, loop.padded_H, loop.padded_P),
            grads_bytes=4 * T * B * sizes.grads_width(spec, loop.padded_P),
        )

    def _loop(self, which: Pass, spec: LayerSpec, T: int, B: int) -> Loop:
        hardware = self.runtime.hardware
        candidates = loops.candidates(hardware, which, spec, B)
        seconds = {loop: loop.seconds(hardware, spec, T) for loop in candidates}
        problem = loops.problem(which, spec, B)
        return self.runtime.chooser.choose(problem, seconds, lambda loop: self.check(loop.shader))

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
            lambda product: seconds(self.runtime.hardware, product, spec, rows),
            lambda product: self.check(product.shader),
        )


def product_sizes(spec: LayerSpec, rows: int) -> tuple[int, int, int]:
    """M, N and K of the input product. They stand for the gradients' products too."""
    return rows, sizes.slots_width(spec), spec.input_size


def inputs_seconds(hardware: Hardware, product: Gemm, spec: LayerSpec, rows: int) -> float:
    tiles = spec.directions * product.tiles(rows, 4 * spec.hidden_size)
    return product.seconds(hardware, tiles, spec.input_size)


def _window_length(spec: LayerSpec, T: int, B: int) -> int:
    longest = max(1, sizes.MAX_WINDOW // (B * sizes.slots_width(spec)))
    return ceil_div(T, max(ceil_div(T, longest), 2 if SHORT_LAUNCHES in preferred() else 1))


def _loop_dispatch(spec: LayerSpec, loop: Loop, trips: range) -> Dispatch:
    seconds = loop.step_seconds / loops.phases(spec)
    return dispatch(loop.shader, range(loop.groups), seconds, trips, one_trip_each=loop.spread)
