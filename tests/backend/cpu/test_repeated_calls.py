"""A program serves many calls, and must serve only those that it was planned for."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import metalrnn as mr
from metalrnn.backend import programs
from metalrnn.backend.cpu import choice, threads
from metalrnn.backend.cpu.job_layout import job_layout
from metalrnn.backend.preference import preferring
from tests.backend.cpu.support import python
from tests.support import assert_close, random_case, reference, state_of, unaligned

T, B, I, H = 5, 3, 4, 6


def flat(results):
    y, state = results
    return [y, *state] if isinstance(state, tuple) else [y, state]


def checked(module, x, h0=None, c0=None, resets=None):
    got = flat(module(x, state_of(module, h0, c0), resets=resets))
    axes = {"y": 1 - module.batch_first, "h": 1, "c": 1}

    def batched(array, name):
        return array if array is None or np.ndim(x) == 3 else np.expand_dims(array, axes[name])

    want = reference(module, *map(batched, (x, h0, c0), axes), resets=batched(resets, "y"))
    for name, array in zip(axes, got, strict=False):
        assert_close(batched(array, name), want[name], module.dtype, name)
    return got


def inputs(module, T=T, B=B, seed=0):
    case = random_case(module, T, B, seed)
    return {name: case[name] for name in ("x", "h0", "c0") if name in case}


def scattered(array, rng):
    """Equal values with permuted, gapped and reversed strides, among NaNs."""
    order, steps = rng.permutation(array.ndim), rng.choice([1, 1, 2, -1], array.ndim)
    room = np.full([2 * array.shape[axis] + 1 for axis in order], np.nan, array.dtype)
    view = room.transpose(np.argsort(order))[tuple(slice(None, None, s) for s in steps)]
    view = view[tuple(slice(1, 1 + size) for size in array.shape)]
    view[...] = array
    return view


@pytest.mark.parametrize("seed", range(40))
def test_later_calls_give_the_bits_and_layouts_of_a_first(seed, many_cores):
    rng = np.random.default_rng(seed)
    T, B, I, H = (int(size) for size in rng.choice([1, 2, 3, 7, 20, 37, 70], 4, replace=False))
    options = {name: bool(rng.integers(2)) for name in ("bias", "batch_first", "bidirectional")}
    options |= {"num_layers": int(rng.integers(1, 4)), "dtype": rng.choice(["f4", "f8"])}
    kind = mr.GRU if seed % 3 == 0 else mr.LSTM
    options |= {"proj_size": H // 2} if seed % 3 == 1 else {}
    module = kind(I, H, device="cpu", seed=seed, **options)
    mr.set_num_threads(int(rng.integers(1, 5)))
    batch_axis, has_state = 1 - module.batch_first, rng.random() < 0.8

    def call(module, values):
        given = {n: a for n, a in inputs(module, T, B, values).items() if has_state or n == "x"}
        if seed % 5 < 2:
            given["resets"] = given["x"][..., 0] > 0.5
        if seed % 4 == 0:
            given = {n: a.take(0, 1 if n in ("h0", "c0") else batch_axis) for n, a in given.items()}
        layouts = np.random.default_rng(seed)
        given = {n: scattered(a, layouts) for n, a in given.items()}
        with mr.profile() as profile:
            return checked(module, **given), profile.kernels

    later = [call(module, values) for values in range(4)][2:]
    for values, (got, kernels) in enumerate(later, start=2):
        programs.forget()
        want, wanted_kernels = call(pickle.loads(pickle.dumps(module)), values)
        assert kernels == wanted_kernels
        for ours, theirs in zip(got, want, strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)
            assert ours.flags.c_contiguous == theirs.flags.c_contiguous and ours.flags.writeable


@pytest.mark.parametrize("name", ["x", "h0", "c0"])
@pytest.mark.parametrize(
    "change",
    [
        np.asfortranarray,
        lambda a: a[..., ::-1],
        lambda a: np.broadcast_to(a[:, :1], a.shape),
        unaligned,
        np.ma.masked_array,
        np.ndarray.tolist,
    ],
)
def test_an_argument_that_is_nearly_as_before(change, name):
    lstm = mr.LSTM(I, H, 2, device="cpu", seed=0)
    given = inputs(lstm)
    for _ in range(3):
        checked(lstm, **given)
    for _ in range(3):
        checked(lstm, **given | {name: change(given[name])})


@pytest.mark.parametrize("name", ["x", "h0", "c0"])
@pytest.mark.parametrize("dtype", [">f4", "f8", "f2"])
def test_other_floats_are_converted(dtype, name):
    lstm = mr.LSTM(I, H, 2, device="cpu", seed=0)
    for seed in range(6):
        given = inputs(lstm, seed=seed)
        checked(lstm, **given | ({name: given[name].astype(dtype)} if seed % 3 else {}))


def test_a_huge_array_of_other_floats_is_refused_before_it_is_converted():
    with pytest.raises(ValueError, match="x is too large"):
        mr.GRU(I, H, device="cpu")(np.broadcast_to(1.0, (2**31, 2**20, I)))


def test_calls_with_resets_and_without_take_turns():
    lstm = mr.LSTM(I, H, device="cpu", seed=0)
    for seed in range(4):
        given = inputs(lstm, seed=seed)
        checked(lstm, **given)
        checked(lstm, **given, resets=(resets := given["x"][..., 0] > 0))
    state = given["h0"], given["c0"]
    with pytest.raises(TypeError, match="^resets "):
        lstm(given["x"], state, resets=resets.view(np.uint8))
    with pytest.raises(ValueError, match="^resets "):
        lstm(given["x"], state, resets=resets[1:])


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda a: a.view(np.int32), TypeError),
        (lambda a: a[..., :-1], ValueError),
        (lambda a: a[..., None], ValueError),
        (lambda a: "text", TypeError),
    ],
)
def test_wrong_arguments_are_still_refused(change, error):
    gru = mr.GRU(I, H, device="cpu")
    x, h0 = inputs(gru).values()
    for _ in range(3):
        gru(x, h0)
    with pytest.raises(error, match="^x "):
        gru(change(x), h0)
    with pytest.raises(error, match="^h0 "):
        gru(x, change(h0))


def test_streams_of_several_shapes_take_turns():
    lstm = mr.LSTM(I, H, device="cpu", seed=0)
    for seed in range(5):
        checked(lstm, **inputs(lstm, 1, B, seed))
        checked(lstm, **inputs(lstm, 2, B, seed))
        checked(lstm, inputs(lstm, 2, B, seed)["x"])


def test_one_array_given_twice_and_then_two_with_types_of_their_own():
    lstm = mr.LSTM(I, H, device="cpu", seed=0)
    x, h0, c0 = pickle.loads(pickle.dumps(inputs(lstm))).values()
    for _ in range(2):
        lstm(x, (h0, h0))
    del x, h0, c0
    gc.collect()
    checked(lstm, **pickle.loads(pickle.dumps(inputs(lstm, seed=1))))


def test_a_call_follows_the_thread_count_the_preference_and_the_tuning(many_cores, monkeypatch):
    def kernels():
        with mr.profile() as profile:
            for _ in range(4):
                lstm(x)
        return {name for _, name in profile.kernels}

    lstm, x = mr.LSTM(256, 64, device="cpu"), np.ones((9, 32, 256), np.float32)
    mr.set_num_threads(2)
    assert kernels() == {"lstm_forward_packed_rows"}
    mr.set_num_threads(1)
    assert kernels() == {"lstm_forward_packed_serial"}
    with preferring("lstm_forward_in_place_units"):
        assert kernels() == {"lstm_forward_in_place_units"}
    assert kernels() == {"lstm_forward_packed_serial"}
    if ("blas", "serial") in choice.ways():
        tuned = {"large float32 products, forward": "blas"}
        monkeypatch.setattr(choice, "tuned", lambda: tuned)
        monkeypatch.setattr("metalrnn.backend.cpu.planner.job_layout", job_layout.__wrapped__)
        monkeypatch.setattr(programs, "_cache", type(programs._cache)())
        assert kernels() == {"lstm_forward_blas_serial"}


@pytest.mark.parametrize("shape", [(1, 1), (30, 2), (30, 32)])
def test_eight_threads_share_one_program(shape):
    mr.set_num_threads(2)
    lstm = mr.LSTM(24, 160, 2, device="cpu", seed=0)
    cases = [inputs(lstm, *shape, seed) for seed in range(8)]

    def call(case):
        return flat(lstm(case["x"], (case["h0"], case["c0"])))

    want = [*map(call, cases)]
    with ThreadPoolExecutor(8) as executor:
        for got, wanted in zip(executor.map(call, cases * 20), want * 20, strict=True):
            assert all(map(np.array_equal, got, wanted))


def test_a_repeat_compiles_nothing_that_the_first_call_did_not():
    program = """
        lstm, x = mr.LSTM(4, 6, device="cpu"), np.ones((5, 3, 4), np.float32)
        lstm(x)
        with mr.profile() as profile:
            lstm(x), lstm(x), lstm(x)
        print(profile.compiles, profile.launches)
    """
    assert python(program) == ["0", "3"]


def test_a_forked_child_runs_its_parents_program_on_threads_of_its_own():
    program = """
        import psutil
        mr.set_num_threads(2)
        lstm = mr.LSTM(24, 160, device="cpu")
        x = np.random.default_rng(0).standard_normal((30, 2, 24), np.float32)
        want, *_ = [lstm(x)[0] for _ in range(3)]
        if not os.fork():
            print(np.array_equal(lstm(x)[0], want), psutil.Process().num_threads(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert python(program) == ["True", str(min(2, threads.cores()))]
