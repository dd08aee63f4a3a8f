"""A module's parameters: made, checked, and read from a state dict."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metalrnn import _checks
from metalrnn._network import Network
from metalrnn._repeats import Repeats
from metalrnn.backend.parameters import layer_weights, named_shapes
from metalrnn.backend.protocol import Cell, Device, LayerSpec
from metalrnn.backend.resources import memory

_CELL_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class Parameters:
    """One set of values, which never changes: loading weights makes a new one."""

    def __init__(self, specs: Sequence[LayerSpec], arrays: dict[str, NDArray[Any]]) -> None:
        self.specs = specs
        self.arrays = arrays
        self._networks: dict[Device, Network] = {}
        self.repeats = Repeats()

    def on(self, device: Device) -> Network:
        """The network on a device, sent there on first use."""
        if device not in self._networks:
            there = {name: device.borrow(a, a.dtype) for name, a in self.arrays.items()}
            layers = [
                device.layer(spec, layer_weights(there, spec, index), frozen=True)
                for index, spec in enumerate(self.specs)
            ]
            self._networks[device] = Network(device, self.specs, layers)
        return self._networks[device]


def initial(specs: Sequence[LayerSpec], seed: int) -> Parameters:
    """Torch's initialisation: uniform within 1 / sqrt(H) of zero."""
    shapes, dtype = named_shapes(specs), specs[0].dtype
    nbytes = sum(map(math.prod, shapes.values())) * dtype.itemsize
    if nbytes > memory.PHYSICAL_BYTES:
        raise memory.too_large("the weights for this input_size and hidden_size", nbytes)
    rng, limit = np.random.default_rng(seed), specs[0].hidden_size ** -0.5
    arrays = {name: (2 * rng.random(shape, dtype) - 1) * limit for name, shape in shapes.items()}
    return Parameters(specs, arrays)


def loaded(specs: Sequence[LayerSpec], weights: Any) -> Parameters:
    """A copy of a state dict that has exactly the right names and shapes."""
    shapes, names = named_shapes(specs), _names(weights)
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
        arrays[name] = np.array(array, specs[0].dtype, order="C")
    return Parameters(specs, arrays)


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


def inferred_options(cell: Cell, weights: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
    """The constructor's arguments for these weights. `loaded` then checks them all."""
    gates = 4 if cell == "lstm" else 3
    shape = weights["weight_ih_l0"].shape
    if len(shape) != 2 or shape[0] % gates or 0 in shape:
        raise ValueError(
            f"weights['weight_ih_l0'] must have shape ({gates} * hidden_size, input_size) "
            f"for the {cell.upper()}; got {shape}"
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
    if cell == "lstm" and "weight_hr_l0" in weights:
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
    return _checks.floats(f"weights[{name!r}]", value)
