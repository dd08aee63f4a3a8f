"""Switches a model's recurrent modules to our kernels, by changing their class and nothing else."""

import functools
import warnings
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from metalrnn.torch._binders import check_backend
from metalrnn.torch._modules import GRU, LSTM, RNN, GRUCell, LSTMCell, Recurrent, RNNCell

Model = TypeVar("Model", bound=nn.Module)

_OURS: dict[type[nn.Module], type[Recurrent]] = {
    nn.LSTM: LSTM,
    nn.GRU: GRU,
    nn.LSTMCell: LSTMCell,
    nn.GRUCell: GRUCell,
    nn.RNN: RNN,
    nn.RNNCell: RNNCell,
}


def convert(model: Model, backend: str | None = None) -> Model:
    """Run every LSTM, GRU and RNN in a model, and their cells, on our kernels.

    The modules change in place and keep their parameters, hooks and attributes, so an optimiser
    made earlier goes on working. One that has a `forward` of its own is left alone, with a warning.

    Args:
        model: Any module, a bare recurrent one included.
        backend: The name of the device that does the work. None follows the tensors.

    Returns:
        The same model.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    check_backend(backend)
    for name, module in model.named_modules():
        if reason := _obstacle(module):
            what = (
                f"{name or 'the model'} ({getattr(module, 'original_name', type(module).__name__)})"
            )
            warnings.warn(f"metalrnn.torch.convert left {what} alone: {reason}", stacklevel=2)
        elif _torch_class(type(module)):
            if not isinstance(module, Recurrent):
                module.__class__ = _class_for(module)
            module.backend = backend
    return model


def _torch_class(cls: type) -> type[nn.Module] | None:
    return next((theirs for theirs in _OURS if issubclass(cls, theirs)), None)


def _obstacle(module: nn.Module) -> str | None:
    """Why a recurrent module cannot be converted. None also for a module of any other kind."""
    if isinstance(module, torch.jit.ScriptModule):
        is_recurrent = getattr(module, "original_name", None) in [
            theirs.__name__ for theirs in _OURS
        ]
        return "TorchScript has compiled it" if is_recurrent else None
    theirs = _torch_class(type(module))
    if theirs is None or isinstance(module, Recurrent):
        return None
    if type(module).forward is not theirs.forward or "forward" in vars(module):
        ours = f"metalrnn.torch.{theirs.__name__}"
        return f"it has a forward of its own. To run that on our kernels, derive it from {ours}"
    return None


def _class_for(module: nn.Module) -> type:
    cls: type = type(module)
    if not parametrize.is_parametrized(module):
        return _converted(cls)
    # Torch gave it a class of its own, and goes back to that class's first base on removal.
    return type(cls.__name__, (_converted(cls.__bases__[0]),), dict(vars(cls)))


@functools.cache
def _converted(cls: type) -> type:
    """Ours in place of torch's class. A user's subclass keeps its own methods on top of ours."""
    if cls in _OURS:
        return _OURS[cls]

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (cls,), self.__getstate__()  # pickle cannot find a made class by name

    theirs = _torch_class(cls)
    assert theirs is not None
    members = {"__reduce_ex__": reduce, "__module__": cls.__module__, "__doc__": cls.__doc__}
    return type(cls.__name__, (cls, _OURS[theirs]), members)


def _blank(cls: type) -> object:
    """Pickles name this function: it must stay where it is."""
    return object.__new__(_converted(cls))
