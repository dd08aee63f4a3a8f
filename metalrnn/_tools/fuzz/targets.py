"""One interface over whatever is fuzzed: a device, torch, or someone else's LSTM."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

import metalrnn as mr
from metalrnn._tools.fuzz import arguments, arrays
from metalrnn._tools.fuzz.arrays import Array
from metalrnn._tools.fuzz.case import Recurrent
from metalrnn._tools.fuzz.compare import Wrong
from metalrnn.backend import registry

# By name: "y", "h" and "c"; or "grad_x", "grad_h0", "grad_c0" and "grad_" + a parameter's name.
Results: TypeAlias = dict[str, Array]

TORCH_DEVICES = ("cpu", "cuda", "mps")


class TargetError(Exception):
    """The target cannot be opened, or cannot run what is asked of it."""


class Refused(Exception):
    """The target says that it lacks what a call needs."""


class Target(NamedTuple):
    """What to fuzz, as the command line names it. `source` wins over `device`."""

    device: str = "auto"
    source: str | None = None  # "torch:DEVICE" or "package.module:factory"


class Abilities(NamedTuple):
    """What cases are drawn for a target."""

    name: str
    kinds: tuple[str, ...]  # of calls
    float64: bool = True
    kernels: tuple[str, ...] = ()
    device: str | None = None  # its name, if the target is one of our devices

    @property
    def is_library(self) -> bool:
        """Whether it is metalrnn itself, and so is held to all of its promises."""
        return self.device is not None


class Interface(NamedTuple):
    """How a target's modules are called, for a reproduction."""

    uses_torch: bool
    packs: bool = False  # lengths go in as a PackedSequence, not by keyword


# Assumed of a target that cannot even be constructed.
USUAL_INTERFACE = Interface(uses_torch=True, packs=True)


class TargetModule(Protocol):
    """One module of the target."""

    interface: Interface

    def load(self, weights: dict[str, Array]) -> None: ...

    def run(
        self, call: Recurrent, inputs: dict[str, Array], seed: int | None
    ) -> tuple[Results, Callable[[], Results]]:
        """The forward pass, and a function that runs the backward pass."""


class DeviceTarget:
    """metalrnn on one device."""

    def __init__(self, name: str) -> None:
        device = registry.get(name)
        self.device = device.name
        self.abilities = Abilities(
            f"{device.name} ({device.description})",
            ("lstm", "gru", "gates", "program"),
            np.dtype("float64") in device.dtypes,
            tuple(sorted(device.kernels())),
            device.name,
        )

    def network(self, call: Recurrent) -> TargetModule:
        make: Callable[..., Any] = mr.LSTM if call.kind == "lstm" else mr.GRU
        options = call.constructor() | {"device": self.device, "dtype": call.dtype}
        return ArrayModule(make(call.input_size, call.hidden_size, **options), self.device)


class FactoryTarget:
    """Callables that take the arguments of `torch.nn.LSTM` or `torch.nn.GRU`, by cell."""

    def __init__(self, name: str, factories: dict[str, Callable[..., Any]]) -> None:
        self._factories = factories
        self.abilities = Abilities(name, tuple(factories))

    def network(self, call: Recurrent) -> TargetModule:
        module = self._construct(call)
        if "torch" in sys.modules and isinstance(module, sys.modules["torch"].nn.Module):
            from metalrnn._tools.fuzz.torch_module import TorchModule

            return TorchModule(module, call.dtype)
        if call.dtype != "float32":
            raise Refused(call.dtype)
        return ArrayModule(module, None)

    def _construct(self, call: Recurrent) -> Any:
        factory = functools.partial(self._factories[call.kind], call.input_size, call.hidden_size)
        try:
            try:
                return factory(**call.constructor())
            except TypeError:  # it may lack only options that this call does not use
                return factory(**call.changed_options())
        except (TypeError, ValueError, AssertionError) as error:
            raise Refused(f"{type(error).__name__}: {error}") from error


def open_target(target: Target) -> DeviceTarget | FactoryTarget:
    if target.source is None:
        return DeviceTarget(target.device)
    module, _, attribute = target.source.partition(":")
    if module == "torch" and attribute in TORCH_DEVICES:
        from metalrnn._tools.fuzz.torch_module import torch_factories

        return FactoryTarget(target.source, torch_factories(attribute))
    if not module or not attribute or module == "torch":
        choices = ", ".join(f"torch:{device}" for device in TORCH_DEVICES)
        raise TargetError(f"a target must be {choices} or package.module:factory")
    found = functools.reduce(getattr, attribute.split("."), importlib.import_module(module))
    if not callable(found):
        raise TargetError(f"{attribute} must be callable, got {type(found).__name__}")
    return FactoryTarget(target.source, {"gru" if "gru" in attribute.lower() else "lstm": found})


class ArrayModule:
    """A module with the interface of `metalrnn.LSTM` or `metalrnn.GRU`."""

    interface = Interface(uses_torch=False)

    def __init__(self, module: Any, device: str | None) -> None:
        self._module, self._device = module, device

    def load(self, weights: dict[str, Array]) -> None:
        self._module.load_state_dict(weights)

    def run(
        self, call: Recurrent, inputs: dict[str, Array], seed: int | None
    ) -> tuple[Results, Callable[[], Results]]:
        given, size = self._contain(call, inputs)
        state = (given["h0"], given["c0"]) if "c0" in given else given.get("h0")
        controls = {name: given[name] for name in ("lengths", "resets") if name in given}
        if call.mode == "inference":
            (y, final), tape = self._module(given["x"], state, **controls), None
        else:
            options = controls | {"training": call.mode == "training", "seed": seed}
            y, final, tape = self._module.forward(given["x"], state, **options)

        def backward() -> Results:
            g = self._module.backward(tape, **{name: given[name] for name in call.gradients})
            states = [name for name in ("h0", "c0") if getattr(g, name, None) is not None]
            found = {"x": g.x, **{name: getattr(g, name) for name in states}, **g.weights}
            return _read(call, {f"grad_{name}": value for name, value in found.items()}, size)

        states = dict(zip("hc", final, strict=True)) if call.kind == "lstm" else {"h": final}
        return _read(call, {"y": y, **states}, size), backward

    def _contain(self, call: Recurrent, inputs: dict[str, Array]) -> tuple[dict[str, Any], Any]:
        """The arguments in the call's container, and their bounded size if they have one."""
        if call.container == "array" or self._device is None:
            return inputs, None
        given = {name: arrays.as_tensor(data, self._device) for name, data in inputs.items()}
        if call.container == "tensor":
            return given, None
        size = call.batch if call.container == "bounded batch" else call.steps
        rows = arrays.bounded_rows(size, self._device)
        for name, data in inputs.items():
            if (axis := arguments.bounded_axis(call, name)) is not None:
                given[name] = arrays.bounded(data, axis, rows)
        return given, rows.shape[0]


def _read(call: Recurrent, results: dict[str, Any], size: Any) -> Results:
    results = {name: value for name, value in results.items() if value is not None}
    for name, value in results.items():
        axis = None if size is None else arguments.bounded_axis(call, name)
        if axis is not None and str(value.shape[axis]) != str(size):
            detail = f"axis {axis} has size {value.shape[axis]}, wanted {size}"
            claim = f"str({{raw}}.shape[{axis}]) == '{size}'"
            raise Wrong(name, detail, claim, "a bounded size was lost")
    return {name: np.asarray(value) for name, value in results.items()}
