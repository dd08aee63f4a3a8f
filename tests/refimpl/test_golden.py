"""Pins the golden reference with two independent judges: float64 torch, and finite differences."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from metalrnn import refimpl
from tests.support import assert_close

T, B, I, H = 5, 3, 4, 6
CELLS = [("LSTM", {}), ("LSTM", {"proj_size": 2}), ("GRU", {})]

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
    forward = refimpl.lstm_forward if cell == "LSTM" else refimpl.gru_forward
    backward = refimpl.lstm_backward if cell == "LSTM" else refimpl.gru_backward
    initial = tuple(state) if cell == "LSTM" else state[0]
    if grads is not None:
        incoming = dict(zip(("grad_y", "grad_h", "grad_c"), grads, strict=False))
        g = backward(weights, x, initial, **incoming, **options)
        return [g.x, g.h0, *([g.c0] if cell == "LSTM" else []), *g.weights.values()]
    y, final = forward(weights, x, initial, **options)
    return [y, *final] if cell == "LSTM" else [y, final]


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

        weights = {name: value.numpy() for name, value in module.state_dict().items()}
        call = cell, weights, x.detach().numpy(), arrays(state)
        options = {"lengths": lengths, "batch_first": batch_first}
        got = golden(*call, **options) + golden(*call, arrays(grads), **options)
        for mine, theirs in zip(got, want, strict=True):
            assert_close(mine, theirs, "float64")


@pytest.mark.parametrize(("cell", "extra"), CELLS)
def test_gradients_match_finite_differences_with_every_option(cell, extra, rng):
    module, x, state = build(cell, num_layers=3, bidirectional=True, **extra)
    weights = {name: value.numpy() for name, value in module.state_dict().items()}
    call = cell, weights, x.numpy(), arrays(state)
    options = {"lengths": [4, 0, 5], "resets": rng.random((T, B)) < 0.3, "dropout": 0.4, "seed": 9}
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
    weights = {name: value.numpy() for name, value in module.state_dict().items()}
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
        ({"weights": {}}, "weight_ih_l0"),
    ],
)
def test_refuses_what_its_loops_would_read_past(change, message):
    module, x, _ = build("LSTM")
    weights = {name: value.numpy() for name, value in module.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        refimpl.lstm_forward(**{"weights": weights, "x": x.numpy()} | change)
