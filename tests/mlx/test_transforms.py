"""MLX's transforms give the same on our layers as on its own, in any order."""

from functools import partial

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten, tree_map

import metalrnn as mr
import metalrnn.mlx as mm
from metalrnn.mlx._tracing import is_transforming
from tests.mlx.support import (
    B,
    H,
    I,
    T,
    as_tuple,
    assert_trees_close,
    by_pieces,
    loss_of,
    normal,
    pure,
    ragged,
    random_arguments,
    twins,
    with_gradients,
)

N = 2  # the mapped size


def grad(f):
    """Its results have the structure of the arguments, so it can be transformed again."""
    return mx.grad(lambda *a: loss_of(tuple(r for _, r in tree_flatten([f(*a)]))), (0, 1, 2))


def vmap(f, in_axes=(None, 0, 0)):
    def mapped(parameters, x, h):
        names = list(parameters)
        axes = (*[in_axes[0]] * len(names), *in_axes[1:])
        given = [*parameters.values(), x, h]
        given = [
            a if axis is None else mx.stack([a, -a / 2], axis)
            for a, axis in zip(given, axes, strict=True)
        ]

        def flat(*arrays):
            return [
                r
                for _, r in tree_flatten([f(dict(zip(names, arrays, strict=False)), *arrays[-2:])])
            ]

        return mx.vmap(flat, axes)(*given)

    return mapped


def jvp(f):
    def tangents(parameters, x, h):
        def flat(Wh, x):
            return [r for _, r in tree_flatten([f(parameters | {"Wh": Wh}, x, h)])]

        return mx.jvp(flat, [parameters["Wh"], x], [mx.cos(parameters["Wh"]), mx.sin(x)])[1]

    return tangents


TRANSFORMS = {
    "grad": grad,
    "jvp": jvp,
    "compile": mx.compile,
    "checkpoint": mx.checkpoint,
    "vmap": vmap,
    "vmap_state": partial(vmap, in_axes=(None, None, 1)),
    "vmap_weights": partial(vmap, in_axes=(0, 2, None)),
}
ORDERS = [
    *("vmap", "vmap_state", "vmap_weights", "jvp", "vmap vmap_weights", "vmap compile"),
    *("grad compile", "grad checkpoint", "grad vmap", "vmap grad"),
    *("grad vmap_weights", "vmap_weights grad", "vmap vmap_state grad", "vmap grad vmap"),
    *("grad checkpoint vmap", "grad vmap checkpoint"),
    *("grad grad", "jvp grad", "grad jvp", "grad vmap grad", "grad grad grad"),
    "jvp grad vmap_weights",
]


def transformed(order, function):
    for name in reversed(order.split()):
        function = TRANSFORMS[name](function)
    return function


@pytest.mark.parametrize("order", ORDERS)
def test_an_order_of_transforms(backend, order):
    theirs, ours = twins("lstm", backend)
    arguments = theirs.parameters(), *random_arguments("gru", T=2)
    want = transformed(order.replace("compile", ""), pure(theirs))(*arguments)
    assert_trees_close(transformed(order, pure(ours))(*arguments), want)


def test_a_compiled_gradient(backend):
    """The RNN has the fewest operations to fuse, and on Linux each takes MLX a C++ compile."""
    theirs, ours = twins("tanh", backend, bias=False)
    arguments = theirs.Whh, *random_arguments("tanh", T=2), normal(B, 2, H)

    def gradients(layer, Whh, x, h, cotangent):
        return mx.vjp(lambda Whh, *a: pure(layer)({"Whh": Whh}, *a), [Whh, x, h], [cotangent])

    compiled = mx.compile(partial(gradients, ours))
    for sign in 1, -1:  # the second call replays the first one's graph
        given = [sign * array for array in arguments]
        assert_trees_close(compiled(*given), gradients(theirs, *given))


@pytest.mark.parametrize("order", ["grad vmap", "vmap grad", "grad grad"])
def test_integer_inputs_between_the_floats_misplace_no_gradient(backend, order):
    theirs, ours = twins("gru", backend)
    arguments, options = (
        (theirs.parameters(), *random_arguments("gru")),
        ragged() | {"reverse": True},
    )
    want = transformed(order, pure(theirs, partial(by_pieces, theirs, **options)))(*arguments)
    assert_trees_close(transformed(order, pure(ours, partial(ours, **options)))(*arguments), want)


def test_mapped_lengths_resets_and_pairs_of_states(backend):
    both = mm.Bidirectional(mm.GRU(I, H), mm.GRU(I, H), backend=backend)
    lengths = mx.array([[T, 0, 2, 3], [1, T, T, 4]], mx.int64)
    arguments = normal(N, B, T, I), normal(N, B, H), lengths, normal(N, B, T) > 1

    def call(x, h, lengths, resets):
        return both(x, (h, -h), lengths=lengths, resets=resets)

    each = [call(*(array[n] for array in arguments)) for n in range(N)]
    assert_trees_close(mx.vmap(call)(*arguments), mx.stack(each))


def test_a_jacobian_maps_only_the_cotangents(backend):
    (x, h), cotangents = random_arguments("gru"), normal(N, B, T, H)
    got, want = (
        mx.vmap(lambda row, layer=layer: mx.vjp(layer, [x, h], [row])[1])(cotangents)
        for layer in twins("gru", backend)[::-1]
    )
    assert_trees_close(got, want)


def test_mapping_over_no_elements(backend):
    def gru(x, Wh):
        return mm.gru(x, normal(3 * H, I), Wh, backend=backend)

    x, Wh = normal(T, I), normal(3 * H, H)
    assert mx.vmap(partial(gru, x))(normal(0, *Wh.shape)).shape == (0, T, H)
    assert mx.vmap(mx.grad(lambda x: gru(x, Wh).sum()))(normal(0, T, I)).shape == (0, T, I)


def test_a_mapped_batch_takes_the_launches_of_one_call(gpu_backend):
    layer = mm.LSTM(I, H, backend=gpu_backend)
    with mr.profile() as profile:
        mx.vmap(layer)(normal(7, B, T, I))
    assert profile.launches == (2 if gpu_backend == "emulator" else 4)  # a real trace has two too


def test_the_cpu_leaves_a_trace_to_mlxs_operations():
    theirs, ours = twins("gru", "cpu")
    arguments = random_arguments("gru")
    with mr.profile() as profile:
        mx.export_function(lambda node: None, ours, *arguments)
        got = mx.vmap(lambda *a: as_tuple(ours(*a)))(*arguments)
    assert profile.launches == 0
    assert_trees_close(got, theirs(*arguments))


def test_an_inner_gradient_does_not_cut_the_outer_ones_graph(backend):
    """As in meta-learning. A plain `mx.eval` after the inner one would make terms zero."""
    x = normal(B, T, I)

    def outer_gradients(layer):
        def inner(x):
            return loss_of(layer(mx.cos(x)))

        def after_a_step(x):
            return inner(x - mx.grad(inner)(x))

        def after_another_gradient(x):
            mx.grad(lambda w: (w * x).sum())(x)
            return inner(2 * x)

        return mx.grad(after_a_step)(x), mx.grad(after_another_gradient)(x)

    theirs, ours = twins("gru", backend)
    assert_trees_close(outer_gradients(ours), outer_gradients(theirs))


def test_every_transform_is_noticed():
    def noting(x):
        seen.append(is_transforming())
        return -x

    for _ in range(2):
        seen, x = [], normal(1)
        for transform in mx.grad, mx.vmap, mx.compile:
            transform(lambda x: noting(x).sum())(x)
        mx.jvp(noting, [x], [x])
        noting(x)
    assert seen == [True] * 4 + [False]


def test_tiny_gradients_keep_their_accuracy(backend):
    theirs, ours = twins("lstm", backend)
    x, h, c = random_arguments("lstm")
    tiny = mx.grad(lambda p: 2.0**-40 * loss_of(pure(ours)(p, x, h, c)))(ours.parameters())
    assert_trees_close(
        tree_map(lambda g: g * 2.0**40, tiny), with_gradients(theirs, [x, h, c])[1][0]
    )
