"""`mr.LSTM`, `mr.GRU` and the gates, with tensors in and out."""

import numpy as np
import pytest

import metalrnn as mr
from metalrnn import refimpl
from tests.support import assert_all_close, assert_close, random_case, reference, run
from tests.tensors.support import assert_equal, bounded, disguised, new_dim

T, B = 5, 3


def make(cell, device, **options):
    return cell(2, 4, num_layers=2, bidirectional=True, device=device, seed=0, **options)


def read(results):
    assert all(isinstance(result, mr.Tensor) for result in results.values())
    return {name: np.asarray(result) for name, result in results.items()}


def with_dims(case, steps, rows, device, batch_first=False):
    """A case as tensors. `steps` and `rows` give each argument its `Dim`, or None."""
    tensors = {}
    for name, array in case.items():
        if name in ("x", "grad_y", "resets"):
            dims = {int(batch_first): steps(), int(not batch_first): rows()}
        else:
            dims = {0 if name == "lengths" else 1: rows()}
        dims = {axis: dim for axis, dim in dims.items() if dim is not None}
        tensors[name] = bounded(array, dims, device)
    return tensors


@pytest.mark.parametrize("cell", [mr.LSTM, mr.GRU])
@pytest.mark.parametrize("batch_first", [False, True])
def test_any_views_go_in_and_tensors_come_out_without_a_readback(device, rng, cell, batch_first):
    module = make(cell, device, batch_first=batch_first, dropout=0.3)
    case = random_case(module, T, B)
    case |= {"lengths": np.array([2, 5, 0]), "resets": rng.random(case["x"].shape[:2]) < 0.3}
    tensors = {name: disguised(rng, array, device) for name, array in case.items()}
    with mr.profile() as counts:
        got = run(module, **tensors)
    assert counts.readbacks == 0
    assert {result.device for result in got.values()} == {device}
    assert_all_close(read(got), reference(module, **case))


@pytest.mark.parametrize("cell, batch_first", [(mr.LSTM, False), (mr.LSTM, True), (mr.GRU, False)])
@pytest.mark.parametrize("axes", ["time", "batch", "time and batch"])
@pytest.mark.parametrize("with_lengths", [False, True])
def test_a_dim_may_be_the_time_or_the_batch(device, rng, cell, batch_first, axes, with_lengths):
    module = make(cell, device, batch_first=batch_first, dropout=0.3)
    case = random_case(module, T, B)
    if with_lengths:
        case |= {"lengths": np.array([2, 5, 0]), "resets": rng.random(case["x"].shape[:2]) < 0.3}
    steps = new_dim(T, 7, device) if "time" in axes else None
    rows = new_dim(B, 6, device) if "batch" in axes else None
    tensors = with_dims(case, lambda: steps, lambda: rows, device, batch_first)
    with mr.profile() as counts:
        got = run(module, **tensors)
        assert got["y"].shape[:2] == got["grad x"].shape[:2] == tensors["x"].shape[:2]
        assert got["h"].shape == got["grad h0"].shape == tensors["h0"].shape
    assert counts.readbacks == 0
    assert_all_close(read(got), reference(module, **case))


@pytest.mark.parametrize("real", [(0, B), (T, 0)])
def test_a_real_size_of_zero_acts_as_empty_input(device, real):
    module = make(mr.LSTM, device)
    case = random_case(module, *real)
    steps, rows = new_dim(real[0], 7, device), new_dim(real[1], 6, device)
    got = run(module, **with_dims(case, lambda: steps, lambda: rows, device))
    assert_all_close(read(got), reference(module, **case))


def test_arguments_may_have_equal_sizes_of_other_bounds(device, rng):
    module = make(mr.LSTM, device)
    case = random_case(module, T, B) | {"lengths": np.array([2, 5, 1])}
    case["resets"] = rng.random((T, B)) < 0.3
    want = reference(module, **case)

    def any_size(real):
        return lambda: new_dim(real, real + n, device) if (n := int(rng.integers(4))) else None

    for on_host in case:
        tensors = with_dims(case, any_size(T), any_size(B), device) | {on_host: case[on_host]}
        assert_all_close(read(run(module, **tensors)), want)


def test_a_gradient_with_another_real_size_is_refused(device):
    module = make(mr.GRU, device)
    y, _, tape = module.forward(mr.ones((T, new_dim(3, 6, device), 2), device=device))
    with pytest.raises(ValueError, match=r"grad_y .*\(5, 3, 8\).*\(5, 2, 8\)"):
        module.backward(tape, mr.ones((T, new_dim(2, 6, device), 8), device=device))


def test_unbatched_input_of_another_float_type(device, rng):
    module = make(mr.LSTM, device)
    x = rng.standard_normal((T, 2)).astype(np.float16)
    y, (h, _) = module(
        bounded(x, {0: new_dim(T, 7, device)}, device), lengths=mr.asarray(4, device)
    )
    want, (want_h, _) = module(x, lengths=4)
    assert y.dtype == np.float32
    assert_close(np.asarray(y), want)
    assert_close(np.asarray(h), want_h)


def test_a_tape_survives_writes_to_the_calls_tensors(device, rng):
    module = make(mr.LSTM, device)
    case = random_case(module, T, B) | {"lengths": np.array([2, 5, 3], np.int32)}
    case["resets"] = rng.random((T, B)) < 0.3
    t = {name: mr.asarray(array, device) for name, array in case.items()}
    y, state, tape = module.forward(t["x"], (t["h0"], t["c0"]), t["lengths"], t["resets"])
    for tensor in (y, *state, t["x"], t["h0"], t["c0"], t["lengths"], t["resets"]):
        tensor[...] = 1
    gradients = module.backward(tape, t["grad_y"], t["grad_h"], t["grad_c"])
    want = reference(module, **case)
    assert_close(np.asarray(gradients.x), want["grad x"])
    for name, gradient in gradients.weights.items():
        assert_close(np.asarray(gradient), want[f"grad {name}"])


@pytest.mark.parametrize("bad", [-1, 6, 2**32 + 1])
def test_a_bad_length_on_the_device_raises_by_the_next_read(device, bad):
    module = make(mr.GRU, device)
    for steps in (T, new_dim(T, 7, device)):
        x = mr.ones((steps, 2, 2), device=device)
        with pytest.raises(ValueError, match=f"lengths .*5.* got {bad}"):
            np.asarray(module(x, lengths=mr.asarray([2, bad], device))[0])


def test_tensors_of_two_devices_do_not_mix(gpu):
    here, there = mr.zeros((T, B, 2), device=gpu), mr.zeros((4, B, 4), device="cpu")
    with pytest.raises(ValueError, match=f"x on '{gpu}', h0 on 'cpu'"):
        make(mr.GRU, gpu)(here, there)
    with pytest.raises(ValueError, match=f"'cpu'.*'{gpu}'"):
        make(mr.GRU, "cpu")(here)


def test_the_gates_take_bounded_views(device, rng):
    arrays = [rng.standard_normal((2, B, width), np.float32) for width in (16, 4, 4, 4)]
    n = new_dim(B, 5, device)
    tensors = [bounded(array, {1: n}, device) for array in arrays[:2]]
    tensors += [disguised(rng, arrays[2], device), arrays[3]]
    got = *mr.lstm_gates(*tensors[:2]), *mr.lstm_gates_backward(*tensors)
    want = *refimpl.lstm_gates(*arrays[:2]), *refimpl.lstm_gates_backward(*arrays)
    for result, expected in zip(got, want, strict=True):
        assert result.shape[1] is n
        assert_close(np.asarray(result), expected)


def test_weights_load_from_tensors(device):
    module = make(mr.GRU, device)
    doubled = {name: mr.asarray(array, device) * 2 for name, array in module.state_dict().items()}
    module.load_state_dict(doubled)
    assert_equal(module.state_dict()["weight_hh_l1"], doubled["weight_hh_l1"])
