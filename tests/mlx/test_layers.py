"""Our layers give the results and gradients of `mlx.nn`'s."""

from functools import partial

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map

import metalrnn as mr
import metalrnn.mlx as mm
from metalrnn.backend import programs
from metalrnn.backend.cpu.memory import address_of
from metalrnn.backend.preference import preferring
from metalrnn.mlx._tracing import on_host
from tests.mlx.support import (
    KINDS,
    B,
    H,
    I,
    T,
    assert_trees_close,
    by_pieces,
    kernels,
    loss_of,
    normal,
    ragged,
    random_arguments,
    twins,
    with_gradients,
)
from tests.support import assert_close

DEVICES = {"cpu": "cpu", "emulator": "mlx-emulator", "gpu": "mlx"}


def check(theirs, ours, arguments):
    assert_trees_close(with_gradients(ours, arguments), with_gradients(theirs, arguments))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_results_and_gradients(backend, kind, training):
    theirs, ours = twins(kind, backend)
    with mr.profile() as profile:
        check(theirs, ours.train(training), random_arguments(kind))
    assert {device for device, _ in profile.kernels} == {DEVICES[backend]}


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize("batch", [(), (1,), (2, 3), (0,)], ids=str)
def test_any_batch_axes(backend, kind, batch):
    check(*twins(kind, backend), random_arguments(kind, batch))


@pytest.mark.parametrize("kind", ["lstm", "gru", "tanh"])
def test_no_bias_and_no_state(backend, kind):
    check(*twins(kind, backend, bias=False), random_arguments(kind)[:1])


def test_a_state_is_broadcast_and_either_may_be_absent(backend):
    theirs, ours = twins("lstm", backend)
    x, h, c = normal(2, B, T, I), normal(2, B, H), normal(H)
    check(theirs, ours, [x, h, c])
    assert_trees_close(ours(x, c, c), theirs(x, mx.broadcast_to(c, h.shape), c))
    check(theirs, ours, [x, h])
    assert_trees_close(ours(x, cell=c), theirs(x, cell=c))


@pytest.mark.parametrize("loop", ["resident", "spread"])
def test_arrays_of_under_eight_elements(gpu_backend, loop):
    with preferring(*kernels(loop)):
        check(*twins("lstm", gpu_backend, I=2, H=1), random_arguments("lstm", (1,), 1, 2, 1))


def test_strided_views_of_inputs_and_weights(backend):
    theirs, ours = twins("lstm", backend)
    for layer in theirs, ours:
        layer.Wh, layer.bias = mx.contiguous(theirs.Wh.T).T, mx.repeat(theirs.bias, 2)[1::2]
    x, h = normal(2 * T, B, I + 1)[::-2, :, 1:].swapaxes(0, 1), mx.broadcast_to(normal(H), (B, H))
    check(theirs, ours, [x, h, normal(H, B).T])


def padded_with_nan(x, lengths):
    return mx.where((mx.arange(x.shape[1]) < mx.array(lengths)[:, None])[..., None], x, mx.nan)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reverse", [False, True])
def test_lengths_resets_and_reverse(backend, kind, reverse):
    theirs, ours = twins(kind, backend)
    (x, *state), options = random_arguments(kind), ragged() | {"reverse": reverse}
    arguments = [padded_with_nan(x, options["lengths"]), *state]
    want = with_gradients(theirs, arguments, partial(by_pieces, theirs, **options))
    assert_trees_close(with_gradients(ours, arguments, partial(ours, **options)), want)


def test_an_empty_batch_with_every_option(backend):
    (theirs, ours), arguments = twins("lstm", backend), random_arguments("lstm", (0,))
    call = partial(ours, lengths=[], resets=np.zeros((0, T), bool), reverse=True)
    assert_trees_close(with_gradients(ours, arguments, call), with_gradients(theirs, arguments))


def test_reverse_with_resets_alone(backend):
    theirs, ours = twins("gru", backend)
    arguments, resets = random_arguments("gru"), ragged()["resets"]
    want = by_pieces(theirs, *arguments, lengths=[T] * B, resets=resets, reverse=True)
    assert_trees_close(ours(*arguments, resets=mx.array(resets), reverse=True), want)


def check_both_directions(kind, backend):
    both = mm.Bidirectional(
        *(KINDS[kind][0](I, H, bias) for bias in (True, False)), backend=backend
    )
    (x, *first), (_, *second) = random_arguments(kind), random_arguments(kind)
    arguments = [padded_with_nan(x, ragged()["lengths"]), *zip(first, second, strict=True)]

    def apart(x, *pairs):
        forward = by_pieces(both.forward, x, *(p[0] for p in pairs), **ragged())
        backward = by_pieces(both.backward, x, *(p[1] for p in pairs), **ragged(), reverse=True)
        return mx.concatenate([forward[0], backward[0]], -1)

    got = with_gradients(both, arguments, partial(both, **ragged()))
    assert_trees_close(got, with_gradients(both, arguments, apart))


@pytest.mark.parametrize("kind", KINDS)
def test_both_directions(backend, kind):
    check_both_directions(kind, backend)


def test_both_directions_take_the_launches_of_one_and_either_state_may_be_absent(backend):
    theirs, ours = twins("gru", backend)
    x, h = random_arguments("gru")
    with mr.profile() as one:
        forward = ours(x)
    with mr.profile() as two:
        got = mm.Bidirectional(ours, ours)(x, (None, h))
    assert two.launches == one.launches > 0
    assert_trees_close(got, mx.concatenate([forward, theirs(x[:, ::-1], h)[:, ::-1]], -1))


@pytest.mark.parametrize(
    ("loop", "kind"), [("spread", "lstm"), ("spread", "tanh"), ("tiled", "lstm")]
)
def test_the_other_time_loops(gpu_backend, loop, kind):
    theirs, ours = twins(kind, gpu_backend)
    arguments = random_arguments(kind)
    want = with_gradients(theirs, arguments, partial(by_pieces, theirs, **ragged()))
    with preferring(*kernels(loop)), mr.profile() as profile:
        assert_trees_close(with_gradients(ours, arguments, partial(ours, **ragged())), want)
        assert_trees_close(ours.eval()(*arguments, **ragged()), want[0])
        check_both_directions(kind, gpu_backend)
    assert sum(f"ward_{loop}[" in name for _, name in profile.kernels) == 2


def test_the_functions(backend):
    (lstm, _), (gru, _) = twins("lstm", None), twins("gru", None)
    x, h, c = random_arguments("lstm")

    def by_lstm(x, h, c):
        return mm.lstm(x, lstm.Wx, lstm.Wh, lstm.bias, h, c, backend=backend)

    def by_gru(x, h):
        return mm.gru(x, gru.Wx, gru.Wh, gru.b, gru.bhn, h, training=False, backend=backend)

    assert_trees_close(with_gradients(lstm, [x, h, c], by_lstm), with_gradients(lstm, [x, h, c]))
    for missing in None, "bhn":
        setattr(gru, missing or "unused", None)
        assert_trees_close(with_gradients(gru, [x, h], by_gru), with_gradients(gru, [x, h]))


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize(("dtype", "bits"), [(mx.float16, 11), (mx.bfloat16, 8)], ids=str)
def test_half_precision_is_float32_arithmetic_rounded_once(backend, kind, dtype, bits):
    theirs, ours = twins(kind, backend, I=8)
    ours.set_dtype(dtype)
    arguments = [array.astype(dtype) for array in random_arguments(kind, I=8)]
    widened = partial(tree_map, lambda array: array.astype(mx.float32))
    theirs.update(widened(ours.parameters()))

    def rounded(*arguments):  # so that the incoming gradients are rounded alike
        return tree_map(lambda result: result.astype(dtype), theirs(*arguments))

    got, want = with_gradients(ours, arguments), with_gradients(theirs, widened(arguments), rounded)
    assert {array.dtype for _, array in tree_flatten(got)} == {dtype}
    for (_, a), (_, b) in zip(*map(tree_flatten, widened([got, want])), strict=True):
        np.testing.assert_allclose(np.array(a), np.array(b), rtol=2.0 ** (1 - bits), atol=2e-5)


@pytest.mark.parametrize("dtype", [mx.float16, mx.int32], ids=str)
def test_types_are_promoted_as_in_mlx(backend, dtype):
    theirs, ours = twins("gru", backend)
    x = (2 * normal(B, T, I)).astype(dtype)
    assert_trees_close(ours(x), theirs(x))


def test_weights_of_mixed_types_and_strided_halves(backend):
    theirs, ours = twins("gru", backend)
    ours.Wx, ours.Wh = ours.Wx.astype(mx.float16), mx.contiguous(ours.Wh.T.astype(mx.float16)).T
    ours.b, arguments = ours.b.astype(mx.bfloat16), random_arguments("gru")
    theirs.update(tree_map(lambda weight: weight.astype(mx.float32), ours.parameters()))
    assert_trees_close(ours(*arguments), theirs(*arguments))


def test_float64_on_the_cpu():
    theirs, ours = twins("tanh", "cpu")
    with mx.stream(mx.cpu):
        arguments = [array.astype(mx.float64) for array in random_arguments("tanh")]
        got = ours(*arguments)
        weights = {name: np.array(w, np.float64) for name, w in theirs.parameters().items()}
    want, _ = mr.RNN.from_state_dict(weights, "", True, "cpu", dtype="float64")(
        np.array(arguments[0]), np.array(arguments[1])[None]
    )
    assert_close(np.array(got), want, "float64")


def test_another_nonlinearity_runs_in_plain_operations():
    theirs, ours = twins("tanh", None, nonlinearity=mx.sin)
    arguments, options = random_arguments("tanh"), ragged() | {"reverse": True}
    want = with_gradients(theirs, arguments, partial(by_pieces, theirs, **options))
    assert_trees_close(with_gradients(ours, arguments, partial(ours, **options)), want)


@pytest.mark.parametrize("kind", KINDS)
def test_parameters_start_as_mlxs_and_files_load_both_ways(kind, tmp_path):
    def made(make, seed):
        mx.random.seed(seed)
        return make(I, H)

    path = str(tmp_path / "weights.safetensors")
    for first, second in KINDS[kind], KINDS[kind][::-1]:
        saved = made(first, 1)
        saved.save_weights(path)
        assert_trees_close(made(second, 1).parameters(), saved.parameters())
        assert_trees_close(made(second, 2).load_weights(path).parameters(), saved.parameters())


def test_an_optimiser_takes_the_same_steps_and_frozen_weights_stay(backend):
    layers, x = twins("lstm", backend), normal(B, T, I)
    for layer in layers:
        layer.freeze(keys="Wx")
        optimiser = mlx.optimizers.SGD(0.05, momentum=0.9)
        step = nn.value_and_grad(layer, lambda x, layer=layer: loss_of(layer(x)))
        for _ in range(3):
            optimiser.update(layer, step(x)[1])
    assert_trees_close(*(layer.parameters() for layer in layers))


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16], ids=str)
def test_the_cpu_reads_mlxs_memory_in_place(monkeypatch, dtype):
    layer, x, seen, run = (
        mm.LSTM(I, H, backend="cpu"),
        normal(T, B, I).swapaxes(0, 1),
        [],
        programs.run,
    )
    monkeypatch.setattr(programs, "run", lambda *a: seen.extend(a[4]) or run(*a))
    layer.set_dtype(dtype)
    layer(x)
    addresses = {address_of(view) for view in seen if view is not None}
    assert {*map(address_of, on_host([x, layer.Wx, layer.Wh, layer.bias]))} <= addresses
