"""Opens whatever is fuzzed: one of our devices, torch, or someone else's modules."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

import metalrnn as mr
from metalrnn._tools.fuzz import cells
from metalrnn._tools.fuzz.array_module import ArrayModule
from metalrnn._tools.fuzz.case import Recurrent
from metalrnn._tools.fuzz.protocol import (
    MLX_TARGETS,
    OUR_MLX,
    Abilities,
    Refused,
    Target,
    TargetError,
    TargetModule,
    is_drop_in,
)
from metalrnn.backend import registry

TORCH_DEVICES = ("cpu", "cuda", "mps")


class DeviceTarget:
    """metalrnn on one device."""

    def __init__(self, name: str, random_cells: bool = False) -> None:
        device = registry.get(name)
        self.device = device.name
        self.abilities = Abilities(
            f"{device.name} ({device.description})",
            (*cells.CELLS, "gates", "program"),
            np.dtype("float64") in device.dtypes,
            tuple(sorted(device.kernels())),
            device.name,
        )
        if random_cells:  # each has kernels of its own
            importlib.import_module("metalrnn.torch")
            self.abilities = self.abilities._replace(kinds=("cell",), kernels=())

    def module(self, call: Recurrent) -> TargetModule:
        make = getattr(mr, call.cell.class_name)
        options = call.constructor() | {"device": self.device, "dtype": call.dtype}
        options["weight_dtype"] = call.weight_dtype or None
        return ArrayModule(make(call.input_size, call.hidden_size, **options), self.device)


class FactoryTarget:
    """For each cell, a callable that takes the arguments of its class in `torch.nn`."""

    def __init__(self, name: str, factories: dict[str, Callable[..., Any]]) -> None:
        self._factories = factories
        are_drop_in = all(map(is_drop_in, factories.values()))
        self.abilities = Abilities(name, tuple(factories), is_drop_in=are_drop_in)

    def module(self, call: Recurrent) -> TargetModule:
        module = self._construct(call)
        if "torch" in sys.modules and isinstance(module, sys.modules["torch"].nn.Module):
            from metalrnn._tools.fuzz.torch_module import TorchModule

            return TorchModule(module, call.weight_dtype or call.dtype)
        if call.dtype != "float32":
            raise Refused(call.dtype)
        return ArrayModule(module, None)

    def _construct(self, call: Recurrent) -> Any:
        factory = functools.partial(self._factories[call.kind], call.input_size, call.hidden_size)
        if call.weight_dtype and self.abilities.name in MLX_TARGETS:
            factory = functools.partial(factory, weight_dtype=call.weight_dtype)
        try:
            try:
                return factory(**call.constructor())
            except TypeError:  # it may lack only options that this call does not use
                return factory(**call.changed_options())
        except (TypeError, ValueError, AssertionError) as error:
            raise Refused(f"{type(error).__name__}: {error}") from error


def open_target(target: Target) -> DeviceTarget | FactoryTarget:
    if target.source is None:
        return DeviceTarget(target.device, target.cells)
    module, _, attribute = target.source.partition(":")
    if module == "torch" and attribute in TORCH_DEVICES:
        from metalrnn._tools.fuzz.torch_module import torch_factories

        return FactoryTarget(target.source, torch_factories(attribute))
    if target.source in MLX_TARGETS:
        return _mlx_target(target.source)
    if not module or not attribute or module in ("torch", "mlx", OUR_MLX):
        choices = ", ".join([*(f"torch:{device}" for device in TORCH_DEVICES), *MLX_TARGETS])
        raise TargetError(f"a target must be {choices} or package.module:factory")
    found = functools.reduce(getattr, attribute.split("."), importlib.import_module(module))
    if not callable(found):
        raise TargetError(f"{attribute} must be callable, got {type(found).__name__}")
    return FactoryTarget(target.source, dict.fromkeys(cells.of_factory(attribute, found), found))


def _mlx_target(source: str) -> FactoryTarget:
    importlib.import_module(OUR_MLX)  # if MLX is missing, this says what to install
    from metalrnn._tools.fuzz import mlx_module

    factories: dict[str, Callable[..., Any]] = {
        kind: functools.partial(getattr(mlx_module, cell.class_name), device=source)
        for kind, cell in cells.CELLS.items()
    }
    target = FactoryTarget(source, factories)
    target.abilities = mlx_module.abilities(source)
    return target
