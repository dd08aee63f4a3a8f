"""`from_state_dict` reads the names and the gate orders of Keras and of MLX."""

import numpy as np
import pytest
from numpy import tanh

import metalrnn as mr
from tests.support import assert_close, assert_same_bits

T, B, I, H = 6, 3, 4, 5
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def keras_weights(kind, rng, bias=True):
    rows = GATES[kind] * H
    shapes = {"kernel": (I, rows), "recurrent_kernel": (H, rows)}
    if bias:
        shapes["bias"] = (2, rows) if kind == "GRU" else (rows,)
    return {name: rng.normal(0, 0.5, shape) for name, shape in shapes.items()}


def keras_outputs(kind, weights, x, h, c):
    """The equations of Keras's LSTM, GRU and SimpleRNN, with their default options."""
    bias, outputs = weights.get("bias", 0), []
    input_bias, recurrent_bias = bias if np.ndim(bias) == 2 else (bias, 0)
    for x_t in x.swapaxes(0, 1):
        u, v = (
            x_t @ weights["kernel"] + input_bias,
            h @ weights["recurrent_kernel"] + recurrent_bias,
        )
        if kind == "LSTM":
            i, f, candidate, o = np.split(u + v, 4, axis=1)
            c = sigmoid(f) * c + sigmoid(i) * tanh(candidate)
            h = sigmoid(o) * tanh(c)
        elif kind == "GRU":
            (u_z, u_r, u_h), (v_z, v_r, v_h) = np.split(u, 3, axis=1), np.split(v, 3, axis=1)
            z = sigmoid(u_z + v_z)
            h = z * h + (1 - z) * tanh(u_h + sigmoid(u_r + v_r) * v_h)
        else:
            h = tanh(u + v)
        outputs.append(h)
    return np.stack(outputs, axis=1)


def our_outputs(kind, weights, prefix, x, h, c):
    layer = getattr(mr, kind).from_state_dict(weights, prefix, batch_first=True, device="cpu")
    return layer(x, (h, c) if kind == "LSTM" else h)[0]


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", GATES)
def test_keras_weights_give_keras_results(kind, bias, rng):
    weights, x = keras_weights(kind, rng, bias), rng.normal(size=(B, T, I))
    h, c = rng.normal(size=(2, 1, B, H))
    want = keras_outputs(kind, weights, x, h[0], c[0])
    assert_close(our_outputs(kind, weights, "", x, h, c), want)
    model = {f"rnn/cell/{name}:0": w for name, w in weights.items()} | {"dense/kernel:0": x}
    assert_close(our_outputs(kind, model, "rnn/cell/", x, h, c), want)


@pytest.mark.parametrize("kind", GATES)
def test_keras_bidirectional_wrapper_is_one_layer(kind, rng):
    layers = {name: keras_weights(kind, rng) for name in ("backward", "forward")}
    model = {f"both/{d}_rnn/cell/{name}": w for d in layers for name, w in layers[d].items()}
    x, (h, c) = rng.normal(size=(B, T, I)), rng.normal(size=(2, 2, B, H))
    forward = keras_outputs(kind, layers["forward"], x, h[0], c[0])
    backward = keras_outputs(kind, layers["backward"], x[:, ::-1], h[1], c[1])[:, ::-1]
    assert_close(our_outputs(kind, model, "both/", x, h, c), np.dstack([forward, backward]))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", GATES)
def test_mlx_weights_give_mlx_results(kind, bias, rng):
    mx, nn = pytest.importorskip("mlx.core"), pytest.importorskip("mlx.nn")
    mx.random.seed(0)
    layer, x = getattr(nn, kind)(I, H, bias=bias), rng.standard_normal((B, T, I), "f4")
    h, c = rng.standard_normal((2, 1, B, H), "f4")
    if kind == "LSTM":
        want, _ = layer(mx.array(x), mx.array(h[0]), mx.array(c[0]))
    else:
        want = layer(mx.array(x), mx.array(h[0]))
    assert_close(our_outputs(kind, layer.parameters(), "", x, h, c), np.array(want))

    loaded = []
    for dtype in (mx.bfloat16, mx.float32):
        layer.set_dtype(dtype)
        model = {f"encoder.{name}": w for name, w in layer.parameters().items()}
        loaded.append(getattr(mr, kind).from_state_dict(model, "encoder.", device="cpu"))
    assert_same_bits(*(module.state_dict() for module in loaded))
    assert loaded[0].bias == bias


KERAS_GRU = {"kernel": (I, 3 * H), "recurrent_kernel": (H, 3 * H)}
MLX_GRU = {"Wx": (3 * H, I), "Wh": (3 * H, H), "b": (3 * H,), "bhn": (H,)}


@pytest.mark.parametrize(
    ("kind", "shapes", "message"),
    [
        (
            "GRU",
            KERAS_GRU | {"bias": (3 * H,)},
            r"'bias'.*\(2, 15\); got \(15,\).*reset_after=False",
        ),
        ("LSTM", KERAS_GRU, r"LSTM's weights\['recurrent_kernel'\].*\(5, 20\); got \(5, 15\)"),
        ("GRU", {"kernel": (I, 3 * H)}, r"missing \['recurrent_kernel'\]"),
        ("GRU", KERAS_GRU | {"kernel": (3,)}, r"'kernel'\] must be a non-empty matrix"),
        ("LSTM", MLX_GRU, r"unexpected \['b', 'bhn'\]"),
        ("GRU", MLX_GRU | {"bhn": (3 * H,)}, r"'bhn'\] must have shape \(5,\); got \(15,\)"),
        ("RNN", MLX_GRU, r"no weight_ih_l0 .*Wxh \(MLX\).*first names are \['Wx'"),
        ("GRU", {f"a.{n}": s for n, s in MLX_GRU.items()}, r"try a prefix from \['a.'\]"),
        ("GRU", {f"a/{n}": s for n, s in KERAS_GRU.items()}, r"try a prefix from \['a/'\]"),
    ],
)
def test_wrong_weights_are_refused_under_their_own_names(kind, shapes, message):
    with pytest.raises(ValueError, match=message):
        getattr(mr, kind).from_state_dict({name: np.ones(shape) for name, shape in shapes.items()})
