"""Says which of a model's recurrent modules run on our kernels, and why the others do not."""

import re
from dataclasses import dataclass

import torch
from torch import nn

from metalrnn.torch import _classes, _install
from metalrnn.torch._modules import Recurrent

_RECURRENT_NAME = re.compile(r"(lstm|gru|rnn)_?(cell|layer)?$", re.IGNORECASE)


@dataclass(frozen=True)
class Report:
    """A model's recurrent modules, by their names in `named_modules`. Print it for a table.

    Attributes:
        converted: Those that have been converted.
        skipped: Torch's recurrent modules that have not, each with the reason.
        hand_written: Modules whose class is named like a recurrent one, but that hold none of
            torch's. This is a guess, so `strict` ignores it.
    """

    converted: list[str]
    skipped: dict[str, str]
    hand_written: list[str]

    def __str__(self) -> str:
        rows = [(name, "converted") for name in self.converted]
        rows += [(name, f"skipped: {why}") for name, why in self.skipped.items()]
        rows += [
            (name, "hand-written: it holds no module of torch's") for name in self.hand_written
        ]
        if not rows:
            return "The model has no LSTM, GRU or RNN, and none of their cells."
        rows = [("Module", "Status"), *((name or "(the model)", status) for name, status in rows)]
        width = max(len(name) for name, _ in rows)
        return "\n".join(f"{name:<{width}}  {status}" for name, status in rows)


def report(model: nn.Module) -> Report:
    """Which recurrent modules of a model are converted now, and why the others are not."""
    check_model(model)
    waiting = "convert has not been called on it"
    if _install.is_installed():
        waiting += ", but install() runs it on our kernels"
    found = Report([], {}, [])
    for name, module in model.named_modules():
        if isinstance(module, Recurrent):
            found.converted.append(name)
        elif is_recurrent(module):
            found.skipped[name] = obstacle(module) or waiting
        elif _looks_hand_written(module) and not _is_inside(name, found.hand_written):
            found.hand_written.append(name)
    return found


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def class_name(module: nn.Module) -> str:
    return str(getattr(module, "original_name", type(module).__name__))


def is_recurrent(module: nn.Module) -> bool:
    """Whether it is one of torch's recurrent modules, in any form."""
    if isinstance(module, torch.jit.ScriptModule):
        is_named = class_name(module) in [theirs.__name__ for theirs in _classes.OURS]
        return is_named or hasattr(module, "weight_ih_l0")
    return isinstance(module, nn.RNNBase | nn.RNNCellBase) or _is_quantised(module)


def obstacle(module: nn.Module) -> str | None:
    """Why a recurrent module that is not ours cannot be converted, if it cannot."""
    advice = "metalrnn.torch.install() reaches torch's operator wherever it is called"
    if isinstance(module, torch.jit.ScriptModule):
        return f"TorchScript has compiled it. {advice}"
    if _is_quantised(module):
        return "it is quantised, and our kernels take floats"
    if _classes.torch_class(type(module)) is None:
        return (
            f"it derives from torch's base class alone, and not from an LSTM, GRU or RNN. {advice}"
        )
    if "forward" in vars(module):
        return f"the instance has a forward of its own. {advice}"
    if not _classes.reaches_torchs_forward(type(module)):
        return f"it has a forward of its own that does not call super().forward. {advice}"
    if names := _classes.clashing_names(module):
        return f"our class needs its attribute {names[0]!r} for something else. {advice}"
    return None


def _is_quantised(module: nn.Module) -> bool:
    is_torchs = type(module).__module__.startswith("torch.ao.nn.quantized.dynamic")
    return is_torchs and hasattr(module, "hidden_size")


def _looks_hand_written(module: nn.Module) -> bool:
    return (
        _RECURRENT_NAME.search(class_name(module)) is not None
        and next(module.parameters(), None) is not None
        and not any(map(is_recurrent, module.modules()))
    )


def _is_inside(name: str, parents: list[str]) -> bool:
    return any(not parent or name.startswith(f"{parent}.") for parent in parents)
