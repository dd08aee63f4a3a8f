"""Every way that the CPU can run a layer gives the reference's results."""

import itertools

import numpy as np
import pytest

import metalrnn as mr
from metalrnn.backend import cells, programs, registry, selfcheck
from metalrnn.backend.cpu import choice, machine, planner
from metalrnn.backend.cpu.job_layout import job_layout
from metalrnn.backend.preference import preferring
from metalrnn.backend.spec import LayerSpec, NetworkSpec
from metalrnn.backend.weight_types import NARROW, WeightType
from metalrnn.refimpl.tuned.vector.code import target_for
from tests.support import (
    assert_all_close,
    assert_close,
    assert_same_bits,
    check_against_reference,
    random_case,
    reference,
    run,
)

KINDS = {
    "lstm": lambda **options: mr.LSTM(19, 37, **options),
    "projected": lambda **options: mr.LSTM(19, 70, proj_size=67, bias=False, **options),
    "gru": lambda **options: mr.GRU(19, 37, **options),
    "tanh": lambda **options: mr.RNN(19, 37, **options),
    "relu": lambda **options: mr.RNN(19, 37, nonlinearity="relu", **options),
}


def make(kind, **options):
    return KINDS[kind](bidirectional=True, device="cpu", seed=0, **options)


def ragged(rng, T, B):
    return {"lengths": rng.integers(0, T + 1, B), "resets": rng.random((T, B)) < 0.2}


def both_passes(way):
    cells_and_passes = itertools.product(cells.BY_NAME.values(), (False, True))
    return [choice.kernel_name(*item, *way) for item in cells_and_passes]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", choice.ways(), ids="-".join)
def test_each_kernel_is_right_on_spoiled_scratch(way, kind, dtype, rng):
    module = make(kind, dtype=dtype)
    with preferring(*both_passes(way)), mr.profile() as profile:
        for steps in {}, ragged(rng, 8, 11):
            check_against_reference(module, 8, 11, **steps)
    launched = {name for _, name in profile.kernels} & set(planner.kernels())
    assert len(launched) == 2 and launched <= set(both_passes(way))


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
@pytest.mark.parametrize(
    ("T", "B", "I", "H"),
    [(40, 1, 300, 130), (9, 50, 7, 33), (5, 29, 210, 260), (2, 203, 64, 16), (3, 701, 5, 18)],
)
def test_sizes_past_a_chunk_and_a_depth_block_on_any_thread_count(T, B, I, H, threads, many_cores):
    mr.set_num_threads(threads)
    check_against_reference(mr.LSTM(I, H, device="cpu", seed=0), T, B)


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("kind", KINDS)
def test_a_long_row_among_short_ones_fills_chunks_with_many_steps(kind, threads, many_cores, rng):
    mr.set_num_threads(threads)
    T, B = 450, 23
    lengths = rng.permutation([300, 41, 40, 0, *rng.integers(1, 12, B - 4)])
    check_against_reference(make(kind), T, B, lengths=lengths, resets=rng.random((T, B)) < 0.05)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize(
    "spec",
    [
        LayerSpec(cells.LSTM, 150, 67, 0, 1, True, np.dtype("f4")),
        LayerSpec(cells.LSTM, 128, 130, 64, 2, False, np.dtype("f4")),
        LayerSpec(cells.GRU, 7, 100, 0, 2, True, np.dtype("f8")),
    ],
    ids=["lstm", "projected", "gru"],
)
def test_a_call_of_one_chunk_on_weights_that_were_not_packed(spec, threads, many_cores):
    """It packs W_ih piecemeal, and writes most of the weights' gradients in place."""
    mr.set_num_threads(threads)
    assert selfcheck.layer_failure(registry.get("cpu"), spec, T=50, B=3) is None


@pytest.fixture(params=["+sse2", "+sse2,+avx", "+avx512f", "+neon"])
def width(request, monkeypatch):
    """The vectors and tiles of each kind of CPU."""
    monkeypatch.setattr(machine, "target", lambda size: target_for(request.param, size))
    for clear in job_layout.cache_clear, programs.forget:
        clear()
        request.addfinalizer(clear)


def test_every_vector_width_is_right(width, rng):
    for kind, method in itertools.product(KINDS, ("packed", "in_place")):
        with preferring(*both_passes((method, "units"))):
            check_against_reference(make(kind), 8, 11, **ragged(rng, 8, 11))


@pytest.mark.parametrize("width", ["+neon"], indirect=True)
@pytest.mark.parametrize("kind", NARROW, ids=lambda kind: kind.name)
def test_narrow_weights_are_right_in_every_way_with_neons_tiles(width, kind):
    """Half-precision modules have their biases and projection narrow too, and pack in each call."""
    other = WeightType.WIDE if kind is WeightType.INT8 else kind
    for way, (P, B) in itertools.product(choice.ways(), [(0, 1), (0, 8), (21, 2)]):
        spec = LayerSpec(cells.LSTM, 19, 37, P, 2, True, np.dtype("float32"), kind, other)
        with preferring(choice.kernel_name(cells.LSTM, False, *way)):
            assert selfcheck.layer_failure(registry.get("cpu"), spec, T=6, B=B) is None


@pytest.mark.parametrize("B", [1, 2, 3, 7])
def test_a_product_longer_than_a_block_and_no_whole_number_of_turns(B, rng):
    module = mr.LSTM(1571, 19, device="cpu")
    check_against_reference(module, 5, B, **ragged(rng, 5, B))


@pytest.mark.parametrize("T", [1, 2, 3])
def test_a_stream_gives_the_same_bits_in_every_call(T, rng):
    lstm, x = mr.LSTM(5, 19, device="cpu"), rng.standard_normal((T, 4, 5), np.float32)
    state = tuple(rng.standard_normal((2, 1, 4, 19), np.float32))
    first, *later = (lstm(x, state)[0] for _ in range(4))
    assert all(np.array_equal(y, first) for y in later)


def test_saved_activations_serve_a_backward_pass_that_is_split_otherwise(rng):
    module = make("lstm")
    case = random_case(module, 8, 11) | ragged(rng, 8, 11)
    with preferring("lstm_forward_in_place_rows", "lstm_backward_packed_units"):
        assert_all_close(run(module, **case), reference(module, **case))


@pytest.mark.parametrize("threads", [1, 2])
def test_weight_gradients_stay_accurate_when_every_step_adds_the_same(threads):
    """Equal terms round the same way each time, so the errors of a plain sum would pile up."""
    mr.set_num_threads(threads)
    T, B = 40_000, 16
    constant = {"x": np.full((T, B, 1), 0.7, "f4"), "grad_y": np.full((T, B, 2), 0.3, "f4")}
    module = mr.LSTM(1, 2, device="cpu", seed=0)
    assert_all_close(run(module, **constant), reference(module, **constant))


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-6), ("float64", 1e-14)])
def test_activations_keep_their_relative_accuracy(dtype, error):
    x = np.geomspace(1e-12, 35, 2000).astype(dtype)
    x = np.concatenate([x, -x]).reshape(1, -1, 1)
    lstm = mr.LSTM(1, 1, bias=False, device="cpu", dtype=dtype)

    def cell_state(weight_ih, c0):
        lstm.load_state_dict({"weight_ih_l0": np.c_[weight_ih], "weight_hh_l0": np.zeros((4, 1))})
        return lstm(x, (np.zeros_like(x), np.full_like(x, c0)))[1][1]

    exact = x.astype(np.float64)
    np.testing.assert_allclose(2 * cell_state([0.0, 0, 1, 0], 0), np.tanh(exact), rtol=error)
    np.testing.assert_allclose(cell_state([0.0, 1, 0, 0], 1), 1 / (1 + np.exp(-exact)), 2 * error)


def test_decayed_gradients_end_at_zero_and_not_among_the_denormals():
    module = mr.LSTM(3, 20, device="cpu", seed=0)
    y, (h, _), tape = module.forward(random_case(module, 400, 2)["x"])
    grad_x = module.backward(tape, grad_h=np.ones_like(h)).x
    assert grad_x[-1].all() and not grad_x[0].any()
    assert (abs(grad_x[grad_x != 0]) >= np.finfo("f4").tiny).all()


@pytest.mark.parametrize("way", choice.ways(), ids="-".join)
def test_a_nan_reaches_no_other_row(way):
    module = make("projected")
    case = random_case(module, 8, 11)
    with preferring(*both_passes(way)):
        clean = run(module, **case)
        case["x"][3, 4, 5] = np.nan
        spoiled = run(module, **case)
    by_row = ["y", "h", "c", "grad x", "grad h0", "grad c0"]
    assert all(np.isnan(spoiled[name][:, 4]).any() for name in by_row)
    assert_same_bits(*({n: np.delete(r[n], 4, axis=1) for n in by_row} for r in (spoiled, clean)))


@pytest.mark.parametrize("T", [1, 20])
def test_a_program_reads_its_weights_afresh(T, rng):
    spec = NetworkSpec(LayerSpec(cells.GRU, 3, 5, 0, 1, False, np.dtype("f8")))
    weights = {name: rng.normal(size=shape) for name, shape in spec.weight_shapes().items()}
    x = rng.normal(size=(T, 2, 3))
    x.flags.writeable = False
    for _ in range(3):
        weights["weight_ih_l0"] *= -2
        inputs = [x, *[None] * 5, *weights.values()]
        y, _ = programs.run(registry.get("cpu"), spec, "inference", "TBF", inputs)
        assert_close(y, mr.refimpl.gru_forward(weights, x)[0], "float64")


def test_a_single_row_of_an_rnn_takes_the_recurrent_weights_for_two_steps(width, rng):
    module = mr.RNN(7, 301, device="cpu", seed=0)
    spec = LayerSpec(cells.RNN_TANH, 7, 301, 0, 1, True, np.dtype("f4"))
    assert choice.choose(choice.Problem(spec, 64, 1, True), 1, 2, frozenset()).pairing
    mr.set_num_threads(1)
    check_against_reference(module, 41, 1, lengths=[38], resets=rng.random((41, 1)) < 0.1)


@pytest.mark.parametrize("cell", [mr.LSTM, mr.GRU, mr.RNN])
def test_short_calls_of_one_shape_take_nothing_from_each_other(cell, rng):
    module = cell(5, 9, device="cpu", seed=0)
    steps = ragged(rng, 2, 3)
    for changes in [{}, {"resets": steps["resets"]}, {"h0": None, "c0": None}, steps, {}, {}] * 2:
        check_against_reference(module, 2, 3, x=rng.normal(size=(2, 3, 5)), **changes)


def test_few_tokens_read_the_weights_where_they_are():
    spec = LayerSpec(cells.LSTM, 32, 48, 0, 1, True, np.dtype("f4"))
    with mr.profile() as profile:
        assert selfcheck.layer_failure(registry.get("cpu"), spec, T=1, B=2) is None
    assert {name for _, name in profile.kernels} == {
        "lstm_forward_in_place_serial",
        "lstm_backward_in_place_serial",
    }


@pytest.mark.parametrize("kind", [mr.LSTM, mr.GRU])
@pytest.mark.parametrize(("threads", "dtype"), [(1, "float64"), (2, "float32")])
def test_a_single_row_takes_the_recurrent_weights_for_two_steps(width, kind, threads, dtype, rng):
    mr.set_num_threads(threads)
    module = kind(7, 151, bidirectional=True, device="cpu", dtype=dtype, seed=0)
    spec = LayerSpec(cells.BY_NAME[kind.__name__.lower()], 7, 151, 0, 2, True, np.dtype(dtype))
    for T, backward in itertools.product((6, 512), (False, True)):
        call = choice.Problem(spec, T, 1, backward, prepacked=not backward)
        pairing = choice.choose(call, threads, 2, frozenset()).pairing
        assert (pairing is not None) == (T > 6 or not backward)
    for T, length in (5, 5), (40, 40), (41, 28), (42, 1), (40, 0), (301, 298):
        check_against_reference(module, T, 1, lengths=[length], resets=rng.random((T, 1)) < 0.1)


@pytest.mark.parametrize(("kind", "threads"), [(mr.LSTM, 2), (mr.GRU, 3), (mr.LSTM, 5)])
def test_threads_that_split_a_single_row_pair_its_steps(width, kind, threads, many_cores, rng):
    mr.set_num_threads(threads)
    module = kind(7, 523, device="cpu", seed=0)
    spec = LayerSpec(cells.BY_NAME[kind.__name__.lower()], 7, 523, 0, 1, True, np.dtype("f4"))
    for backward in False, True:
        call = choice.Problem(spec, 64, 1, backward)
        assert choice.choose(call, threads, 8, frozenset()).pairing.parts == threads
    for T, length in (40, 40), (41, 28), (42, 1):
        check_against_reference(module, T, 1, lengths=[length], resets=rng.random((T, 1)) < 0.1)


def test_paired_steps_give_the_same_bits_in_every_call(rng):
    mr.set_num_threads(1)
    lstm, x = mr.LSTM(5, 130, device="cpu"), rng.standard_normal((7, 1, 5), np.float32)
    first, *later = (lstm(x)[0] for _ in range(5))
    assert all(np.array_equal(y, first) for y in later)
