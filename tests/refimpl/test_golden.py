"""Pins the golden reference with two independent judges: float64 torch, and finite differences."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from metalrnn import refimpl
from metalrnn.refimpl.golden.functions import run_named
from tests.support import assert_close

T, B, I, H = 5, 3, 4, 6
CELLS = [("LSTM", {}), ("LSTM", {"proj_size": 2}), ("GRU", {}), ("RNN", {})]
CELLS += [("RNN", {"nonlinearity": "relu"})]

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def build(cell, **options):
    torch.manual_seed(0)
    module = getattr(torch.nn, cell)(I, H, dtype=torch.float64, **options)
    rows = (module.num_layers * (1 + module.bidirectional), B)
    widths = [module.proj_size or H, H] if cell == "LSTM" else [H]
    state = [torch.randn(*rows, width, dtype=torch.float64) for width in widths]
    x = torch.randn((B, T, I) if module.batch_first else (T, B, I), dtype=torch.float64)
    return module, x, state


def golden(cell, weights, x, state, grads=None, **options):
    """[y, h, c] or [y, h]; given their gradients, the backward pass instead."""
    forward, backward = (getattr(refimpl, f"{cell.lower()}_{p}") for p in ("forward", "backward"))
    initial = tuple(state) if cell == "LSTM" else state[0]
    if grads is not None:
        incoming = dict(zip(("grad_y", "grad_h", "grad_c"), grads, strict=False))
        g = backward(weights, x, initial, **incoming, **options)
        return [g.x, g.h0, *([g.c0] if cell == "LSTM" else []), *g.weights.values()]
    y, final = forward(weights, x, initial, **options)
    return [y, *final] if cell == "LSTM" else [y, final]


def activation(extra):
    return {name: value for name, value in extra.items() if name == "nonlinearity"}


def weights_of(module):
    return {name: value.numpy() for name, value in module.state_dict().items()}


def arrays(tensors):
    return [tensor.detach().numpy() for tensor in tensors]


@pytest.mark.parametrize(("cell", "extra"), CELLS)
@pytest.mark.parametrize("ragged", [False, True])
def test_matches_float64_torch(cell, extra, ragged):
    for layers, bias, batch_first, both in itertools.product((1, 3), *[(False, True)] * 3):
        module, x, state = build(
            cell, num_layers=layers, bias=bias, batch_first=batch_first, bidirectional=both, **extra
        )
        leaves = [leaf.requires_grad_() for leaf in (x, *state, *module.parameters())]
        lengths = [2, 5, 1] if ragged else None
        given = pack_padded_sequence(x, lengths, batch_first, False) if ragged else x
        y, final = module(given, tuple(state) if cell == "LSTM" else state[0])
        y = pad_packed_sequence(y, batch_first)[0] if ragged else y
        outputs = [y, *final] if cell == "LSTM" else [y, final]
        grads = [torch.randn_like(output) for output in outputs]
        want = arrays([*outputs, *torch.autograd.grad(outputs, leaves, grads)])

        weights = weights_of(module)
        call = cell, weights, x.detach().numpy(), arrays(state)
        options = {"lengths": lengths, "batch_first": batch_first} | activation(extra)
        got = golden(*call, **options) + golden(*call, arrays(grads), **options)
        for mine, theirs in zip(got, want, strict=True):
            assert_close(mine, theirs, "float64")


@pytest.mark.parametrize(("cell", "extra"), CELLS)
def test_gradients_match_finite_differences_with_every_option(cell, extra, rng):
    module, x, state = build(cell, num_layers=3, bidirectional=True, **extra)
    weights = weights_of(module)
    call = cell, weights, x.numpy(), arrays(state)
    options = {"lengths": [4, 0, 5], "resets": rng.random((T, B)) < 0.3, "dropout": 0.4, "seed": 9}
    options |= activation(extra)
    grads = [rng.standard_normal(output.shape) for output in golden(*call, **options)]

    def loss():
        return sum((a * b).sum() for a, b in zip(golden(*call, **options), grads, strict=True))

    leaves = [call[2], *call[3], *weights.values()]
    for leaf, gradient in zip(leaves, golden(*call, grads, **options), strict=True):
        nudge = 1e-6 * rng.standard_normal(leaf.shape)
        leaf += nudge
        above = loss()
        leaf -= 2 * nudge
        below = loss()
        leaf += nudge
        assert (above - below) / 2e-6 == pytest.approx((gradient * nudge).sum() / 1e-6, abs=1e-7)


@pytest.mark.parametrize("cut_at_zero", [False, True])
def test_a_reset_is_two_separate_torch_calls(cut_at_zero):
    module, x, state = build("LSTM", bidirectional=True)
    weights = weights_of(module)
    resets = np.zeros((T, B), bool)
    resets[0], resets[2] = cut_at_zero, True
    y, h, c = golden("LSTM", weights, x.numpy(), arrays(state), resets=resets)

    def only(forward, reverse):
        keep = torch.tensor([forward, reverse])[:, None, None]
        return tuple(part * keep for part in state)

    early, early_final = module(x[:2], only(not cut_at_zero, False))
    late, late_final = module(x[2:], only(False, True))
    assert_close(y, torch.cat([early, late]).detach(), "float64")
    for got, ends_late, ends_early in zip((h, c), late_final, early_final, strict=True):
        assert_close(got, torch.stack([ends_late[0], ends_early[1]]).detach(), "float64")


def test_gates_match_autograd(rng):
    z, c_prev, dh, dc = (torch.tensor(rng.standard_normal((2, 3, n))) for n in (20, 5, 5, 5))
    i, f, g, o = z.requires_grad_().chunk(4, dim=-1)
    c = f.sigmoid() * c_prev.requires_grad_() + i.sigmoid() * g.tanh()
    h = o.sigmoid() * c.tanh()
    want = arrays([h, c, *torch.autograd.grad([h, c], [z, c_prev], [dh, dc])])
    given = arrays([z, c_prev, dh, dc])
    got = [*refimpl.lstm_gates(*given[:2]), *refimpl.lstm_gates_backward(*given)]
    for mine, theirs in zip(got, want, strict=True):
        assert_close(mine, theirs, "float64")


def test_dropout_masks_are_fair_and_independent():
    shape = (40, 30, 50)
    masks = [
        refimpl.dropout_mask(shape, 0.25, *key) for key in [(0, 0), (1, 0), (2**32, 0), (0, 1)]
    ]
    assert set(np.unique(masks)) == {0, 1 / 0.75}
    masks += [np.roll(masks[0], 1, axis) for axis in range(3)]
    assert np.abs(np.mean(masks, axis=(1, 2, 3)) - 1).max() < 0.01
    correlations = np.corrcoef([mask.ravel() for mask in masks])
    assert np.abs(correlations - np.eye(len(masks))).max() < 0.02
    assert not refimpl.dropout_mask(shape, 1.0, 0, 0).any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.zeros((T, B, I + 1))}, "x must have shape"),
        ({"state": (np.zeros((1, 1, H)), None)}, "h0 must have shape"),
        ({"lengths": [1, 2, T + 1]}, "lengths must be from"),
        ({"resets": np.zeros((B, T), bool)}, "resets must have shape"),
        ({"state": (None,)}, r"state must be \(h0, c0\), got 1"),
        ({"weights": {}}, "weight_ih_l0"),
    ],
)
def test_refuses_what_its_loops_would_read_past(change, message):
    module, x, _ = build("LSTM")
    weights = weights_of(module)
    with pytest.raises(ValueError, match=message):
        refimpl.lstm_forward(**{"weights": weights, "x": x.numpy()} | change)


def test_relu_keeps_a_nan_and_has_no_slope_at_zero_as_in_torch():
    module, x, state = build("RNN", nonlinearity="relu", bias=False)
    x[1, 0, 2] = torch.nan
    x[:2, 1] = state[0][:, 1] = 0  # this row's first two steps are exactly at the kink
    outputs = module(x.requires_grad_(), state[0].requires_grad_())
    grads = [torch.randn_like(output) for output in outputs]
    want = arrays([*outputs, *torch.autograd.grad(outputs, [x, state[0]], grads)])
    assert np.isnan(want[0][1:, 0]).all() and not want[2][:2, 1].any()

    call = "RNN", weights_of(module), *arrays([x]), arrays(state)
    got = golden(*call, nonlinearity="relu") + golden(*call, arrays(grads), nonlinearity="relu")
    for mine, theirs in zip(got[:4], want, strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=0, atol=1e-12, equal_nan=True)


@pytest.mark.parametrize(("cell", "extra"), CELLS)
def test_a_cell_runs_by_its_name(cell, extra, rng):
    module, x, state = build(cell, num_layers=2, bidirectional=True, **extra)
    call = weights_of(module), x.numpy(), tuple(arrays(state))
    steps = {"lengths": [4, 0, 5], "resets": rng.random((T, B)) < 0.3}
    want = golden(cell, *call, **steps, **activation(extra))
    grads = [rng.standard_normal(output.shape) for output in want]
    want += golden(cell, *call, grads, **steps, **activation(extra))

    y, final, g = run_named(module.mode.lower(), *call, *steps.values(), grads[0], grads[1:])
    got = [y, *final, g.x, g.h0, *([] if g.c0 is None else [g.c0]), *g.weights.values()]
    for mine, theirs in zip(got, want, strict=True):
        np.testing.assert_array_equal(mine, theirs)


def test_a_float32_run_rounds_as_float32_does():
    module, x, state = build("GRU", num_layers=2, bidirectional=True)
    call = "GRU", weights_of(module), x.numpy(), arrays(state), [np.ones((T, B, 2 * H))]
    for plain, exact in zip(golden(*call, dtype="float32"), golden(*call), strict=True):
        assert plain.dtype == np.float32 and (plain != exact.astype(np.float32)).any()
        assert_close(plain, exact)


def test_an_unknown_nonlinearity_is_refused():
    module, x, _ = build("RNN")
    with pytest.raises(ValueError, match="nonlinearity must be 'tanh' or 'relu', got 'gelu'"):
        refimpl.rnn_forward(weights_of(module), x.numpy(), nonlinearity="gelu")


def test_masked_elements_are_refused_and_a_mask_that_hides_nothing_is_not():
    module, x, _ = build("GRU")
    weights, x = weights_of(module), x.numpy()
    for given in (np.ma.masked_greater(x, 1), list(np.ma.masked_greater(x, 1))):
        with pytest.raises(ValueError, match=r"x must have a value.*np.ma.filled\(x"):
            refimpl.gru_forward(weights, given)
    with pytest.raises(ValueError, match="c_prev must have a value"):
        refimpl.lstm_gates(x, np.ma.masked_greater(x[..., :1], 0))
    y, _ = refimpl.gru_forward(weights, np.ma.masked_greater(x, 100))
    np.testing.assert_array_equal(y, refimpl.gru_forward(weights, x)[0])


def test_it_runs_without_the_tuned_kernels():
    script = """
import sys
sys.modules["metalrnn.refimpl.tuned"] = None
from metalrnn import refimpl
y, _ = refimpl.rnn_forward({"weight_ih_l0": [[2]], "weight_hh_l0": [[3]]}, [[[1]], [[1]]],
                           nonlinearity="relu")
assert y.ravel().tolist() == [2, 8]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
