"""A short comparison with the golden reference, which a GPU must pass to be used unasked."""

import contextlib
import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metalrnn import refimpl, shaders
from metalrnn.backend import accuracy
from metalrnn.backend.errors import DeviceError
from metalrnn.backend.parameters import layer_weights, named_shapes
from metalrnn.backend.protocol import Array, Device, LayerSpec, State, Steps
from metalrnn.backend.resources import macos
from metalrnn.backend.resources.storage import cache_dir

_FLOAT32 = np.dtype(np.float32)
_SPECS = (
    LayerSpec("lstm", 7, 21, proj_size=0, directions=2, bias=True, dtype=_FLOAT32),
    LayerSpec("gru", 7, 21, proj_size=0, directions=2, bias=True, dtype=_FLOAT32),
)


def failure(device: Device) -> str | None:
    """Why the device cannot be trusted, or None.

    A pass is remembered until the shaders change, or macOS and with it Apple's shader compiler.
    """
    identity = repr((shaders.digest(), device.name, device.description, macos.version()))
    marker = cache_dir("selfcheck") / hashlib.sha256(identity.encode()).hexdigest()[:24]
    if marker.exists():
        return None
    for spec in _SPECS:
        if cause := layer_failure(device, spec, T=5, B=3):
            return cause
    with contextlib.suppress(OSError):
        marker.touch()
    return None


def layer_failure(device: Device, spec: LayerSpec, T: int, B: int) -> str | None:
    """What is wrong with both passes of one layer on random data, or None."""
    inputs, weights = _draw(spec, T, B)
    try:
        got = _run(device, spec, inputs, weights)
    except DeviceError as error:
        return str(error)
    tolerance = accuracy.TOLERANCE[spec.dtype]
    for name, want in _expected(spec, inputs, weights).items():
        miss = accuracy.error(got[name], want)
        if not miss <= tolerance:
            return f"the {spec.cell.upper()}'s {name} is off by {miss:.2g}, past {tolerance:g}"
    return None


_Named = dict[str, NDArray[Any]]


def _draw(spec: LayerSpec, T: int, B: int) -> tuple[_Named, _Named]:
    rng = np.random.default_rng(0)
    D, H, P = spec.directions, spec.hidden_size, spec.output_size
    shapes = {"x": (T, B, spec.input_size), "dy": (T, B, D * P), "h": (D, B, P), "dh": (D, B, P)}
    if spec.cell == "lstm":
        shapes |= {"c": (D, B, H), "dc": (D, B, H)}
    inputs: _Named = {n: rng.standard_normal(s).astype(spec.dtype) for n, s in shapes.items()}
    inputs["lengths"] = (T - np.arange(B) % T).astype(np.int32)
    inputs["resets"] = np.arange(T * B).reshape(T, B) % 7 == 6
    weights = {
        name: (rng.uniform(-1, 1, shape) / H**0.5).astype(spec.dtype)
        for name, shape in named_shapes([spec]).items()
    }
    if spec.bias:
        weights["bias_ih_l0"][2 * H] = 120  # a candidate far past where Metal's fast tanh is NaN
    return inputs, weights


def _run(device: Device, spec: LayerSpec, inputs: _Named, weights: _Named) -> _Named:
    def blank(like: NDArray[Any]) -> Array:
        return device.empty(like.shape, spec.dtype)

    def state(arrays: dict[str, Array], h: str, c: str) -> State:
        return State(arrays[h], arrays.get(c))

    given = {name: device.upload(a, a.dtype) for name, a in (inputs | weights).items()}
    like = {"y": "dy", "h": "h", "c": "c", "grad x": "x", "grad h0": "h", "grad c0": "c"}
    out = {name: blank(inputs[source]) for name, source in like.items() if source in inputs}
    grads = {name: blank(array) for name, array in weights.items()}
    saved = device.empty((*inputs["x"].shape[:2], device.saved_width(spec)), spec.dtype)

    layer = device.layer(spec, layer_weights(given, spec, 0), frozen=False)
    call = given["x"], state(given, "h", "c"), Steps(given["lengths"], given["resets"])
    layer.forward(*call, out["y"], state(out, "h", "c"), saved)
    incoming = given["dy"], state(given, "dh", "dc")
    grad_x, grad_initial = out["grad x"], state(out, "grad h0", "grad c0")
    layer.backward(*call, saved, *incoming, grad_x, grad_initial, layer_weights(grads, spec, 0))
    out |= {f"grad {name}": array for name, array in grads.items()}
    return {name: device.download(array) for name, array in out.items()}


def _expected(spec: LayerSpec, inputs: _Named, weights: _Named) -> _Named:
    x, steps = inputs["x"], (inputs["lengths"], inputs["resets"])
    dy, dh = inputs["dy"], inputs["dh"]
    if spec.cell == "lstm":
        state = inputs["h"], inputs["c"]
        y, (h, c) = refimpl.lstm_forward(weights, x, state, *steps)
        g = refimpl.lstm_backward(
            weights, x, state, *steps, grad_y=dy, grad_h=dh, grad_c=inputs["dc"]
        )
    else:
        (y, h), c = refimpl.gru_forward(weights, x, inputs["h"], *steps), None
        g = refimpl.gru_backward(weights, x, inputs["h"], *steps, grad_y=dy, grad_h=dh)
    results = {"y": y, "h": h, "c": c, "grad x": g.x, "grad h0": g.h0, "grad c0": g.c0}
    results |= {f"grad {name}": array for name, array in g.weights.items()}
    return {name: array for name, array in results.items() if array is not None}
