"""Wrong arguments and sizes past the limits are refused before anything runs."""

import numpy as np
import pytest

import metalrnn as mr
from tests.support import check_against_reference

X, STATE = np.ones((5, 2, 3), np.float32), np.ones((1, 2, 4), np.float32)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"input_size": 0}, ValueError, "input_size must be from 1 .* got 0"),
        ({"hidden_size": 4.0}, TypeError, "hidden_size must be an integer, got 4.0"),
        ({"hidden_size": 10**7, "device": "cpu"}, MemoryError, "limit"),
        ({"num_layers": True}, TypeError, "num_layers must be an integer, got True"),
        ({"num_layers": 10**9}, ValueError, "num_layers must be from 1 to 4,096"),
        ({"proj_size": 4}, ValueError, "proj_size must be from 0 to 3, got 4"),
        ({"dropout": float("nan")}, ValueError, "dropout must be from 0 to 1, got nan"),
        ({"dropout": "0.1"}, TypeError, "dropout must be a number"),
        ({"bias": "no"}, TypeError, "bias must be True or False, got a str"),
        ({"dtype": "float16"}, ValueError, "dtype must be 'float32' or 'float64', got 'float16'"),
        ({"dtype": "real"}, ValueError, "dtype must be"),
        ({"device": "mps"}, ValueError, "device must be one of .*'metal'.* got 'mps'"),
        ({"device": 0}, TypeError, "device must be a name"),
        ({"device": "emulator", "dtype": "float64"}, ValueError, "float64 needs device 'cpu'"),
    ],
)
def test_wrong_options(options, error, message):
    with pytest.raises(error, match=message):
        mr.LSTM(**{"input_size": 3, "hidden_size": 4} | options)


def test_dropout_with_one_layer_warns():
    with pytest.warns(UserWarning, match="between layers"):
        mr.LSTM(3, 4, dropout=0.5)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": X[..., :2]}, ValueError, r"x must have shape \(T, B, 3\).*got \(5, 2, 2\)"),
        ({"x": X[0, 0]}, ValueError, r"x must have shape.*got \(3,\)"),
        ({"x": X.astype(int)}, TypeError, "x must be an array of floats, got dtype int64"),
        ({"x": X.astype(complex)}, TypeError, "x must be an array of floats"),
        ({"x": None}, TypeError, "x must be an array of floats, got None"),
        ({"x": [[1.0], [1.0, 2.0]]}, TypeError, "x must be an array of floats"),
        ({"state": STATE}, TypeError, r"state must be a pair \(h0, c0\)"),
        ({"state": (STATE,)}, ValueError, "state must be a pair .* got 1"),
        ({"state": (STATE[:, :1], STATE)}, ValueError, r"h0 .* \(1, 2, 4\).*got \(1, 1, 4\)"),
        ({"state": (STATE, STATE[0])}, ValueError, r"c0 .* \(1, 2, 4\).*got \(2, 4\)"),
        ({"lengths": [5, 6]}, ValueError, "lengths must be from 0 to T=5, got 6 for row 1"),
        ({"lengths": [-1, 2]}, ValueError, "got -1 for row 0"),
        ({"lengths": [2**32 + 1, 2]}, ValueError, "lengths must be from"),
        ({"lengths": [5]}, ValueError, r"lengths must have shape \(2,\)"),
        ({"lengths": [1.5, 2]}, TypeError, "lengths must be an array of integers"),
        ({"resets": np.ones((2, 5), bool)}, ValueError, r"resets .* \(5, 2\).*got \(2, 5\)"),
        ({"resets": np.ones((5, 2))}, TypeError, "resets must be an array of booleans"),
        ({"seed": -1}, ValueError, "seed must be from 0"),
        ({"training": None}, TypeError, "training must be True or False"),
    ],
)
def test_wrong_arguments_launch_nothing(device, arguments, error, message):
    module = mr.LSTM(3, 4, device=device)
    with mr.profile() as p, pytest.raises(error, match=message):
        module.forward(**{"x": X} | arguments)
    assert p.launches == 0


def test_wrong_tapes_and_gradients(device):
    module = mr.LSTM(3, 4, device=device)
    y, _, tape = module.forward(X)
    with pytest.raises(TypeError, match="tape must be the Tape from forward"):
        module.backward(y)
    with pytest.raises(ValueError, match="another module's"):
        mr.LSTM(3, 4, device=device).backward(tape)
    with pytest.raises(ValueError, match=r"grad_y must have shape \(5, 2, 4\).*got \(2, 5, 4\)"):
        module.backward(tape, y.swapaxes(0, 1))
    with pytest.raises(ValueError, match="grad_c must have shape"):
        module.backward(tape, grad_c=y)


@pytest.mark.parametrize("leading", [(2**31, 1), (1, 2**31), (2**20, 2**20), (2**31 - 1, 2**10)])
def test_sizes_past_the_limits_are_refused(device, leading):
    module = mr.LSTM(3, 4, device=device)
    x = np.broadcast_to(np.float32(1), (*leading, 3))
    for call in (module, module.forward):
        with pytest.raises((ValueError, MemoryError), match="limit"):
            call(x)
    check_against_reference(module, T=5, B=2)


def test_a_million_steps_are_within_the_limits(device):
    from metalrnn.backend import cells, registry
    from metalrnn.backend.spec import LayerSpec

    spec = LayerSpec(cells.LSTM, 8, 16, 0, 2, True, np.dtype(np.float32))
    assert registry.get(device).check_size(spec, 1_000_000, 1, training=True) is None
