"""A short comparison with the golden reference, which a GPU must pass to be used unasked."""

import contextlib
import hashlib
from itertools import product

import numpy as np

from metalrnn import shaders
from metalrnn.backend import accuracy, cells
from metalrnn.backend.errors import DeviceError
from metalrnn.backend.protocol import Device
from metalrnn.backend.resources import macos
from metalrnn.backend.resources.storage import cache_dir, place_to_write, places_to_read
from metalrnn.backend.sample import HostArray, Sample, Trial
from metalrnn.backend.spec import LayerSpec
from metalrnn.backend.weight_types import NARROW
from metalrnn.refimpl.golden.functions import run_named

_SPECS = [
    LayerSpec(cell, 7, 21, proj_size=0, directions=2, bias=True, dtype=np.dtype(np.float32))
    for cell in cells.BY_NAME.values()
]
_SPECS += [_SPECS[0]._replace(matrix_type=kind) for kind in NARROW]


def failure(device: Device) -> str | None:
    """Why the device cannot be trusted, or None.

    A pass is remembered until the shaders change, or macOS and with it Apple's shader compiler.
    """
    identity = repr((shaders.digest(), device.name, device.description, macos.version()))
    marker = cache_dir("selfcheck") / hashlib.sha256(identity.encode()).hexdigest()[:24]
    if places_to_read(marker):
        return None
    for spec, T in product(_SPECS, (5, 1)):  # a single step has a kernel of its own
        if cause := layer_failure(device, spec, T, B=3):
            return cause
    with contextlib.suppress(OSError):
        place_to_write(marker).touch()
    return None


def layer_failure(device: Device, spec: LayerSpec, T: int, B: int) -> str | None:
    """What is wrong with training and inference of one layer on random data, or None."""
    sample = Sample(spec, T, B)
    if spec.bias:  # two units' gates go far past where Metal's fast tanh is NaN
        sample.weights["bias_ih_l0"].reshape(-1, spec.hidden_size)[:, :2] = -120, 50
    try:
        trial = Trial(device, sample)
        results, inferred = trial.results(), trial.inferred()
    except DeviceError as error:
        return str(error)
    tolerance, expected = accuracy.TOLERANCE[spec.dtype], [*_expected(sample).items()]
    expected += [(f"{name} in inference", want) for name, want in expected[: len(inferred)]]
    for got, (name, want) in zip(results + inferred, expected, strict=True):
        miss = accuracy.error(got, want)
        if not miss <= tolerance:
            return f"the {spec.cell.name.upper()}'s {name} is off by {miss:.2g}, past {tolerance:g}"
    return None


def _expected(sample: Sample) -> dict[str, HostArray]:
    """In the order of `Trial.results`."""
    inputs = sample.weights, sample.x, tuple(sample.state), sample.lengths, sample.resets
    cell = sample.network.first.cell.name
    y, final, g = run_named(cell, *inputs, sample.grad_y, tuple(sample.grad_state))
    results: dict[str, HostArray | None] = {"y": y, **dict(zip("hc", final, strict=False))}
    results |= {"grad x": g.x, "grad h0": g.h0, "grad c0": g.c0}
    results |= {f"grad {name}": g.weights[name] for name in sample.weights}
    return {name: array for name, array in results.items() if array is not None}
