"""Switches a model's recurrent layers to our kernels and back, by changing their class."""

import functools
import inspect
import re
import warnings
from typing import Any, TypeVar

import mlx.nn as nn

from metalrnn.mlx._layers import OURS, Fused, cell_of
from metalrnn.mlx._routes import check_backend

Model = TypeVar("Model", bound=nn.Module)

_RECURRENT_NAME = re.compile("lstm|gru|rnn", re.IGNORECASE)

# For each of our classes and each that was made here, the class that it stands in for.
_ORIGINALS = {ours: theirs for theirs, ours in OURS.items()}


def convert(model: Model, backend: str | None = None) -> Model:
    """Run every LSTM, GRU and RNN in a model on our kernels.

    The layers change in place and keep their parameters, so optimisers and weight files go on
    working. Each one that is skipped gets a warning, and so does a model that has none.

    Args:
        model: Any module, a bare recurrent layer included.
        backend: "cpu", "gpu" or "emulator". None follows MLX's default device.

    Returns:
        The same model.
    """
    modules = _named_modules(model)
    check_backend(backend)
    chosen: list[Any] = []
    problems = []
    for name, module in modules:
        if why := _obstacle(module):
            problems.append(f"skipped {name}: {why}")
        elif isinstance(module, (Fused, *OURS)):
            chosen.append(module)
    if not chosen and not problems:
        problems.append(
            f"found nothing to convert in {type(model).__name__}: "
            "it holds no mlx.nn.LSTM, GRU or RNN"
        )
    for problem in problems:  # first, since a warning may be raised as an error
        warnings.warn(f"metalrnn.mlx.convert {problem}", stacklevel=2)
    for module in chosen:
        if not issubclass(type(module), Fused):
            module.__class__ = _converted(module.__class__)
        module.backend = backend
    return model


def revert(model: Model) -> Model:
    """Give every converted layer the class that it had, in place, and return the model.

    A layer that was built as one of ours becomes MLX's. A `Bidirectional`, or a class that derives
    from ours, has nothing to go back to, and stays, with a warning.
    """
    ours: list[tuple[str, Any]] = [
        (name, module) for name, module in _named_modules(model) if isinstance(module, Fused)
    ]
    for name, module in ours:
        if type(module) not in _ORIGINALS:
            message = f"metalrnn.mlx.revert skipped {name}: mlx.nn has no such class"
            warnings.warn(message, stacklevel=2)
    for _, module in ours:
        if original := _ORIGINALS.get(type(module)):
            module.__class__ = original
            vars(module).pop("backend", None)
    return model


def _named_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an mlx.nn.Module, got {type(model).__name__}")
    found = {id(module): (name or "the model", module) for name, module in model.named_modules()}
    return [(f"{name} ({type(module).__name__})", module) for name, module in found.values()]


def _obstacle(module: nn.Module) -> str | None:
    """Why a module that is recurrent, or looks it, cannot run on the kernels."""
    advice = "Call metalrnn.mlx.lstm or metalrnn.mlx.gru in its __call__"
    if not issubclass(type(module), tuple(OURS)):
        is_leaf = len(module.modules()) == 1 and bool(module.parameters())
        if is_leaf and _RECURRENT_NAME.search(type(module).__name__):
            return f"it does not derive from a layer of mlx.nn. {advice}"
        return None
    if cell_of(module) is None:
        return f"the kernels have tanh and mlx.nn.relu, and not {module.nonlinearity!r}"
    if isinstance(module, Fused):
        return None
    if not _reaches_mlxs_call(type(module)):
        return f"it has a __call__ of its own that does not use super().__call__. {advice}"
    if hasattr(module, "backend"):
        return "our class needs its attribute 'backend' for something else"
    return None


def _mlx_class(cls: type) -> type:
    return next(theirs for theirs in OURS if issubclass(cls, theirs))


def _reaches_mlxs_call(cls: type) -> bool:
    """Whether each `__call__` above MLX's names the next one through `super()`, as ours needs."""
    bases = cls.__mro__[: cls.__mro__.index(_mlx_class(cls))]
    calls = [inspect.unwrap(vars(base)["__call__"]) for base in bases if "__call__" in vars(base)]
    return all(
        inspect.isfunction(call) and {"super", "__call__"} <= set(call.__code__.co_names)
        for call in calls
    )


@functools.cache
def _converted(cls: type) -> type:
    """Ours in place of MLX's class. A user's subclass keeps its own methods on top of ours."""
    if cls in OURS:
        return OURS[cls]

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (cls,), vars(self), None, iter(self.items())  # a made class has no name

    members = {"__reduce_ex__": reduce, "__module__": cls.__module__, "__doc__": cls.__doc__}
    made = type(cls.__name__, (cls, OURS[_mlx_class(cls)]), members)
    _ORIGINALS[made] = cls
    return made


def _blank(cls: type) -> object:
    """Pickles name this function: it must stay where it is."""
    return dict.__new__(_converted(cls))
