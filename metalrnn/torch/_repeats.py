"""Serves a call that differs from one of a module's recent ones only in its tensors' values.

A stream makes thousands of those, and checking and wrapping the arguments would cost three times
as much as the kernel.
"""

import weakref
from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.autograd import forward_ad

from metalrnn._shelf import Shelf
from metalrnn.torch import _autograd, _engine, _places
from metalrnn.torch._call import FIRST_WEIGHT, Inputs, Options
from metalrnn.torch._engine import Plan
from metalrnn.torch._passes import ReplayedPasses
from metalrnn.torch._resident import Resident

_MOST_REPEATS = 4  # of a module. A call that is none of them is compared with each

# What `Options` is made from. A cell lacks some.
_SETTINGS = (
    *("input_size", "hidden_size", "proj_size", "num_layers", "bidirectional", "bias"),
    *("batch_first", "dropout", "training", "backend"),
)


class _Repeat:
    """A call without its values. It holds no tensor, and no reference to the module."""

    def __init__(self, module: nn.Module, names: Sequence[str], plan: Plan, inputs: Inputs) -> None:
        h, c, attributes = *inputs[1:3], vars(module)
        self._get_settings = itemgetter(*[name for name in _SETTINGS if name in attributes])
        self._settings = self._get_settings(attributes)
        self._names, self._get_weights = names, itemgetter(*names)
        self._absent = [name for name in names if module._parameters[name] is None]
        self._weight_count = len(inputs) - FIRST_WEIGHT
        self._state_type: type = type(None) if h is None else Tensor if c is None else tuple
        self._state_count = (h is not None) + (c is not None)
        self._has_resets = inputs[4] is not None
        self._nones = (None,) * (3 - self._state_count)  # the rest of the state, and the lengths
        self._grad_enabled, self._recorded = is_grad_enabled(), _autograd.wants_gradient(inputs)
        self._passes = ReplayedPasses(plan, inputs)

    def serve(
        self, attributes: dict[str, Any], x: Any, hx: Any, resets: tuple[Tensor, ...]
    ) -> Sequence[Tensor] | None:
        parameters = attributes["_parameters"]
        try:
            weights = self._get_weights(parameters)
            if self._get_settings(attributes) != self._settings or type(hx) is not self._state_type:
                return None
        except KeyError:  # a weight has become an attribute or a parametrization
            return None
        if self._absent:
            if any(parameters[name] is not None for name in self._absent):
                return None
            weights = weights[: self._weight_count]
        state: Any = hx if self._state_count == 2 else (hx,) * self._state_count
        if not (
            len(state) == self._state_count
            and len(resets) == self._has_resets
            and self._passes.fit(x, *state, *resets, *weights)
            and attributes.keys().isdisjoint(self._names)
            and is_grad_enabled() is self._grad_enabled
            and forward_ad._current_level < 0
            and not get_eval_frame_callback()
        ):
            return None
        inputs = x, *state, *self._nones, resets[0] if resets else None, None, *weights
        if self._recorded:
            return _autograd.record(self._passes, *inputs)
        return self._passes.infer(inputs)


class _RaggedRepeat:
    """A call with lengths on a GPU, without its values. Its arguments have been taken in."""

    def __init__(self, plan: Plan, inputs: Inputs) -> None:
        self._plan, self._form = plan, self._form_of(plan.options, inputs)
        self._passes = ReplayedPasses(plan, self._sent(inputs))

    def serve(self, options: Options, inputs: Inputs) -> Sequence[Tensor] | None:
        if not _autograd.is_eager(inputs) or forward_ad._current_level >= 0:
            return None
        if self._form_of(options, inputs) != self._form:
            return None
        inputs = self._sent(inputs)
        if not self._passes.fits(inputs):
            return None
        if _autograd.wants_gradient(inputs):
            return _autograd.record(self._passes, *inputs)
        return self._passes.infer(inputs)

    @staticmethod
    def _form_of(options: Options, inputs: Inputs) -> tuple[object, ...]:
        """What the guard does not see, and what sending the lengths relies on."""
        x, absent = inputs[0], [part is None for part in inputs[1:]]
        return options, x.shape, x.device, absent

    def _sent(self, inputs: Inputs) -> Inputs:
        return *inputs[:3], self._plan.sent_lengths(inputs[0], inputs[3]), *inputs[4:]


class _History:
    """A module's repeats. It is forgotten when the module is."""

    def __init__(self, module: nn.Module) -> None:
        self.plain: Shelf[_Repeat] = Shelf(_MOST_REPEATS, watched=1)
        self.ragged: Shelf[_RaggedRepeat] = Shelf(_MOST_REPEATS, watched=1)
        self._reference = weakref.ref(module, partial(_histories.pop, id(module)))


_histories: dict[int, _History] = {}  # by the id of the module


def run(module: nn.Module, x: Any, hx: Any, *resets: Tensor) -> Sequence[Tensor] | None:
    """Those of y, h and c that the module has, or None if the call is no repeat."""
    if history := _histories.get(id(module)):
        for repeat in history.plain.items:
            if results := repeat.serve(module.__dict__, x, hx, resets):
                return results
    return None


def run_ragged(module: nn.Module, options: Options, inputs: Inputs) -> Sequence[Tensor] | None:
    """The same for a call that has lengths."""
    if history := _histories.get(id(module)):
        for repeat in history.ragged.items:
            if results := repeat.serve(options, inputs):
                return results
    return None


def note(module: nn.Module, names: Sequence[str], options: Options, inputs: Inputs) -> None:
    """Take note of a call that has succeeded. A run of one shape prepares for more."""
    lengths, resets, seed = inputs[3:FIRST_WEIGHT]
    if seed is not None or not _autograd.is_eager(inputs):
        return
    x = inputs[0]
    place = _places.find(options.backend, x.device)
    if isinstance(place, Resident):
        can_replay = resets is None
    else:
        can_replay = place.views_addresses and lengths is None and (resets is None or resets.is_cpu)
    if not can_replay:
        return
    history = _histories.get(id(module)) or _histories.setdefault(id(module), _History(module))
    shelf = history.plain if lengths is None else history.ragged
    if not (shelf.is_due(x.shape) and _is_read_in_place(module, names, inputs)):
        return
    if all(tensor is None or place.shares(tensor) for tensor in inputs[:3]):
        plan = _engine.plan(options, x.dtype, x.device)
        if lengths is None:
            history.plain.add(_Repeat(module, names, plan, inputs))
        else:
            history.ragged.add(_RaggedRepeat(plan, inputs))


def _is_read_in_place(module: nn.Module, names: Sequence[str], inputs: Inputs) -> bool:
    """Whether the weights are the module's registered parameters, and nothing needs a cast."""
    weights, dtype = inputs[FIRST_WEIGHT:], inputs[0].dtype
    return (
        dtype.itemsize >= 4
        and inputs[0].numel() > 0
        and all(tensor is None or tensor.dtype is dtype for tensor in (*inputs[:3], *weights))
        and all(name in module._parameters for name in names)
        and all(module._parameters[name] is w for name, w in zip(names, weights, strict=False))
        and all(map(_engine.is_dense, weights))
    )
