"""`weight_dtype`: a module gives the reference's results on the rounded weights that it reports."""

import copy
import pickle
import re

import numpy as np
import pytest

import metalrnn as mr
from metalrnn.backend import cells, programs
from metalrnn.backend.cpu import choice, machine
from metalrnn.backend.cpu.job_layout import job_layout
from metalrnn.backend.gpu.rnn import loops
from metalrnn.backend.preference import SHORT_LAUNCHES, preferring
from tests.support import (
    KINDS,
    assert_all_close,
    assert_same_bits,
    random_case,
    reference,
    state_of,
)

each_type = pytest.mark.parametrize("weight_dtype", ["float16", "int8"])


def uneven(module):
    """Gives each row a size of its own, so that no scale can stand in for another."""
    rng = np.random.default_rng(2)
    weights = module.state_dict()
    module.load_state_dict({n: (w.T * rng.uniform(0.2, 2, len(w))).T for n, w in weights.items()})
    return module


def check(module, T, B, **overrides):
    case = random_case(module, T, B) | overrides
    state = state_of(module, case["h0"], case.get("c0"))
    y, final = module(case["x"], state, case.get("lengths"), case.get("resets"))
    got = dict(zip("yhc", (y, *(final if isinstance(final, tuple) else [final])), strict=False))
    want = reference(module, **case)
    assert_all_close(got, {name: want[name] for name in got})
    assert y.dtype == np.float32
    return got


@each_type
@pytest.mark.parametrize("kind", KINDS)
def test_every_cell_takes_every_option(device, rng, kind, weight_dtype):
    options = {"num_layers": 2, "bidirectional": True, "batch_first": True}
    module = uneven(KINDS[kind](7, 21, **options, device=device, seed=1, weight_dtype=weight_dtype))
    check(module, 5, 3, lengths=np.array([5, 0, 3]), resets=rng.random((3, 5)) < 0.2)


@each_type
@pytest.mark.parametrize("way", choice.ways(), ids="-".join)
@pytest.mark.parametrize("kind", ["lstm", "projected", "gru"])
def test_every_way_on_the_cpu(kind, way, weight_dtype, spoiled_scratch):
    module = uneven(KINDS[kind](19, 53, device="cpu", seed=1, weight_dtype=weight_dtype))
    name = choice.kernel_name(cells.GRU if kind == "gru" else cells.LSTM, False, *way)
    with preferring(name), mr.profile() as used:
        for B in 1, 2, 9:
            check(module, 6, B)
    assert used.kernels["cpu", name] == 3


@pytest.mark.parametrize("shader", loops.shaders("forward", cells.LSTM), ids=lambda s: s.name)
def test_every_time_loop_however_it_is_cut(gpu, shader):
    H = dict(shader.macros).get("SIZE", 40) - 3
    for weight_dtype in "float16", "int8":
        module = mr.LSTM(8, H, bidirectional=True, device=gpu, seed=1, weight_dtype=weight_dtype)
        with preferring(shader.name), mr.profile() as used:
            whole = check(uneven(module), 3, 2)
        assert used.kernels[gpu, shader.name]
    with preferring(shader.name, SHORT_LAUNCHES):
        assert_same_bits(check(module, 3, 2), whole)


@each_type
def test_a_huge_input_does_not_overflow_before_it_is_scaled(device, weight_dtype):
    options = {"nonlinearity": "relu", "device": device, "weight_dtype": weight_dtype}
    module = mr.RNN(7, 21, seed=1, **options)
    case = random_case(module, 2, 3)
    for method in "packed", "in_place":
        with preferring(choice.kernel_name(cells.RNN_RELU, False, method, "serial")):
            check(module, 2, 3, **{name: case[name] * np.float32(1e37) for name in ("x", "h0")})


def check_every_float16(device):
    values = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32).reshape(-1, 248)
    weights = {"weight_ih_l0": values, "weight_hh_l0": np.zeros((128, 128))}
    options = {"nonlinearity": "relu", "device": device, "weight_dtype": "float16"}
    y, _ = mr.RNN.from_state_dict(weights, **options)(np.eye(248, dtype=np.float32)[None])
    np.testing.assert_array_equal(y[0], values.T)


def test_every_float16_is_read_exactly(device):
    check_every_float16(device)


def test_a_cpu_with_no_instruction_for_float16_reads_it_exactly(monkeypatch, request):
    monkeypatch.setattr(machine, "converts_float16", lambda: False)
    for clear in job_layout.cache_clear, programs.forget:
        clear()
        request.addfinalizer(clear)
    check_every_float16("cpu")
    check(mr.GRU(7, 21, device="cpu", weight_dtype="float16"), 5, 3)


def test_only_the_two_matrices_are_rounded():
    given = uneven(mr.LSTM(7, 21, proj_size=5, seed=1)).state_dict()
    halves, bytes_ = (
        mr.LSTM.from_state_dict(given, weight_dtype=t).state_dict() for t in (np.float16, "int8")
    )
    for name, weight in given.items():
        assert halves[name].dtype == bytes_[name].dtype == np.float32
        if not name.startswith(("weight_ih", "weight_hh")):
            assert_same_bits({0: halves[name], 1: bytes_[name]}, {0: weight, 1: weight})
            continue
        np.testing.assert_array_equal(halves[name], weight.astype(np.float16))
        step = np.abs(bytes_[name]).max(axis=1, keepdims=True) / 127
        np.testing.assert_allclose(bytes_[name] / step, np.rint(bytes_[name] / step), atol=1e-4)
        assert (np.abs(bytes_[name] - weight) <= 0.5001 * step).all()


@each_type
def test_a_copy_has_the_same_weights(weight_dtype):
    module = uneven(mr.GRU(7, 21, device="cpu", seed=1, weight_dtype=weight_dtype))
    weights = module.state_dict()
    weights["weight_hh_l0"][:3] *= np.float32([[0], [1e-36], [1e4]])
    module.load_state_dict(weights)
    reloaded = mr.GRU.from_state_dict(module.state_dict(), device="cpu", weight_dtype=weight_dtype)
    for other in pickle.loads(pickle.dumps(module)), copy.deepcopy(module), reloaded:
        assert other.weight_dtype == weight_dtype and repr(other) == repr(module)
        assert_same_bits(other.state_dict(), module.state_dict())
    assert f"weight_dtype='{weight_dtype}'" in repr(module)


@pytest.mark.parametrize(
    "weight_dtype, value", [("float16", -65520), ("int8", np.inf), ("int8", np.nan), ("int8", 1e31)]
)
def test_a_weight_that_does_not_fit_is_refused_by_name(weight_dtype, value):
    module = mr.LSTM(7, 21, num_layers=2, seed=1, weight_dtype=weight_dtype)
    before, weights = module.state_dict(), mr.LSTM(7, 21, num_layers=2, seed=2).state_dict()
    weights["weight_hh_l1"][3, 4] = value
    message = rf"'weight_hh_l1'.* weight_dtype='{weight_dtype}'.* got {re.escape(f'{value:g}')}$"
    with pytest.raises(ValueError, match=message):
        module.load_state_dict(weights)
    assert_same_bits(module.state_dict(), before)


@each_type
def test_the_largest_weight_that_is_taken_is_taken_again_once_rounded(weight_dtype):
    module, taken, refused = mr.RNN(1, 1, bias=False, weight_dtype=weight_dtype), 1.0, 1e38
    while refused > taken * (1 + 1e-7):
        value = (taken * refused) ** 0.5
        try:
            module.load_state_dict({"weight_ih_l0": [[value]], "weight_hh_l0": [[1.0]]})
            taken = value
        except ValueError:
            refused = value
    assert_same_bits(copy.copy(module).state_dict(), module.state_dict())


@pytest.mark.parametrize("kind", [mr.LSTM, mr.GRU])
def test_training_is_refused(kind):
    with pytest.raises(ValueError, match=r"forward\(\) needs weight_dtype=None, got .*'int8'"):
        kind(7, 21, weight_dtype="int8").forward(np.zeros((5, 3, 7), np.float32))


@pytest.mark.parametrize("value", ["bfloat16", "uint8", "float64", 8, True])
def test_another_type_is_refused(value):
    with pytest.raises(ValueError, match=f"weight_dtype must be .* got {value!r}"):
        mr.LSTM(7, 21, weight_dtype=value)


def test_narrow_weights_need_float32():
    with pytest.raises(
        ValueError, match="weight_dtype='int8' needs dtype='float32', got dtype='fl"
    ):
        mr.LSTM(7, 21, dtype="float64", weight_dtype="int8")
