"""Random cases, and their comparison with the golden reference."""

from functools import partial

import numpy as np

import metalrnn as mr
from metalrnn import refimpl
from metalrnn.backend import accuracy, axes, network
from metalrnn.backend.layout import contiguous
from metalrnn.backend.program import Signature

KINDS = {
    "lstm": mr.LSTM,
    "projected": partial(mr.LSTM, proj_size=3),
    "gru": mr.GRU,
    "tanh": mr.RNN,
    "relu": partial(mr.RNN, nonlinearity="relu"),
}


def assert_close(got, want, dtype="float32", name="result"):
    """The accuracy rule. A NaN or a wrong shape fails."""
    assert np.shape(got) == np.shape(want), f"{name}: shape {np.shape(got)}, not {np.shape(want)}"
    error = accuracy.error(got, want)
    assert error <= accuracy.TOLERANCE[np.dtype(dtype)], f"{name} is off by {error:.3g}"


def assert_all_close(got, want, dtype="float32"):
    assert list(got) == list(want)
    for name in want:
        assert_close(got[name], want[name], dtype, name)


def assert_same_bits(got, want):
    assert list(got) == list(want)
    for name in want:
        np.testing.assert_array_equal(got[name], want[name], err_msg=name, strict=True)


def random_case(module, T, B, seed=0):
    """Non-zero x, states and incoming gradients for a module, as keywords for `run`."""
    rng = np.random.default_rng(seed)
    D, H = 1 + module.bidirectional, module.hidden_size
    P = getattr(module, "proj_size", 0) or H
    leading, rows = (B, T) if module.batch_first else (T, B), (module.num_layers * D, B)
    shapes = {"x": (*leading, module.input_size), "grad_y": (*leading, D * P)}
    shapes |= {"h0": (*rows, P), "grad_h": (*rows, P)}
    if isinstance(module, mr.LSTM):
        shapes |= {"c0": (*rows, H), "grad_c": (*rows, H)}
    return {name: rng.standard_normal(shape).astype(module.dtype) for name, shape in shapes.items()}


def unaligned(array):
    view = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


def named(y, state, gradients):
    h, c = state if isinstance(state, tuple) else (state, None)
    results = {"y": y, "h": h, "c": c}
    results |= {"grad x": gradients.x, "grad h0": gradients.h0, "grad c0": gradients.c0}
    results |= {f"grad {name}": array for name, array in gradients.weights.items()}
    return {name: array for name, array in results.items() if array is not None}


def state_of(module, h0, c0):
    return (h0, c0) if isinstance(module, mr.LSTM) and h0 is not None else h0


def run(module, x, h0=None, c0=None, lengths=None, resets=None, seed=0, **grads):
    """Every output and gradient of a module, by name."""
    y, state, tape = module.forward(x, state_of(module, h0, c0), lengths, resets, seed=seed)
    return named(y, state, module.backward(tape, **grads))


def reference(module, x, h0=None, c0=None, lengths=None, resets=None, seed=0, **grads):
    """What `run` should give."""
    forward, backward = refimpl.gru_forward, refimpl.gru_backward
    if isinstance(module, mr.LSTM):
        forward, backward = refimpl.lstm_forward, refimpl.lstm_backward
    if isinstance(module, mr.RNN):
        own = refimpl.rnn_forward, refimpl.rnn_backward
        forward, backward = (partial(f, nonlinearity=module.nonlinearity) for f in own)
    arguments = module.state_dict(), x, state_of(module, h0, c0), lengths, resets
    options = {"batch_first": module.batch_first, "dropout": module.dropout, "seed": seed}
    return named(*forward(*arguments, **options), backward(*arguments, **options, **grads))


def check_against_reference(module, T, B, **overrides):
    """Check training and inference on a random case, and return the results of training."""
    case = random_case(module, T, B) | overrides
    got, want = run(module, **case), reference(module, **case)
    assert_all_close(got, want, module.dtype)
    assert {array.dtype for array in got.values()} == {module.dtype}
    if not module.dropout:
        state = state_of(module, case["h0"], case.get("c0"))
        y, final = module(case["x"], state, case.get("lengths"), case.get("resets"))
        parts = final if isinstance(final, tuple) else (final,)
        for name, array in zip("yhc", (y, *parts), strict=False):
            assert_close(array, want[name], module.dtype, f"inference {name}")
    return got


def planned(device, spec, mode, T, B, ragged=False, recompute=False):
    """The program of a call on contiguous arrays, which wants every gradient."""
    first, weights = spec.first, list(spec.weight_shapes().values())
    state = axes.state_shapes(spec, "TBF", B)
    shapes = [(T, B, first.input_size), *[*state, None][:2]]
    shapes += [(B,), (T, B), (1,)] if ragged else [None] * 3
    shapes, wanted = shapes + weights, ()
    if mode == "backward":
        wanted = True, True, len(state) > 1, False, False, False, *[True] * len(weights)
        shapes += network.saved_shapes(device, spec, T, B, B if recompute else None)
        shapes += [(T, B, first.directions * first.output_size), *state]
    layouts = tuple(shape and contiguous(shape) for shape in shapes)
    return network.plan(
        device, Signature(spec, mode, "TBF", layouts, 0.5 * ragged, wanted, recompute)
    )
