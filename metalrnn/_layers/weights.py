"""A module's parameters: made, checked, and read from a state dict with torch's names."""

import math
import sys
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
from metalrnn.backend.spec import LayerSpec, NetworkSpec

CELL_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class DeviceWeights(NamedTuple):
    """Weights on a device. `layouts` and `bindings` cover `weights` and then `packed`."""

    weights: list[Array]
    packed: list[Array]
    layouts: list[Layout | None]
    bindings: list[Binding]


class Parameters:
    """One set of values, which never changes: loading weights makes a new one."""

    def __init__(self, network: NetworkSpec, arrays: dict[str, NDArray[Any]]) -> None:
        self.arrays = arrays  # as kernels read them: see `WeightType`
        self._network = network
        self._sent: dict[Device, DeviceWeights] = {}

    def values(self) -> dict[str, NDArray[Any]]:
        """A copy of each parameter, in the type that the module computes in."""
        type_of, shapes = self._network.first.type_of, self._network.weight_shapes()
        return {name: type_of(name).widened(a, shapes[name]) for name, a in self.arrays.items()}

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
    arrays = {
        name: _stored(network.first, name, (2 * rng.random(shape, dtype) - 1) * limit)
        for name, shape in shapes.items()
    }
    return Parameters(network, arrays)


def loaded(network: NetworkSpec, weights: Any) -> Parameters:
    """A copy of a state dict that has exactly the right names and shapes."""
    shapes, names = network.weight_shapes(), names_of(weights)
    check_names([n for n in shapes if n not in names], [n for n in names if n not in shapes])
    arrays = {}
    for name, shape in shapes.items():
        array = host_array(name, weights[name])
        _checks.shape(f"weights[{name!r}]", array.shape, shape)
        arrays[name] = _stored(network.first, name, array)
    return Parameters(network, arrays)


def _stored(spec: LayerSpec, name: str, values: NDArray[Any]) -> NDArray[Any]:
    """A copy of a parameter, rounded to its type."""
    if not (narrow := spec.type_of(name)):
        return np.array(values, spec.dtype, order="C")
    if misfit := narrow.misfit(values):
        raise ValueError(
            f"weights[{name!r}] does not fit weight_dtype={narrow.name.lower()!r}, which takes "
            f"{misfit[1]}; got {misfit[0]:g}"
        )
    return narrow.narrowed(values)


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
    while any(f"{name}_l{layers}" in weights for name in CELL_NAMES):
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


def names_of(weights: Any) -> dict[Any, None]:
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must map names to arrays, got a {type(weights).__name__}")
    return dict.fromkeys(weights)


def check_names(missing: list[str], unexpected: list[Any]) -> None:
    if missing or unexpected:
        faults = [f"missing {missing}"] * bool(missing)
        faults += [f"unexpected {unexpected}"] * bool(unexpected)
        raise ValueError(f"weights has the wrong names: {' and '.join(faults)}")


def host_array(name: str, value: Any) -> NDArray[Any]:
    if hasattr(value, "detach") and value.is_floating_point():
        # A torch tensor may want a gradient, live on a GPU, or have a type that NumPy lacks.
        value = value.detach().cpu()
        value = value.float() if value.element_size() < 4 else value
    return _checks.array(f"weights[{name!r}]", widened(value), "f", "floats")


def widened(value: Any) -> Any:
    """Another library's bfloat16, which NumPy lacks, as float32. Anything else stays as it is."""
    dtype = str(getattr(value, "dtype", ""))
    if dtype == "mlx.core.bfloat16":
        return value.astype(sys.modules["mlx.core"].float32)
    return np.asarray(value).astype(np.float32) if "bfloat16" in dtype else value
