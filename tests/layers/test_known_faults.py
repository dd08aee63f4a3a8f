"""Faults that other libraries shipped, each on the input that showed it."""

import numpy as np
import pytest

import metalrnn as mr
from tests.support import (
    assert_all_close,
    assert_close,
    check_against_reference,
    random_case,
    reference,
    run,
)


@pytest.fixture
def lstm(device):
    return lambda *sizes, **options: mr.LSTM(*sizes, **options, device=device, seed=2)


def test_batch_first_output_is_not_transposed(lstm):
    got = check_against_reference(lstm(64, 128, batch_first=True), T=4, B=2)
    assert got["y"].shape == (2, 4, 128)


def test_batch_first_classifier_trains_with_adam(lstm, rng):
    module, x = lstm(128, 32, batch_first=True), rng.standard_normal((64, 10, 128))
    target = x[:, -1, 0] > 0
    check_against_reference(module, T=10, B=64)
    weights = module.state_dict() | {"head": rng.standard_normal(32) / 6}
    moments, losses = dict.fromkeys(weights, (0, 0)), []
    for step in (1, 2, 3):
        module.load_state_dict({name: weights[name] for name in module.state_dict()})
        _, (h, _), tape = module.forward(x)
        p = 1 / (1 + np.exp(-h[0] @ weights["head"]))
        losses.append(-np.log(np.where(target, p, 1 - p)).mean())
        d_logit = (p - target) / len(x)
        grads = module.backward(tape, grad_h=np.outer(d_logit, weights["head"])[None]).weights
        for name, g in (grads | {"head": d_logit @ h[0]}).items():
            m, v = moments[name] = (
                0.9 * moments[name][0] + 0.1 * g,
                0.999 * moments[name][1] + 0.001 * g**2,
            )
            weights[name] -= 0.01 * m / (1 - 0.9**step) / (np.sqrt(v / (1 - 0.999**step)) + 1e-8)
    assert losses[0] > losses[1] > losses[2]


def test_bidirectional_with_dropout(lstm):
    module = lstm(5, 5, 2, dropout=0.5, bidirectional=True, batch_first=True)
    check_against_reference(module, T=4, B=1)


@pytest.mark.parametrize(("T", "B"), [(3, 5), (4, 4)])
def test_batch_first_input_gradient_is_transposed_back(lstm, T, B):
    assert check_against_reference(lstm(10, 20, batch_first=True), T, B)["grad x"].all()


def test_each_layer_gets_its_own_input_state_and_weight_gradients(lstm):
    got = check_against_reference(lstm(6, 6, 3), T=4, B=2)
    for name in ("grad h0", "grad c0", "grad bias_ih_l1", "grad bias_hh_l1"):
        assert got[name].all()


@pytest.mark.parametrize("absent", [["grad_y"], ["grad_h", "grad_c"], []])
def test_backward_from_the_states_the_output_or_both(lstm, absent):
    check_against_reference(lstm(3, 4, 2), T=5, B=2, **dict.fromkeys(absent))


def test_gradients_see_the_dropout_mask(lstm, rng):
    module = lstm(4, 4, 2, dropout=0.5)
    x, grad_y, nudge = rng.standard_normal((3, 3, 2, 4))
    slope = (module.backward(module.forward(x, seed=5)[2], grad_y).x * nudge).sum()
    above, below = (
        (module.forward(x + e * nudge, seed=5)[0] * grad_y).sum() for e in (0.01, -0.01)
    )
    assert (above - below) / 0.02 == pytest.approx(slope, abs=5e-5)
    without = module.backward(module.forward(x, training=False)[2], grad_y)
    assert abs((without.x * nudge).sum() - slope) > 1e-3


def test_each_training_call_draws_a_new_mask(lstm, rng):
    module, x = lstm(8, 8, 2, dropout=0.5), rng.standard_normal((5, 1, 8))
    assert len({module.forward(x)[0].tobytes() for _ in range(3)}) == 3


def test_dropout_is_off_in_inference_for_a_shape_met_in_training(lstm, rng):
    module, x = lstm(2, 4, 2, dropout=0.1, batch_first=True), rng.standard_normal((10, 5, 2))
    y, _, tape = module.forward(x[:3])
    module.backward(tape, y)
    assert_close(module(x[:3])[0], module(x)[0][:3])
    assert_close(module.forward(x[:3], training=False)[0], module(x)[0][:3])


def test_one_shape_without_biases_and_then_with_them(lstm):
    for bias in (False, True, False):
        module = lstm(3, 4, 2, bias=bias)
        before = module.state_dict()
        check_against_reference(module, T=5, B=2)
        assert_all_close(module.state_dict(), before)


@pytest.mark.parametrize("layers", [1, 2])
def test_bidirectional_with_two_rows_in_a_transposed_view(lstm, layers, rng):
    x = rng.standard_normal((4, 2, 5), np.float32)
    check_against_reference(lstm(5, 5, layers, bidirectional=True), 4, 2, x=x)
    module = lstm(5, 5, layers, bidirectional=True, batch_first=True)
    check_against_reference(module, 4, 2, x=x.swapaxes(0, 1))


def test_full_lengths_are_the_dense_call(lstm):
    module = lstm(2, 2)
    case = random_case(module, T=3, B=2)
    assert_all_close(run(module, **case, lengths=[3, 3]), reference(module, **case))


def test_backward_of_a_sum_is_backward_of_dense_ones(lstm):
    module = lstm(10, 20, batch_first=True)
    ones = np.broadcast_to(np.float32(1), (5, 3, 20))
    assert check_against_reference(module, T=3, B=5, grad_y=ones)["grad x"].all()


def test_projection_narrows_h_and_not_c(lstm):
    got = check_against_reference(lstm(3, 6, 2, proj_size=2, bidirectional=True), T=4, B=5)
    assert (got["h"].shape, got["c"].shape) == ((4, 5, 2), (4, 5, 6))


def test_one_state_expanded_over_the_layers(lstm, rng):
    h0, c0 = (np.broadcast_to(rng.standard_normal((2, 4), np.float32), (2, 2, 4)) for _ in "hc")
    check_against_reference(lstm(3, 4, 2), T=5, B=2, h0=h0, c0=c0)


def test_backward_works_outside_training(lstm):
    module = lstm(1, 1)
    case = random_case(module, T=1, B=1)
    tape = module.forward(case["x"], training=False)[2]
    want = reference(module, case["x"], grad_y=case["grad_y"])
    assert_close(module.backward(tape, case["grad_y"]).x, want["grad x"])


@pytest.mark.parametrize("size", [50, 120, -120, 1e4])
def test_huge_cell_states_and_gate_inputs(lstm, size):
    module = lstm(3, 4)
    check_against_reference(module, T=5, B=2, c0=np.full((1, 2, 4), size, np.float32))
    for gate in range(4):
        weights = lstm(3, 4).state_dict()
        weights["bias_ih_l0"][4 * gate : 4 * gate + 3] = size
        module.load_state_dict(weights)
        check_against_reference(module, T=5, B=2)


def test_a_cell_state_that_climbs_by_one_a_step(lstm):
    module = lstm(3, 4)
    module.load_state_dict(module.state_dict() | {"bias_hh_l0": np.full(16, 120.0)})
    assert check_against_reference(module, T=130, B=2)["c"].min() > 120


def test_gru_without_a_state_keeps_the_candidates_hidden_bias(device):
    module = mr.GRU(4, 3, device=device, seed=2)
    check_against_reference(module, T=3, B=1, h0=None)


def test_gru_without_biases_or_state_ignores_what_the_last_call_left(device):
    module = mr.GRU(5, 6, bias=False, device=device, seed=2)
    run(module, **{name: np.nan * a for name, a in random_case(module, T=4, B=3).items()})
    check_against_reference(module, T=4, B=3, h0=None)


def test_new_lengths_and_batch_sizes_compile_nothing(lstm):
    """There are a few kernels for each H, so once each has been met, no shape costs a compile."""
    module = lstm(161, 4)

    def sweep(shapes):
        with mr.profile() as p:
            for T, B in shapes:
                y, _, tape = module.forward(np.ones((T, B, 161), np.float32))
                module.backward(tape, y)
        return p

    assert sweep([(T, B) for T in (1, 2, 40, 200) for B in (1, 2, 9)]).launches > 0
    assert sweep([(T, 1 + T % 5) for T in range(3, 40)]).compiles == 0
