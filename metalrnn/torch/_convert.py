"""Switches a model's recurrent modules to our kernels and back, by changing their class."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn

from metalrnn import _checks
from metalrnn.torch import _classes, _report
from metalrnn.torch._binders import check_backend
from metalrnn.torch._modules import Layers, Recurrent

Model = TypeVar("Model", bound=nn.Module)


def convert(
    model: Model, backend: str | None = None, *, strict: bool = False, recompute: bool = False
) -> Model:
    """Run every LSTM, GRU and RNN in a model, and their cells, on our kernels.

    The modules change in place and keep their parameters, hooks and attributes, so an optimiser
    made earlier goes on working. Each one that cannot be converted gets a warning, and so does a
    model that has none.

    Args:
        model: Any module, a bare recurrent one included.
        backend: The name of the device that does the work. None follows the tensors.
        strict: Raise `ValueError` in place of those warnings, and change nothing.
        recompute: Train the layers in less memory and more time. Cells have nothing to recompute.

    Returns:
        The same model.
    """
    _report.check_model(model)
    check_backend(backend)
    strict, recompute = _checks.flag("strict", strict), _checks.flag("recompute", recompute)
    chosen, problems = [], []
    for name, module in model.named_modules():
        if not _report.is_recurrent(module):
            continue
        if not isinstance(module, Recurrent) and (why := _report.obstacle(module)):
            problems.append(f"cannot convert {_described(name, module)}: {why}")
        else:
            chosen.append(module)
    if not chosen and not problems:
        problems.append(
            f"found nothing to convert in {_report.class_name(model)}: it holds no torch.nn.LSTM, "
            "GRU or RNN, and none of their cells"
        )
    if strict and problems:
        raise ValueError("with strict=True, metalrnn.torch.convert " + "; and ".join(problems))
    for problem in problems:  # first, since a warning may be raised as an error
        warnings.warn(f"metalrnn.torch.convert {problem}", stacklevel=2)
    for module in chosen:
        own = {"recompute": recompute} if isinstance(module, nn.RNNBase) else {}
        _to_ours(module, {"backend": backend, **own})
    return model


def revert(model: Model) -> Model:
    """Give every converted module the class that it had, in place, and return the model.

    A module that was built as one of ours becomes torch's. One whose own class derives from ours
    has nothing to go back to, and stays, with a warning.
    """
    for module, _ in _revert(model, stacklevel=3):
        # cuDNN wants the weights in one block. `reverted` leaves them, since a captured CUDA graph
        # may hold their addresses.
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
    return model


@contextlib.contextmanager
def reverted(model: Model) -> Iterator[Model]:
    """`revert` for a block. After it, the same modules are converted, each with its settings."""
    changed = _revert(model, stacklevel=4)
    try:
        yield model
    finally:
        for module, settings in changed:
            _to_ours(module, settings)


def _to_ours(module: nn.Module, settings: dict[str, Any]) -> None:
    if not isinstance(module, Recurrent):
        module.__class__ = _classes.converted_class(module, _blank)
    vars(module).update(settings)


def _revert(model: nn.Module, stacklevel: int) -> list[tuple[nn.Module, dict[str, Any]]]:
    """The modules that it changed, and the settings that they had."""
    _report.check_model(model)
    chosen: list[tuple[nn.Module, type, dict[str, Any]]] = []
    for name, module in model.named_modules():
        if not isinstance(module, Recurrent):
            continue
        if original := _classes.original_class(module):
            own = {"recompute": module.recompute} if isinstance(module, Layers) else {}
            chosen.append((module, original, {"backend": module.backend, **own}))
        else:
            warnings.warn(
                f"metalrnn.torch.revert cannot revert {_described(name, module)}: its class "
                "derives from ours. Derive it from torch.nn's instead, and convert it",
                stacklevel=stacklevel,
            )
    for module, original, settings in chosen:
        module.__class__ = original
        for name in settings:
            vars(module).pop(name, None)
    return [(module, settings) for module, _, settings in chosen]


def _described(name: str, module: nn.Module) -> str:
    return f"{name or 'the model'} ({_report.class_name(module)})"


def _blank(cls: type) -> object:
    """Pickles name this function: it must stay where it is."""
    return object.__new__(_classes.converted(cls, _blank))
