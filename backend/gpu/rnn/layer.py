"""One layer's launches. This runs on every call, so it only fills in offsets and strides."""

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from metalrnn.backend.gpu.array import GpuArray
from metalrnn.backend.gpu.rnn.gradients import SUM_SPLITS, Wanted
from metalrnn.backend.gpu.rnn.plans import PACK_BACKWARD, BackwardPlan, ForwardPlan
from metalrnn.backend.gpu.rnn.sizes import ABSENT
from metalrnn.backend.gpu.runtime import Runtime
from metalrnn.backend.launchers.base import Buffer
from metalrnn.backend.protocol import LayerSpec, State, Steps, Weights

_INTS = [struct.Struct(f"<{count}i").pack for count in range(11)]
_NO_VIEW = _INTS[4](ABSENT, 0, 0, 0)
_NO_STEPS = _INTS[4](ABSENT, ABSENT, 0, 0), None, None
_NO_WEIGHTS = Weights(None, None, None, None, None)


class Plans(NamedTuple):
    forward: Callable[[LayerSpec, int, int, bool], ForwardPlan]
    backward: Callable[[LayerSpec, int, int, Wanted], BackwardPlan]


class GpuLayer:
    """Reads the weights where they are, in every call."""

    def __init__(
        self, runtime: Runtime, plans: Plans, spec: LayerSpec, weights: Sequence[Weights]
    ) -> None:
        self._runtime, self._plans, self._spec = runtime, plans, spec
        ih, hh, bias_ih, bias_hh, hr = zip(*(*weights, _NO_WEIGHTS)[:2], strict=True)
        self._ih_offsets, self._ih = _bound(ih)
        self._recurrent_offsets, self._recurrent = _bound(hh + hr)
        self._all_offsets, self._all = _bound(ih + bias_ih + bias_hh + hh + hr)

    def forward(
        self,
        x: GpuArray,
        initial: State,
        steps: Steps,
        y: GpuArray,
        final: State,
        saved: GpuArray | None,
    ) -> None:
        runtime, (T, B, _) = self._runtime, x.layout.shape
        plan = self._plans.forward(self._spec, T, B, saved is not None)
        allocate = runtime.launcher.allocate
        slots = allocate(plan.slots_bytes) if saved is None else saved.buffer
        packed = allocate(plan.packed_bytes)
        inputs_params = _view(x) + self._all_offsets + plan.parts
        inputs_buffers = (x.buffer, slots, packed, *self._all)

        steps_params, lengths, resets = _steps(steps)
        (h0, c0), (h_n, c_n) = initial, final
        outputs = _INTS[3](y.layout.offset, _offset(h_n), _offset(c_n))
        loop_params = steps_params + _view(h0) + _view(c0) + outputs
        loop_buffers = [packed, slots, lengths, resets, *_buffers(h0, c0, y, h_n, c_n)]
        if plan.vectors_bytes:
            loop_buffers.append(allocate(plan.vectors_bytes))

        for window in plan.windows:
            window.inputs.run(runtime, window.inputs_params + inputs_params, inputs_buffers)
            window.loop.run(runtime, window.loop_params + loop_params, loop_buffers)

    def backward(
        self,
        x: GpuArray,
        initial: State,
        steps: Steps,
        saved: GpuArray,
        grad_y: GpuArray | None,
        grad_final: State,
        grad_x: GpuArray | None,
        grad_initial: State,
        grad_weights: Sequence[Weights],
    ) -> None:
        runtime, (T, B, _) = self._runtime, x.layout.shape
        outputs = [array for weights in grad_weights for array in weights]
        wanted = Wanted(grad_x is not None, tuple([array is not None for array in outputs]))
        plan = self._plans.backward(self._spec, T, B, wanted)
        steps_params, lengths, resets = _steps(steps)

        grads = runtime.launcher.allocate(plan.grads_bytes)
        packed = self._pack_for_backward(plan)
        state_offsets, state_buffers = self._running_gradient(grad_initial, B)
        incoming = _view(grad_y) + _view(grad_final.h) + _view(grad_final.c)
        buffers = [packed, saved.buffer, lengths, resets, *_buffers(grad_y, *grad_final)]
        params = plan.loop_params + steps_params + incoming + state_offsets
        plan.loop.run(runtime, params, [*buffers, *state_buffers, grads])
        del packed, buffers  # the partial sums can take its memory

        partial = runtime.launcher.allocate(4 * plan.gradients.partial_size)
        x_offset, x_buffer = _bound([grad_x])
        params = plan.gradients_params + steps_params[:4] + _view(x) + self._ih_offsets + x_offset
        buffers = [grads, saved.buffer, lengths, x.buffer, *self._ih, partial, *x_buffer]
        for product in plan.gradients.products:
            product.run(runtime, params, buffers)

        if plan.gradients.sum_groups:
            offsets, buffers = _bound([*outputs, *_NO_WEIGHTS][:10])
            launch = plan.gradients.sum_groups, plan.gradients.sum_params + offsets
            runtime.launch_each(SUM_SPLITS, (launch,), [partial, *buffers])

    def _pack_for_backward(self, plan: BackwardPlan) -> Buffer:
        packed = self._runtime.launcher.allocate(plan.packed_bytes)
        launch = plan.packing_groups, plan.sizes + self._recurrent_offsets + plan.parts
        self._runtime.launch_each(PACK_BACKWARD, (launch,), [*self._recurrent, packed])
        return packed

    def _running_gradient(self, grad_initial: State, B: int) -> tuple[bytes, list[Buffer | None]]:
        """The loops keep the state's gradient in its outputs, or in scratch for lack of them."""
        (h, c), spec = grad_initial, self._spec
        nbytes = 4 * spec.directions * B * spec.hidden_size
        allocate = self._runtime.launcher.allocate
        buffers = [h.buffer if h else allocate(nbytes), c.buffer if c else None]
        if c is None and spec.cell == "lstm":
            buffers[1] = allocate(nbytes)
        return _INTS[2](_offset(h), _offset(c)), buffers


def _view(array: GpuArray | None) -> bytes:
    """A `View3`."""
    return _NO_VIEW if array is None else _INTS[4](array.layout.offset, *array.layout.strides)


def _offset(array: GpuArray | None) -> int:
    return 0 if array is None else array.layout.offset


def _buffers(*arrays: GpuArray | None) -> list[Buffer | None]:
    return [None if array is None else array.buffer for array in arrays]


def _bound(arrays: Sequence[GpuArray | None]) -> tuple[bytes, list[Buffer | None]]:
    """Contiguous arrays, as their offsets and their buffers."""
    offsets = [ABSENT if array is None else array.layout.offset for array in arrays]
    return _INTS[len(offsets)](*offsets), _buffers(*arrays)


def _steps(steps: Steps) -> tuple[bytes, Buffer | None, Buffer | None]:
    """A `Steps` struct, which starts with the offset of the lengths, and its two buffers."""
    lengths, resets = steps
    if lengths is None and resets is None:
        return _NO_STEPS
    offsets, (lengths_buffer, resets_buffer) = _bound(steps)
    strides = (0, 0) if resets is None else resets.layout.strides
    return offsets + _INTS[2](*strides), lengths_buffer, resets_buffer
