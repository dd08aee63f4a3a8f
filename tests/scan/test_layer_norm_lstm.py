"""`LayerNormLSTM` has `nn.LSTM`'s arguments and results, and Ba's equations."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import metalrnn.torch as mt
from metalrnn._tools.fuzz.plain_loop import plain_loop
from tests.scan.support import B, H, I, T, assert_close, each, flat, gradients, home_of, ragged


def random_layer(**options):
    layer = mt.LayerNormLSTM(I, H, **options)
    for name, parameter in layer.named_parameters():
        if not name.startswith("weight"):
            nn.init.uniform_(parameter, 0.25, 0.75)
    return layer


def by_equations(layer, x, state, **options):
    def norm(v, gain, shift):
        return (v - v.mean(1, keepdim=True)) / (v.var(1, False, True) + 1e-5).sqrt() * gain + shift

    def cell(x, state, suffix):
        def get(name, otherwise=0):
            return getattr(layer, name + suffix, otherwise)

        gates = norm(x @ get("weight_ih").T, get("gain_ih"), get("bias_ih"))
        gates = gates + norm(state[0] @ get("weight_hh").T, get("gain_hh"), get("bias_hh"))
        i, f, g, o = gates.chunk(4, 1)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        h = o.sigmoid() * norm(c, get("gain_c"), get("bias_c")).tanh()
        return h @ get("weight_hr", torch.eye(H).to(h)).T, c

    initial, finals = zip(*state, strict=True), []
    for index in range(layer.num_layers):
        runs = [
            plain_loop(cell, x, next(initial), f"_l{index}{way}", reverse=bool(way), **options)
            for way in ("", "_reverse")[: 1 + layer.bidirectional]
        ]
        x, finals = torch.cat([y for y, _ in runs], 2), finals + [final for _, final in runs]
    return x, tuple(map(torch.stack, zip(*finals, strict=True)))


@pytest.mark.parametrize(
    "options", [{}, {"num_layers": 2, "bidirectional": True, "proj_size": 5, "bias": False}]
)
def test_it_follows_its_equations(device, options):
    layer, steps = random_layer(**options, backend=device), ragged()
    steps["resets"] = None  # the norm of a zero state multiplies its gradient by 300
    rows = layer.num_layers * (1 + layer.bidirectional)
    given = (
        torch.randn(T, B, I),
        (torch.randn(rows, B, layer.proj_size or H), torch.randn(rows, B, H)),
    )
    exact, wide = copy.deepcopy(layer).double(), each(given, lambda t: t.double().requires_grad_())
    want = by_equations(exact, *wide, **steps)
    given = each(given, lambda t: t.to(home_of(device)).requires_grad_())
    got = layer.to(home_of(device))(*given, **steps)
    assert_close(got, want)
    assert_close(
        gradients(got, [*flat(given), *layer.parameters()]),
        gradients(want, [*flat(wide), *exact.parameters()]),
    )


def test_every_form_of_input():
    layer, x, steps = random_layer(dtype=torch.float64), torch.randn(T, B, I).double(), ragged()
    zeros = tuple(torch.zeros(2, 1, B, H).double())
    y, (h, c) = by_equations(layer, x, zeros, **steps)
    assert_close(layer(x, **steps), (y, h, c), torch.float64)
    alone = layer(x[:, 0], lengths=T, resets=steps["resets"][:, 0])
    assert_close(alone, (y[:, 0], h[:, 0], c[:, 0]), torch.float64)
    layer.batch_first = True
    got = layer(x.transpose(0, 1), lengths=steps["lengths"], resets=steps["resets"].T)
    assert_close(got, (y.transpose(0, 1), h, c), torch.float64)

    state, lengths = tuple(torch.randn(2, 1, B, H).double()), [2, T, 3]
    packed, final = layer(pack_padded_sequence(x, lengths, enforce_sorted=False), state)
    want = by_equations(layer, x, state, lengths=lengths)
    assert_close((pad_packed_sequence(packed)[0], final), want, torch.float64)


def test_it_has_the_names_shapes_and_errors_of_torchs_lstm():
    options = {
        "num_layers": 2,
        "dropout": 0.5,
        "bidirectional": True,
        "proj_size": 5,
        "bias": False,
    }
    layer, lstm, x = (
        mt.LayerNormLSTM(I, H, **options),
        nn.LSTM(I, H, **options),
        torch.randn(T, B, I),
    )
    missing, unexpected = layer.load_state_dict(lstm.state_dict(), strict=False)
    assert not unexpected and all(name.startswith("gain") for name in missing)
    assert each(layer(x), torch.Tensor.size) == each(lstm(x), torch.Tensor.size)
    assert not layer(x)[0].equal(layer(x)[0])
    assert layer.eval()(x)[0].equal(pickle.loads(pickle.dumps(layer))(x)[0])
    with pytest.raises(RuntimeError, match="must be equal to input_size"):
        layer(x[..., 1:])
    with pytest.raises(RuntimeError, match=r"Expected hidden\[0\] size"):
        layer(x, tuple(torch.zeros(2, 4, B, H)))
    with pytest.raises(ValueError, match="proj_size must be from 0"):
        mt.LayerNormLSTM(I, H, proj_size=H)
