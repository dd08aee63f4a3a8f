"""A module's parameters: made, checked, and read from a state dict."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from metalrnn import _checks
from metalrnn.backend import programs
from metalrnn.backend.arrays import Array
from metalrnn.backend.cell import Cell
from metalrnn.backend.layout import Layout
from metalrnn.backend.program import FIRST_WEIGHT
from metalrnn.backend.protocol import Binding, Device
from metalrnn.backend.resources import memory
from metalrnn.backend.spec import NetworkSpec

_CELL_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class DeviceWeights(NamedTuple):
    """Weights on a device. `layouts` and `bindings` cover `weights` and then `packed`."""

    weights: list[Array]
    packed: list[Array]
    layouts: list[Layout | None]
    bindings: list[Binding]


class Parameters:
    """One set of values, which never changes: loading weights makes a new one."""

    def __init__(self, network: NetworkSpec, arrays: dict[str, NDArray[Any]]) -> None:
        self.arrays = arrays
        self._network = network
        self._sent: dict[Device, DeviceWeights] = {}

    def on(self, device: Device) -> DeviceWeights:
        """The weights on a device, sent and packed on first use."""
        if device not in self._sent:
            weights = [device.borrow(array, array.dtype) for array in self.arrays.values()]
            inputs = [*[None] * FIRST_WEIGHT, *weights]
            packed = programs.run(device, self._network, "pack", "TBF", inputs)
            self._sent[device] = DeviceWeights(weights, packed, *device.bind(weights + packed))
        return self._sent[device]


def initial(network: NetworkSpec, seed: int) -> Parameters:
    """Torch's initialisation: uniform within 1 / sqrt(H) of zero."""
    shapes, dtype = network.weight_shapes(), network.first.dtype
    nbytes = sum(map(math.prod, shapes.values())) * dtype.itemsize
    if nbytes > memory.PHYSICAL_BYTES:
        raise memory.too_large("the weights for this input_size and hidden_size", nbytes)
    rng, limit = np.random.default_rng(seed), network.first.hidden_size**-0.5
    arrays = {name: (2 * rng.random(shape, dtype) - 1) * limit for name, shape in shapes.items()}
    return Parameters(network, arrays)


def loaded(network: NetworkSpec, weights: Any) -> Parameters:
    """A copy of a state dict that has exactly the right names and shapes."""
    shapes, names = network.weight_shapes(), _names(weights)
    missing = [name for name in shapes if name not in names]
    unexpected = [name for name in names if name not in shapes]
    if missing or unexpected:
        faults = [f"missing {missing}"] * bool(missing)
        faults += [f"unexpected {unexpected}"] * bool(unexpected)
        raise ValueError(f"weights has the wrong names: {' and '.join(faults)}")
    arrays = {}
    for name, shape in shapes.items():
        array = _host_array(name, weights[name])
        _checks.shape(f"weights[{name!r}]", array.shape, shape)
        arrays[name] = np.array(array, network.first.dtype, order="C")
    return Parameters(network, arrays)


def selected(weights: Any, prefix: Any) -> dict[str, NDArray[Any]]:
    """The entries under `prefix`, without it, and with a cell's names as those of layer 0."""
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, got a {type(prefix).__name__}")
    names = [name for name in _names(weights) if isinstance(name, str)]
    chosen = {name.removeprefix(prefix): name for name in names if name.startswith(prefix)}
    if "weight_ih" in chosen and "weight_ih_l0" not in chosen:
        chosen = {key + "_l0" * (key in _CELL_NAMES): name for key, name in chosen.items()}
    if "weight_ih_l0" not in chosen:
        found = [m[1] for name in names if (m := re.fullmatch(r"(.*)weight_ih(_l0)?", name))]
        hint = f"try a prefix from {found}" if found else f"its first names are {names[:8]}"
        raise ValueError(
            f"weights has no weight_ih_l0 or weight_ih under prefix {prefix!r}: {hint}"
        )
    return {key: _host_array(name, weights[name]) for key, name in chosen.items()}


def inferred_options(
    cell: Cell, title: str, projects: bool, weights: Mapping[str, NDArray[Any]]
) -> dict[str, Any]:
    """The constructor's arguments for these weights. `loaded` then checks them all."""
    gates = cell.gates
    shape = weights["weight_ih_l0"].shape
    if len(shape) != 2 or shape[0] % gates or 0 in shape:
        raise ValueError(
            f"weights['weight_ih_l0'] must have shape ({gates} * hidden_size, input_size) "
            f"for the {title}; got {shape}"
        )
    layers = 1
    while any(f"{name}_l{layers}" in weights for name in _CELL_NAMES):
        layers += 1
    options = {
        "input_size": shape[1],
        "hidden_size": shape[0] // gates,
        "num_layers": layers,
        "bias": any(name.startswith("bias_") for name in weights),
        "bidirectional": any(name.endswith("_reverse") for name in weights),
    }
    if projects and "weight_hr_l0" in weights:
        options["proj_size"] = len(np.atleast_1d(weights["weight_hr_l0"]))
    return options


def _names(weights: Any) -> dict[Any, None]:
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must map names to arrays, got a {type(weights).__name__}")
    return dict.fromkeys(weights)


def _host_array(name: str, value: Any) -> NDArray[Any]:
    if hasattr(value, "detach") and value.is_floating_point():
        # A torch tensor may want a gradient, live on a GPU, or have a type that NumPy lacks.
        value = value.detach().cpu()
        value = value.float() if value.element_size() < 4 else value
    return _checks.array(f"weights[{name!r}]", value, "f", "floats")
