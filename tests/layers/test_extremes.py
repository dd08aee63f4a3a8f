"""Huge inputs, tiny gradients, and arrays that mean more than their values."""

import numpy as np
import pytest

import metalrnn as mr
from tests.support import (
    KINDS,
    assert_all_close,
    check_against_reference,
    random_case,
    reference,
    run,
)

T, B, I, H = 10, 4, 5, 16


@pytest.mark.parametrize("kind", ["lstm", "projected", "gru", "tanh"])
@pytest.mark.parametrize("huge", [1e20, -1e20, 9.97e36])
def test_a_huge_input_saturates_the_gates_and_adds_nothing_to_their_gradients(kind, huge, device):
    module = KINDS[kind](I, H, device=device, seed=0)
    x = random_case(module, T, B)["x"]
    x[3, 1, 2] = huge
    check_against_reference(module, T, B, x=x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_gate_keeps_its_relative_accuracy_until_it_is_exactly_0(dtype, device):
    device, last = (device, 87) if dtype == "float32" else ("cpu", 708)
    lstm = mr.LSTM(1, 1, bias=False, device=device, dtype=dtype)
    lstm.load_state_dict({"weight_ih_l0": np.c_[[0.0, 1, 0, 0]], "weight_hh_l0": np.zeros((4, 1))})
    x = np.array([*np.linspace(-last, -20, 300), -last - 3, -1e30, 45, 1e30], dtype)[None, :, None]
    _, (_, c) = lstm(x, (np.zeros_like(x), np.full_like(x, 2.0**120)))
    forget_gate = c.ravel().astype(float) / 2.0**120
    want = 1 / (1 + np.exp(-x.ravel()[:-4].astype(float)))
    np.testing.assert_allclose(forget_gate[:-4], want, rtol=2e-5 if dtype == "float32" else 1e-11)
    assert forget_gate[-4:].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("kind", KINDS)
def test_tiny_incoming_gradients_scale_every_gradient(kind, device):
    module = KINDS[kind](I, H, num_layers=2, device=device, seed=0)
    case, scale = random_case(module, T, B), np.float32(2.0**-40)
    got = run(module, **{n: a * scale if n.startswith("grad") else a for n, a in case.items()})
    got = {name: a / scale if name.startswith("grad") else a for name, a in got.items()}
    assert_all_close(got, reference(module, **case))


@pytest.mark.parametrize("name", ["x", "h0", "lengths", "resets", "grad_y"])
@pytest.mark.parametrize("form", [np.ma.array, list])
def test_masked_elements_are_refused(name, form):
    gru = mr.GRU(I, H, device="cpu", seed=0)
    case = random_case(gru, T, B) | {"lengths": np.full(B, 7), "resets": np.zeros((T, B), bool)}
    masked = np.ma.array(case[name], mask=False)
    assert_all_close(run(gru, **case | {name: form(masked)}), reference(gru, **case))
    masked[(-1,) * masked.ndim] = np.ma.masked
    with pytest.raises(ValueError, match=f"^{name} must have no masked elements, got 1: fill"):
        run(gru, **case | {name: form(masked)})


@pytest.mark.parametrize(
    "use",
    [
        lambda a: mr.asarray(a, "cpu"),
        mr.from_dlpack,
        lambda a: mr.ones((3, 4), device="cpu") + a,
        lambda a: mr.ones((3, 4), "float64", "cpu") * list(a),
        lambda a: mr.ones(5, device="cpu")[a.astype(int)],
        lambda a: mr.lstm_gates(a, np.ones((3, 1))),
        lambda a: mr.RNN.from_state_dict({"weight_ih": a, "weight_hh": np.ones((3, 3))}),
    ],
)
def test_every_other_way_in_refuses_them_too(use):
    with pytest.raises(ValueError, match="no masked elements"):
        use(np.ma.array(np.ones((3, 4)), mask=np.eye(3, 4)))


def test_an_mlx_array_is_read_with_a_warning_that_no_gradient_flows():
    import mlx.core as mx

    lstm = mr.LSTM(I, H, device="cpu", seed=0)
    x, outputs = random_case(lstm, T, B)["x"], []

    def loss(x):
        outputs.append(lstm(x)[0])
        return mx.array(outputs[0]).sum()

    with pytest.warns(UserWarning, match="x is an array of mlx.*no gradient flows") as caught:
        mx.grad(loss)(mx.array(x))
    assert caught[0].filename == __file__
    np.testing.assert_array_equal(outputs[0], lstm(x)[0])
