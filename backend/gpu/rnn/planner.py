"""The commands of a pass over one layer, or over several side by side.

This file knows each shader's `Params`, and its buffers in order.
"""

from collections.abc import Callable, Container, Sequence
from itertools import chain
from typing import TypeAlias

from metalrnn.backend.arrays import View
from metalrnn.backend.gpu import pointwise
from metalrnn.backend.gpu.commands import add
from metalrnn.backend.gpu.dispatch import dispatch, single
from metalrnn.backend.gpu.gemm import FLOAT32
from metalrnn.backend.gpu.rnn import gradients, sizes
from metalrnn.backend.gpu.rnn.choice import Kernels, inputs_seconds
from metalrnn.backend.gpu.rnn.gradients import SUM_SPLITS, GradientsPlan, Wanted
from metalrnn.backend.gpu.rnn.loops import Loop
from metalrnn.backend.gpu.rnn.params import NO_WEIGHTS, boundaries, by_field, offsets, view
from metalrnn.backend.gpu.rnn.stack import MAX_LAYERS, Stack
from metalrnn.backend.gpu.runtime import ceil_div, pack
from metalrnn.backend.preference import PURE, SHORT_LAUNCHES, preferred
from metalrnn.backend.program import Builder
from metalrnn.backend.protocol import BackwardPass, Dropout, ForwardPass, LayerInputs, State
from metalrnn.shaders import variant

PACK_BACKWARD = variant("pack_backward", 256)

_Buffers: TypeAlias = Sequence[View | None]


def forward(
    builder: Builder,
    kernels: Kernels,
    stack: Stack,
    passes: Sequence[ForwardPass],
    dropout: Dropout | None = None,
) -> None:
    """For each window of steps, the lowest layer's input product and then the stack's stages."""
    layer, _, y, final, saved, every_c = passes[0]
    spec, (T, B, tokens), loop = layer.spec, layer.sizes(), stack.loop
    assert every_c is None or PURE in preferred()
    length = T if saved or PURE in preferred() else _window_length(layer, stack.layers)
    stack = stack._replace(stretch=min(stack.stretch, length))
    padded = loop.padded_H, loop.padded_P
    window_shape = min(length * B, tokens), sizes.slots_width(spec)
    own_buffers, products = [], []
    for index, own in enumerate(passes):
        slots = own.saved or builder.scratch(window_shape, FLOAT32)
        packed = builder.scratch((sizes.packed_size(spec, *padded, loop.packed_type),), FLOAT32)
        own_buffers.append([packed, slots, own.y])
        steps = stack.stretch if index else length
        products.append(_input_product(builder, kernels, own.layer, loop, steps, slots, packed))
    vectors = []
    if not loop.resident:
        shape = stack.layers, B, sizes.vectors_width(spec, *padded)
        vectors.append(builder.scratch(shape, FLOAT32))

    initial = _of_all(layer.initial, stack)
    loop_start = sizes.sizes_struct(spec, T, B, tokens, loop) + pack(loop.slices)
    loop_start += sizes.planes_struct(spec, tokens, bool(saved))
    loop_end = boundaries(layer.bounds) + b"".join(map(view, initial)) + offsets(y, *final, every_c)

    for first in range(0, T, length):
        window = range(first, min(first + length, T))
        params = stack.struct(window) + loop_start + pack(window.start, window.stop) + loop_end
        products[0](window, window)
        for stage in stack.stages(window):
            for index, stretch in stage.steps.items():
                if index:
                    _dropout(builder, dropout, passes[index].layer.x, index, stretch)
                    products[index](stretch, window)
            lowest, *others = bound = _by_layer(own_buffers, stage.steps)
            arrays = [*lowest[:2], *layer.bounds, *initial, lowest[2], *final, every_c]
            arrays += [*chain(*others), *vectors]
            writes = [*final, *vectors, every_c]
            for _, own_slots, own_y in bound:
                writes += [saved and own_slots, own_y]
            add(builder, stage.loop.with_params(params), arrays, writes)


def _input_product(
    builder: Builder,
    kernels: Kernels,
    layer: LayerInputs,
    loop: Loop,
    most_steps: int,
    slots: View,
    packed: View,
) -> Callable[[range, range], None]:
    """Gives what adds the product for some steps of a window. The first one also packs."""
    spec, weights, x, _, bounds = layer
    T, B, tokens = layer.sizes()
    product = kernels.inputs(spec, min(most_steps * B, tokens))
    ih, hh, bias_ih, bias_hh, hr = by_field(weights)
    all_weights = ih + bias_ih + bias_hh + hh + hr
    start = sizes.sizes_struct(spec, T, B, tokens, loop)
    end = offsets(bounds.starts) + view(x) + offsets(*all_weights) + pack(loop.parts)
    arrays = [x, slots, packed, *all_weights, bounds.starts]

    def add_product(steps: range, window: range) -> None:
        rows = min(len(steps) * B, tokens)
        groups = spec.directions * product.tiles(rows, sizes.slots_pitch(spec))
        if steps.start == 0:
            groups += sizes.packing_groups(spec, loop, product.tile.threads)
        seconds = inputs_seconds(kernels.hardware, product, spec, rows)
        first_quad = (steps.start - window.start) * B * sizes.slots_width(spec) // 4
        params = start + pack(steps.start, steps.stop, rows, first_quad) + end
        launches = dispatch(product.shader, range(groups), seconds)
        add(builder, launches.with_params(params), arrays, [slots, packed])

    return add_product


def backward(
    builder: Builder,
    kernels: Kernels,
    stack: Stack,
    passes: Sequence[BackwardPass],
    dropout: Dropout | None = None,
) -> None:
    """Pack the weights, go back through time, and then take the products that do not recur."""
    layer, _, _, grad_final, wanted, grad_every_c = passes[0]
    spec, (T, B, tokens), loop = layer.spec, layer.sizes(), stack.loop
    assert grad_every_c is None or PURE in preferred()
    layer_sizes = sizes.sizes_struct(spec, T, B, tokens, loop)
    own_buffers, products = [], []
    for own in passes:
        _, hh, _, _, hr = by_field(own.layer.weights)
        packed = builder.scratch((sizes.packed_size(spec, loop.padded_H, loop.padded_P),), FLOAT32)
        groups = sizes.packing_groups(spec, loop, PACK_BACKWARD.threads)
        params = layer_sizes + offsets(*hh, *hr) + pack(loop.parts)
        add(builder, single(PACK_BACKWARD, groups, params), [*hh, *hr, packed], [packed])
        grads = builder.scratch((tokens, sizes.grads_width(spec, loop.padded_P)), FLOAT32)
        own_buffers.append([packed, own.saved, own.grad_y, grads])
        products.append(_Products(builder, kernels, own, loop, grads))

    # The loops keep the state's gradient in its outputs, or in scratch for lack of them.
    running: list[View | None] = [None, None]
    for index, size in enumerate(spec.state_sizes()):
        shape = stack.layers * spec.directions, B, size
        running[index] = wanted.initial[index] or builder.scratch(shape, FLOAT32)
    incoming = [layer.by_step(passes[-1].grad_y), *_of_all(grad_final, stack)]
    params = stack.struct(range(T)) + layer_sizes + pack(loop.slices)
    params += sizes.planes_struct(spec, tokens, training=True) + boundaries(layer.bounds)
    params += b"".join(map(view, incoming)) + offsets(*running) + view(grad_every_c)

    for stage in stack.stages(range(T)):
        lowest, *others = bound = _by_layer(own_buffers, stage.layers)
        arrays = [*lowest[:2], *layer.bounds, lowest[2], *grad_final, *running, lowest[3]]
        arrays += [grad_every_c, *chain(*others)]
        writes = [*running, *(own_grads for *_, own_grads in bound)]
        add(builder, stage.loop.with_params(params), arrays, writes)
        for index, undone in stage.steps.items():
            if index and (grad_x := passes[index].gradients.x):
                times = range(T - undone.stop, T - undone.start)
                products[index].add_x(range(times.start * B, times.stop * B), stack.stretch * B)
                _dropout(builder, dropout, grad_x, index, times)
    for index, own_products in enumerate(products):
        own_products.add_rest(with_x=index == 0)


class _Products:
    """The gradients of one layer's x and weights, from those of its slots."""

    def __init__(
        self, builder: Builder, kernels: Kernels, own: BackwardPass, loop: Loop, grads: View
    ) -> None:
        layer, self._wanted = own.layer, own.gradients
        self._builder, self._kernels, self._spec = builder, kernels, layer.spec
        # Packed input counts as one row of all its tokens.
        (T, B, _), lengths = layer.x.shape, None if layer.bounds.starts else layer.bounds.lengths
        self._rows, (ih, *_) = T * B, by_field(layer.weights)
        self._start = sizes.sizes_struct(layer.spec, T, B, T * B, loop)
        self._start += sizes.planes_struct(layer.spec, T * B, training=True)
        self._end = offsets(lengths) + view(layer.x) + offsets(*ih, self._wanted.x)
        self._inputs = [grads, own.saved, lengths, layer.x, *ih]

    def add_x(self, rows: range, most_rows: int) -> None:
        product = self._kernels.gradients(self._spec, most_rows)
        self._add(gradients.plan_x(self._kernels.hardware, product, self._spec, rows), None)

    def add_rest(self, with_x: bool) -> None:
        builder, kernels, spec, rows = self._builder, self._kernels, self._spec, self._rows
        outputs = [array for direction in self._wanted.weights for array in direction]
        which = Wanted(bool(with_x and self._wanted.x and spec.input_size), (*map(bool, outputs),))
        plan = gradients.plan(kernels.hardware, kernels.gradients(spec, rows), spec, rows, which)
        partial = builder.scratch((plan.partial_size,), FLOAT32)
        self._add(plan, partial)
        if plan.sum_groups:
            outputs = [*outputs, *NO_WEIGHTS][: 2 * len(NO_WEIGHTS)]
            launch = single(SUM_SPLITS, plan.sum_groups, plan.sum_params + offsets(*outputs))
            add(builder, launch, [partial, *outputs], outputs)

    def _add(self, plan: GradientsPlan, partial: View | None) -> None:
        params, writes = self._start + plan.params + self._end, [partial, self._wanted.x]
        for product in plan.products:
            add(self._builder, product.with_params(params), [*self._inputs, *writes], writes)


def _dropout(builder: Builder, dropout: Dropout | None, x: View, index: int, steps: range) -> None:
    """On the input of the stack's layer `index`, or on the gradient of that."""
    if dropout:
        probability, seed, lowest = dropout
        pointwise.dropout(builder, x, probability, seed, lowest + index - 1, steps)


def _of_all(state: State, stack: Stack) -> list[View | None]:
    """The state of all the stack's layers, from that of the lowest."""
    return [part and part.rows(0, stack.layers * part.shape[0]) for part in state]


def _by_layer(buffers: Sequence[_Buffers], busy: Container[int]) -> list[_Buffers]:
    """A time loop's arguments for each layer that it could take: absent unless that is `busy`."""
    absent = [None] * len(buffers[0])
    return [buffers[index] if index in busy else absent for index in range(MAX_LAYERS)]


def _window_length(layer: LayerInputs, layers: int) -> int:
    T, B, tokens = layer.sizes()
    rows = sizes.MAX_WINDOW // (layers * sizes.slots_width(layer.spec))
    longest = T if tokens <= rows else max(1, rows // B)
    return ceil_div(T, max(ceil_div(T, longest), 2 if SHORT_LAUNCHES in preferred() else 1))
