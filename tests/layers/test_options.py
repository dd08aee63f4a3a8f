"""Every option of `LSTM`, `GRU` and `RNN`, on every device, against the golden reference."""

import itertools
import pickle
from copy import deepcopy
from functools import partial

import numpy as np
import pytest

import metalrnn as mr
from tests.support import (
    KINDS,
    assert_all_close,
    assert_close,
    assert_same_bits,
    check_against_reference,
    random_case,
    reference,
    run,
    state_of,
    unaligned,
)

T, B, I, H = 6, 4, 5, 7


@pytest.fixture(params=KINDS)
def make(request):
    """Builds a module of each kind; by default with two bidirectional layers."""
    return partial(KINDS[request.param], I, H, num_layers=2, bidirectional=True, seed=1)


def test_every_combination_of_options(make, device):
    names = "bias", "batch_first", "bidirectional"
    for layers, *flags in itertools.product((1, 3), *[(False, True)] * 3):
        module = make(num_layers=layers, device=device, **dict(zip(names, flags, strict=True)))
        check_against_reference(module, T, B)


def test_float64_on_the_cpu(make, rng):
    module = make(dropout=0.3, device="cpu", dtype="float64")
    check_against_reference(module, T, B, lengths=[3, 6, 0, 1], resets=rng.random((T, B)) < 0.3)
    check_against_reference(make(device="auto", dtype="float64"), T, B)


def test_any_subset_of_gradients_and_states(make, device):
    module = make(device=device)
    names = [name for name in random_case(module, T, B) if name != "x"]
    grads = [name for name in names if name.startswith("grad")]
    for count in range(1, len(grads) + 1):
        for absent in itertools.combinations(grads, count):
            check_against_reference(module, T, B, **dict.fromkeys(absent))
    check_against_reference(module, T, B, **dict.fromkeys(set(names) - set(grads)))


@pytest.mark.parametrize("batch_first", [False, True])
def test_lengths_in_any_order_with_nan_in_the_padding(make, device, batch_first):
    module = make(batch_first=batch_first, device=device)
    case, lengths = random_case(module, T, B), np.array([2, 0, T, 1])
    padding = np.arange(T)[:, None] >= lengths
    padding = padding.T if batch_first else padding
    case["x"][padding] = case["grad_y"][padding] = np.nan
    got = check_against_reference(module, T, B, **case, lengths=lengths, resets=padding)
    assert not got["y"][padding].any() and not got["grad x"][padding].any()
    np.testing.assert_array_equal(got["h"][:, 1], case["h0"][:, 1])
    np.testing.assert_array_equal(got["grad h0"][:, 1], case["grad_h"][:, 1])


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("lengths", [None, [4, T, 0, 2]])
def test_resets_that_differ_at_each_step(make, device, batch_first, lengths, rng):
    resets = rng.random((T, B)) < 0.35
    resets[0], resets[-1] = [True, False, True, False], [False, True, True, False]
    module = make(batch_first=batch_first, device=device)
    resets = resets.T if batch_first else resets
    check_against_reference(module, T, B, resets=resets, lengths=lengths)


def is_relu(module):
    """As in torch, a ReLU passes its gradient on unchanged where its result is NaN."""
    return getattr(module, "nonlinearity", None) == "relu"


def test_not_even_nan_crosses_a_reset(make, device):
    module = make(device=device)
    case = random_case(module, T, B) | {"resets": np.zeros((T, B), bool)}
    case["resets"][[2, 4]] = True
    want = reference(module, **case)
    case["x"][[1, 4]] = np.nan
    got = run(module, **case)
    for name in ("y", "grad x"):
        assert_close(got[name][2:4], want[name][2:4], name=name)
    assert np.isnan(got["y"][[1, 4]]).all()
    assert np.isnan(got["grad x"][[1, 4]]).all() != is_relu(module)


def test_nan_stays_a_nan_and_stays_in_its_row(make, device):
    module = make(bidirectional=False, device=device)
    case = random_case(module, T, B)
    want = reference(module, **case)
    case["x"][2, 1, 3] = np.nan
    got = run(module, **case)
    assert np.isnan(got["y"][2:, 1]).all()
    assert np.isnan(got["grad x"][:, 1]).all() != is_relu(module)
    assert_close(got["y"][:2], want["y"][:2])
    for name in ("y", "h", "grad x", "grad h0"):
        assert_close(np.delete(got[name], 1, axis=1), np.delete(want[name], 1, axis=1), name=name)


@pytest.mark.parametrize("make", ["lstm", "projected", "gru", "tanh"], indirect=True)
def test_an_infinite_input_saturates_the_gates(make, device):
    module = make(device=device)
    case = random_case(module, T, B)
    case["x"][2, 1, 3], case["x"][4, 0, 0] = np.inf, -np.inf
    assert_close(run(module, **case)["y"], reference(module, **case)["y"])


@pytest.mark.parametrize("batch_first", [False, True])
def test_unbatched_input_is_a_batch_of_one(make, device, batch_first):
    module = make(batch_first=batch_first, device=device)
    case = random_case(module, T, 1)
    case["resets"] = (np.arange(T) == 2).reshape(case["x"].shape[:2])

    def unbatched(name, array):
        if "weight" in name or "bias" in name:
            return array
        is_sequence = name[-1] in "xy" or name == "resets"
        return array[0] if is_sequence and batch_first else array[:, 0]

    want = {name: unbatched(name, a) for name, a in reference(module, **case, lengths=[5]).items()}
    case = {name: unbatched(name, array) for name, array in case.items()}
    assert_all_close(run(module, **case, lengths=5), want)
    assert_all_close(run(module, **case, lengths=[5]), want)


@pytest.mark.parametrize("batch_first", [False, True])
def test_no_steps_give_an_empty_output_and_the_initial_state(make, device, batch_first):
    module = make(batch_first=batch_first, dropout=0.5, device=device)
    got, case = check_against_reference(module, 0, B), random_case(module, 0, B)
    assert got["y"].size == 0
    np.testing.assert_array_equal(got["h"], case["h0"])
    assert not check_against_reference(module, 0, B, h0=None, c0=None, grad_h=None)["h"].any()


def test_no_rows(make, device):
    for steps in (0, T):
        got = check_against_reference(make(device=device), steps, 0, lengths=[])
        assert got["y"].shape[:2] == (steps, 0) and not got["grad weight_hh_l1"].any()


def stepped(array):
    room = np.full([2 * n + 1 for n in array.shape], np.nan, array.dtype)
    view = room[(slice(1, None, 2),) * array.ndim]
    view[...] = array
    return view


DISGUISES = {
    "stepped": stepped,
    "unaligned": unaligned,
    "flipped": lambda a: np.flip(np.flip(a).copy()),
    "fortran": np.asfortranarray,
    "broadcast": lambda a: np.broadcast_to(a[:1, :, :1], a.shape),
    "float16": lambda a: a.astype(np.float16),
    "float64": lambda a: a.astype(np.float64),
    "big-endian": lambda a: a.astype(">f4"),
}


@pytest.mark.parametrize("disguise", DISGUISES)
def test_any_strides_and_float_width_and_inputs_are_not_written(make, device, disguise):
    module = make(device=device)
    case = {name: DISGUISES[disguise](a) for name, a in random_case(module, T, B).items()}
    before = deepcopy(case)
    check_against_reference(module, T, B, **case)
    assert_same_bits(case, before)


@pytest.mark.parametrize("probability", [0.2, 0.5, 1.0])
def test_dropout_draws_the_references_mask(make, device, probability):
    module = make(num_layers=3, dropout=probability, device=device)
    for seed in (0, 2**64 - 1, 2**40 + 7):
        check_against_reference(module, T, B, seed=seed, lengths=[T, 2, 5, 3])


def test_a_tape_belongs_to_its_call(make, device, rng):
    module = make(dropout=0.3, device=device)
    steps = {"lengths": np.array([3, T, 1, 4], np.int32), "resets": rng.random((T, B)) < 0.2}
    case = random_case(module, T, B) | steps
    want = reference(module, **case)
    grads = {name: case.pop(name) for name in list(case) if name.startswith("grad")}
    state = state_of(module, case["h0"], case.get("c0"))
    y, final, tape = module.forward(case["x"], state, **steps, seed=0)

    for array in (*case.values(), y, *final):
        array[...] = 1
    module.load_state_dict({name: 2 * w for name, w in module.state_dict().items()})
    check_against_reference(module, T + 1, B + 1)
    for _ in range(2):
        g = module.backward(tape, **grads)
        for name, got in {"x": g.x, "h0": g.h0, **g.weights}.items():
            assert_close(got, want[f"grad {name}"], name=name)
            got[...] = np.nan


def test_the_same_call_gives_the_same_bits(make, device):
    module = make(dropout=0.3, device=device)
    case = random_case(module, 9, 11)
    first = run(module, **case)
    run(module, **random_case(module, 12, 3, seed=1))
    assert_same_bits(run(module, **case), first)


def test_results_share_no_memory(make, device):
    module = make(device=device)
    for steps in (0, 1):
        case = random_case(module, steps, B)
        arrays = [*case.values(), *run(module, **case).values(), *run(module, **case).values()]
        assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2))


def test_pickles_and_copies_are_equal_modules(make, device):
    module = make(batch_first=True, dropout=0.3, device=device)
    case = random_case(module, T, B)
    want = run(module, **case)
    for twin in (pickle.loads(pickle.dumps(module)), deepcopy(module)):
        assert repr(twin) == repr(module)
        assert_same_bits(run(twin, **case), want)


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 1), (3, 17, 33, 9), (2, 3, 130, 65), (3, 2, 5, 257), (70, 2, 3, 16)]
)
@pytest.mark.parametrize("kind", [mr.LSTM, mr.GRU])
def test_sizes_off_every_tile(kind, device, sizes):
    steps, rows, width, hidden = sizes
    check_against_reference(
        kind(width, hidden, bidirectional=True, device=device, seed=1), steps, rows
    )


def test_a_hidden_size_past_any_threadgroup(device):
    check_against_reference(mr.LSTM(3, 1153, device=device, seed=1), 2, 1)


def test_a_stream_of_single_steps_is_the_whole_call(make, device):
    module = make(bidirectional=False, device=device)
    case = random_case(module, T, B)
    state, outputs = state_of(module, case["h0"], case.get("c0")), []
    for t in range(T):
        y, state = module(case["x"][t : t + 1], state)
        outputs.append(y)
    assert_close(np.concatenate(outputs), reference(module, **case)["y"])


def test_a_repeated_call_sees_whatever_changed(device):
    module = mr.GRU(I, H, device=device, seed=1)
    x, h0 = (random_case(module, T, B)[name] for name in ("x", "h0"))
    changes = [{}, {"h0": None}, {"x": x.astype(np.float64)}, {"x": unaligned(x)}, {"x": x[1:]}]
    for change in [*changes, {"lengths": [1, 2, 3, 4]}, {"resets": x[..., 0] > 0}]:
        module(x, h0)
        module.load_state_dict({name: -w for name, w in module.state_dict().items()})
        call = {"x": x, "h0": h0, "lengths": None, "resets": None} | change
        assert_close(module(*call.values())[0], reference(module, **call)["y"])
    with pytest.raises(ValueError, match="h0 must have shape"):
        module(x, h0[:, :1])
