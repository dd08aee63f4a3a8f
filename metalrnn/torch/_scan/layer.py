"""`Scan`: checks a call's arguments, finds its trace, and runs it."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from metalrnn import _checks
from metalrnn.torch import _binders, _internals
from metalrnn.torch._scan import arguments, fused, traces
from metalrnn.torch._scan.explain import explanation
from metalrnn.torch._scan.fused import Loop
from metalrnn.torch._scan.trace import Forms, Trace, described, nested
from metalrnn.torch._scan.values import Value, replaced

_latest: "weakref.WeakKeyDictionary[Scan, Trace]" = weakref.WeakKeyDictionary()


class Scan(nn.Module):
    """Runs a cell over a sequence, in fused forward and backward kernels. It equals this loop:

        for x_t in x:
            state = cell(x_t, state, *constants)
            ys.append(output(state) if output else the first tensor of the state)

    Args:
        cell: A module or a function in ordinary torch. What cannot be fused raises
            `NotImplementedError`.
        output: Gives a step's output, a tensor or a tuple, from its new state.
        batch_first: Whether x, y and `resets` have the batch before time.
        reverse: Whether time runs from each row's last step to its first.
        backend: Names a device; None follows the tensors.
    """

    __module__ = "metalrnn.torch"

    def __init__(
        self,
        cell: Callable[..., Any],
        *,
        output: Callable[..., Any] | None = None,
        batch_first: bool = False,
        reverse: bool = False,
        backend: str | None = None,
    ) -> None:
        for name, function in ("cell", cell), ("output", cell if output is None else output):
            if not callable(function):
                raise TypeError(f"{name} must be a module or a function, got {described(function)}")
        _binders.check_backend(backend)
        super().__init__()
        self.cell, self.output, self.backend = cell, output, backend
        self.batch_first = _checks.flag("batch_first", batch_first)
        self.reverse = _checks.flag("reverse", reverse)

    def forward(
        self, x: Any, state: Any, *constants: Any, lengths: Any = None, resets: Any = None
    ) -> tuple[Any, Any]:
        """The outputs of all steps, and the final state.

        Args:
            x: A tensor (T, B, ...), or a tuple of them.
            state: A tensor (B, ...), or a tuple of them.
            constants: What the cell takes after the state, in every step.
            lengths: One integer a row, from 0 to T. The output is zero in the padding.
            resets: Booleans (T, B). True at t means that a new sequence starts there, from zeros.
        """
        run = _run
        if torch.compiler.is_compiling() or not _internals.is_plain_eager():
            run = torch.compiler.disable(_run)  # not at import, where it would load the compiler
        return run(self, x, state, constants, lengths, resets)

    def explain(self) -> str:
        """Print and return the latest call's phases, what it hoisted, and its Metal text."""
        if self not in _latest:
            raise RuntimeError("call the layer before explain(): a cell is traced on real tensors")
        print(text := explanation(_latest[self]))
        return text

    def extra_repr(self) -> str:
        options = {name: getattr(self, name) for name in ("batch_first", "reverse", "backend")}
        named = [] if isinstance(self.cell, nn.Module) else [getattr(self.cell, "__name__", "cell")]
        return ", ".join(named + [f"{name}={value!r}" for name, value in options.items() if value])


def _run(
    layer: Scan, x: Any, state: Any, constants: Any, lengths: Any, resets: Any
) -> tuple[Any, Any]:
    forms = Forms(layer.cell, layer.output, x, state, constants)
    survey = forms.survey()
    tensors = arguments.tensors_of(forms, [*survey.tensors.values()], layer.batch_first)
    (T, B), home = tensors.x[0].shape[:2], tensors.state[0].device
    binder = _binders.find(layer.backend, home)
    lengths = arguments.host_lengths(lengths, T, B)
    resets = arguments.time_major_resets(resets, tensors.x[0], layer.batch_first)
    with contextlib.ExitStack() as stack:
        if torch.amp.is_autocast_available(home.type) and torch.is_autocast_enabled(home.type):
            tensors = arguments.in_one_type(tensors)
            stack.enter_context(torch.autocast(home.type, enabled=False))
        arguments.check_types(tensors, binder)
        if 0 in (T, B) or (lengths is not None and not lengths.any()):
            y, final = traces.without_steps(forms, tensors)
        else:
            tensors, table, ends = arguments.bounded(
                tensors, lengths, resets, layer.reverse, binder
            )
            found = _latest[layer] = traces.find(forms, survey, tensors, binder)
            outputs, parts = fused.run(Loop(found, binder, layer.reverse, table, ends), tensors)
            y, final = nested(found.y, outputs, Value), nested(found.state, parts, Value)
    return replaced(y, Tensor, lambda part: part.transpose(0, 1)) if layer.batch_first else y, final
