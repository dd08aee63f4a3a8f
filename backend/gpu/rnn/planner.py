"""The commands of one layer's passes: each shader's `Params`, and its buffers in order."""

from collections.abc import Sequence

from metalrnn.backend.arrays import View
from metalrnn.backend.gpu.commands import add
from metalrnn.backend.gpu.dispatch import Dispatch, dispatch, single
from metalrnn.backend.gpu.gemm import FLOAT32
from metalrnn.backend.gpu.rnn import gradients, loops, sizes
from metalrnn.backend.gpu.rnn.choice import Kernels, inputs_seconds
from metalrnn.backend.gpu.rnn.gradients import SUM_SPLITS, Wanted
from metalrnn.backend.gpu.rnn.loops import Loop
from metalrnn.backend.gpu.rnn.sizes import ABSENT
from metalrnn.backend.gpu.runtime import ceil_div, pack
from metalrnn.backend.preference import PURE, SHORT_LAUNCHES, preferred
from metalrnn.backend.program import Builder
from metalrnn.backend.protocol import Boundaries, LayerGradients, LayerInputs, State
from metalrnn.backend.spec import LayerSpec, Weights
from metalrnn.shaders import variant

PACK_BACKWARD = variant("pack_backward", 256)

_NO_WEIGHTS = Weights(None, None, None, None, None)


def forward(
    builder: Builder,
    kernels: Kernels,
    layer: LayerInputs,
    y: View,
    final: State,
    saved: View | None,
    every_c: View | None = None,
) -> None:
    """For each window of steps, the input product and then the time loop."""
    spec, weights, x, initial, bounds = layer
    T, B, tokens = layer.sizes()
    assert every_c is None or PURE in preferred()
    length = T if saved or PURE in preferred() else _window_length(spec, T, B, tokens)
    most_rows = min(length * B, tokens)
    loop, product = kernels.loop("forward", spec, T, B), kernels.inputs(spec, most_rows)
    padded = loop.padded_H, loop.padded_P
    slots = saved or builder.scratch((most_rows, sizes.slots_width(spec)), FLOAT32)
    packed = builder.scratch((sizes.packed_size(spec, *padded, loop.packed_type),), FLOAT32)
    vectors = []
    if not loop.resident:
        vectors.append(builder.scratch((B, sizes.vectors_width(spec, *padded)), FLOAT32))

    ih, hh, bias_ih, bias_hh, hr = _by_field(weights)
    all_weights = ih + bias_ih + bias_hh + hh + hr
    layer_sizes = sizes.sizes_struct(spec, T, B, tokens, loop)
    inputs_params = _offsets(bounds.starts) + _view(x) + _offsets(*all_weights) + pack(loop.parts)
    loop_start = layer_sizes + pack(loop.slices) + sizes.planes_struct(spec, tokens, bool(saved))
    loop_end = _boundaries(bounds) + _view(initial.h) + _view(initial.c)
    loop_end += _offsets(y, *final, every_c)
    product_arrays = [x, slots, packed, *all_weights, bounds.starts]
    loop_arrays = [packed, slots, *bounds, *initial, y, *final, *vectors, every_c]
    loop_writes = [saved, y, *final, *vectors, every_c]

    for first in range(0, T, length):
        last = min(first + length, T)
        rows, window = min((last - first) * B, tokens), pack(first, last)
        groups = spec.directions * product.tiles(rows, sizes.slots_pitch(spec))
        if first == 0:
            groups += sizes.packing_groups(spec, loop, product.tile.threads)
        seconds = inputs_seconds(kernels.hardware, product, spec, rows)
        launches = dispatch(product.shader, range(groups), seconds)
        params = layer_sizes + window + pack(rows) + inputs_params
        add(builder, launches.with_params(params), product_arrays, [slots, packed])

        trips = range(first, last)
        if not loop.resident:  # its trips are phases, of which the first takes in the state
            phases = loops.phases(spec)
            trips = range(1 + first * phases if first else 0, 1 + last * phases)
        launches = _loop_dispatch(spec, loop, trips)
        add(builder, launches.with_params(loop_start + window + loop_end), loop_arrays, loop_writes)


def backward(
    builder: Builder,
    kernels: Kernels,
    layer: LayerInputs,
    saved: View,
    grad_y: View | None,
    grad_final: State,
    wanted: LayerGradients,
    grad_every_c: View | None = None,
) -> None:
    """Pack the weights, go back through time, and then take the products that do not recur."""
    assert grad_every_c is None or PURE in preferred()
    spec, (T, B, tokens) = layer.spec, layer.sizes()
    loop = kernels.loop("backward", spec, T, B)
    layer_sizes = sizes.sizes_struct(spec, T, B, tokens, loop)
    planes = sizes.planes_struct(spec, tokens, training=True)

    _, hh, _, _, hr = _by_field(layer.weights)
    packed = builder.scratch((sizes.packed_size(spec, loop.padded_H, loop.padded_P),), FLOAT32)
    groups = sizes.packing_groups(spec, loop, PACK_BACKWARD.threads)
    params = layer_sizes + _offsets(*hh, *hr) + pack(loop.parts)
    add(builder, single(PACK_BACKWARD, groups, params), [*hh, *hr, packed], [packed])

    # The loops keep the state's gradient in its outputs, or in scratch for lack of them.
    running: list[View | None] = [None, None]
    for index, size in enumerate(spec.state_sizes()):
        running[index] = wanted.initial[index] or builder.scratch(
            (spec.directions, B, size), FLOAT32
        )
    grads = builder.scratch((tokens, sizes.grads_width(spec, loop.padded_P)), FLOAT32)
    incoming = [layer.by_step(grad_y), *grad_final]
    params = layer_sizes + pack(loop.slices) + planes + _boundaries(layer.bounds)
    params += b"".join(map(_view, incoming)) + _offsets(*running) + _view(grad_every_c)
    trips = range(T if loop.resident else T * loops.phases(spec) + 1)
    arrays = [packed, saved, *layer.bounds, *incoming, *running, grads, grad_every_c]
    add(builder, _loop_dispatch(spec, loop, trips).with_params(params), arrays, [*running, grads])
    # The products take packed input as one row of all its tokens.
    as_stored = sizes.sizes_struct(spec, layer.x.shape[0], layer.x.shape[1], tokens, loop)
    _products(builder, kernels, layer, as_stored + planes, saved, grads, wanted)


def _products(
    builder: Builder,
    kernels: Kernels,
    layer: LayerInputs,
    first_params: bytes,
    saved: View,
    grads: View,
    wanted: LayerGradients,
) -> None:
    """The gradients of x and of the weights, from those of the slots."""
    spec, x, lengths = layer.spec, layer.x, None if layer.bounds.starts else layer.bounds.lengths
    rows, (ih, *_) = x.shape[0] * x.shape[1], _by_field(layer.weights)
    outputs = [array for direction in wanted.weights for array in direction]
    which = Wanted(bool(wanted.x and spec.input_size), tuple(map(bool, outputs)))
    plan = gradients.plan(kernels.hardware, kernels.gradients(spec, rows), spec, rows, which)
    partial = builder.scratch((plan.partial_size,), FLOAT32)
    params = first_params + plan.params + _offsets(lengths) + _view(x) + _offsets(*ih, wanted.x)
    arrays = [grads, saved, lengths, x, *ih, partial, wanted.x]
    for product in plan.products:
        add(builder, product.with_params(params), arrays, [partial, wanted.x])
    if plan.sum_groups:
        outputs = [*outputs, *_NO_WEIGHTS][: 2 * len(_NO_WEIGHTS)]
        launch = single(SUM_SPLITS, plan.sum_groups, plan.sum_params + _offsets(*outputs))
        add(builder, launch, [partial, *outputs], outputs)


def _window_length(spec: LayerSpec, T: int, B: int, tokens: int) -> int:
    rows = sizes.MAX_WINDOW // sizes.slots_width(spec)
    longest = T if tokens <= rows else max(1, rows // B)
    return ceil_div(T, max(ceil_div(T, longest), 2 if SHORT_LAUNCHES in preferred() else 1))


def _loop_dispatch(spec: LayerSpec, loop: Loop, trips: range) -> Dispatch:
    seconds = loop.step_seconds / loops.phases(spec)
    return dispatch(loop.shader, range(loop.groups), seconds, trips, one_trip_each=loop.spread)


def _by_field(weights: Sequence[Weights]) -> list[tuple[View | None, ...]]:
    """Each field of `Weights`, as a pair for the two directions."""
    return list(zip(*(*weights, _NO_WEIGHTS)[:2], strict=True))


def _offsets(*arrays: View | None) -> bytes:
    return pack(*[ABSENT if array is None else array.layout.offset for array in arrays])


def _view(array: View | None, axes: int = 3) -> bytes:
    """A `View3` or a `View2`. An axis of size 1 may have a stride that is too large for them."""
    if array is None:
        return pack(ABSENT, *[0] * axes)
    shape, strides, offset = array.layout
    return pack(offset, *[s if n > 1 else 0 for n, s in zip(shape, strides, strict=True)])


def _boundaries(bounds: Boundaries) -> bytes:
    return _offsets(bounds.lengths) + _view(bounds.resets, axes=2) + _offsets(bounds.starts)
