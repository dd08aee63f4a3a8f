"""Bad arguments are refused by name."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import metalrnn as mr
import metalrnn.mlx as mm
from tests.mlx.support import B, H, I, T, assert_trees_close, normal
from tests.mlx.test_convert import Residual

X, WX, WH = mx.zeros((B, T, I)), mx.zeros((4 * H, I)), mx.zeros((4 * H, H))


def lstm(x=X, Wx=WX, Wh=WH, backend="cpu", **options):
    return lambda: mm.lstm(x, Wx, Wh, backend=backend, **options)


def both(*arguments, second=None):
    return lambda: mm.Bidirectional(mm.GRU(I, H, backend="cpu"), second or nn.GRU(I, H))(
        X, *arguments
    )


REFUSALS = [
    (lstm(np.zeros((T, I))), TypeError, "x must be an mlx.core.array, got ndarray"),
    (lstm(X.astype(mx.complex64)), TypeError, "x must be an array of real numbers"),
    (lstm(mx.zeros(I)), ValueError, r"x must have shape \(..., steps, 3\).*got \(3,\)"),
    (lstm(mx.zeros((T, I + 1))), ValueError, "x must have shape"),
    (lstm(mx.zeros((B, 0, I))), ValueError, "a step or more"),
    (lstm(Wx=WX[1:]), ValueError, r"Wx must have shape \(20, 3\).*got \(19, 3\)"),
    (lstm(Wh=WH[0]), ValueError, "Wh must have two axes"),
    (lstm(Wh=WH.astype(mx.uint32)), TypeError, "Wh must be an array of floats"),
    (lstm(bias=mx.zeros(H)), ValueError, r"bias must have shape \(20,\)"),
    (lstm(hidden=(X, X)), TypeError, "hidden must be an mlx.core.array, got tuple"),
    (lstm(hidden=mx.zeros((B, H + 1))), ValueError, r"hidden must have shape \(4, 5\)"),
    (lstm(cell=mx.zeros((B - 1, H))), ValueError, r"cell must have shape.*got \(3, 5\)"),
    (lstm(lengths=[1, 2]), ValueError, r"lengths must have shape \(4,\)"),
    (lstm(lengths=[1.5] * B), TypeError, "lengths must be an array of integers"),
    (lstm(lengths=mx.ones(B)), TypeError, "lengths must be an array of integers"),
    (lstm(lengths=[1, 2, T + 1, 0]), ValueError, "lengths must be from 0 to T=6, got 7 for row 2"),
    (lstm(lengths=mx.array([1, -1, 2, 0])), ValueError, "lengths must be from 0 to T=6, got -1"),
    (lstm(resets=mx.zeros((B, T))), TypeError, "resets must be an array of booleans"),
    (lstm(resets=mx.zeros((T, B), mx.bool_)), ValueError, r"resets must have shape \(4, 6\)"),
    (lstm(reverse=1), TypeError, "reverse must be True or False"),
    (lstm(backend="cuda"), ValueError, "backend must be None or one of.*got 'cuda'"),
    (lambda: mm.LSTM(-1, H), ValueError, "input_size must be from 1 to .*got -1"),
    (lambda: mm.GRU(I, 0), ValueError, "hidden_size must be from 1 to .*got 0"),
    (lambda: mm.RNN(I, 2.5), TypeError, "hidden_size must be an integer"),
    (lambda: mm.LSTM(I, H, 2), TypeError, "bias must be True or False"),
    (lambda: mm.GRU(I, H, backend=mx.cpu), TypeError, "backend must be None or one of"),
    (lambda: mm.RNN(I, H, nonlinearity=mx.sin, backend="cpu"), ValueError, "nonlinearity must be"),
    (lambda: mm.convert([nn.GRU(I, H)]), TypeError, "model must be an mlx.nn.Module, got list"),
    (
        both(second=nn.LSTM(I, H)),
        ValueError,
        r"one kind and size, got gru\(3, 5\) and lstm\(3, 5\)",
    ),
    (both(second=nn.GRU(I, H + 1)), ValueError, "one kind and size"),
    (both(second=Residual(I, H)), TypeError, "backward must be an LSTM, GRU or RNN"),
    (lambda: mm.Bidirectional(None, None), TypeError, "forward must be an LSTM, GRU or RNN"),
    (both(second=mm.GRU(I, H, backend="emulator")), ValueError, "one backend"),
    (both(mx.zeros((B, H))), TypeError, "hidden must be a pair"),
    (both(None, (X, X)), TypeError, "cell must be None for a GRU"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSALS, ids=[r[2][:30] for r in REFUSALS])
def test_a_bad_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_missing_gpu_is_refused(monkeypatch):
    from metalrnn.mlx import _routes

    monkeypatch.setattr(mx.metal, "is_available", lambda: False)
    monkeypatch.setattr(_routes, "gpu_route", _routes.gpu_route.__wrapped__)
    with pytest.raises(mr.DeviceError, match="no Metal GPU"):
        mm.LSTM(I, H, backend="gpu")


def test_a_gpu_refuses_float64_and_what_is_too_large():
    with mx.stream(mx.cpu), pytest.raises(ValueError, match="float64 needs backend 'cpu'"):
        lstm(X.astype(mx.float64), backend="emulator")()
    with pytest.raises(ValueError, match="the gates of shape .* too large"):
        lstm(mx.broadcast_to(X[0, 0], (2**13, 2**13, I)), backend="emulator", training=False)()


@pytest.mark.parametrize("reverse", [False, True])
def test_lengths_that_cannot_be_read_are_clamped(backend, reverse):
    layer, x = mm.GRU(I, H, backend=backend), normal(B, T, I)
    wild = mx.array([[-3, T + 1, 2**40, 2]], mx.int64)
    got = mx.vmap(lambda lengths: layer(x, lengths=lengths, reverse=reverse))(wild)
    assert_trees_close(got[0], layer(x, lengths=[0, T, T, 2], reverse=reverse))
