"""Serves a call that differs from a module's last one only in its tensors' values.

A stream makes thousands of those, and checking and wrapping the arguments would cost three times
as much as the kernel.
"""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.autograd import forward_ad

from metalrnn.torch import _autograd, _engine, _places
from metalrnn.torch._call import FIRST_WEIGHT, Inputs, Options
from metalrnn.torch._engine import REMEMBERED, Plan
from metalrnn.torch._passes import ReplayedPasses
from metalrnn.torch._resident import Resident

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
        self._nones = (None,) * (FIRST_WEIGHT - 1 - self._state_count)
        self._grad_enabled, self._recorded = is_grad_enabled(), _autograd.wants_gradient(inputs)
        self._passes = ReplayedPasses(plan, inputs)

    def serve(self, attributes: dict[str, Any], x: Any, hx: Any) -> Sequence[Tensor] | None:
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
            and self._passes.fit(x, *state, *weights)
            and attributes.keys().isdisjoint(self._names)
            and is_grad_enabled() is self._grad_enabled
            and forward_ad._current_level < 0
            and not get_eval_frame_callback()
        ):
            return None
        inputs = x, *state, *self._nones, *weights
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


# By the id of the module. A repeat checks all that it depends on, so a reused id does no harm.
_repeats: dict[int, _Repeat] = {}
_ragged_repeats: dict[int, _RaggedRepeat] = {}
_last_shapes: dict[int, Sequence[int]] = {}


def run(module: nn.Module, x: Any, hx: Any) -> Sequence[Tensor] | None:
    """Those of y, h and c that the module has, or None if the call is no repeat."""
    repeat = _repeats.get(id(module))
    return None if repeat is None else repeat.serve(module.__dict__, x, hx)


def run_ragged(module: nn.Module, options: Options, inputs: Inputs) -> Sequence[Tensor] | None:
    """The same for a call that has lengths."""
    repeat = _ragged_repeats.get(id(module))
    return None if repeat is None else repeat.serve(options, inputs)


def note(module: nn.Module, names: Sequence[str], options: Options, inputs: Inputs) -> None:
    """Take note of a call that has succeeded. The second of one shape prepares for more."""
    lengths, resets, seed = inputs[3:FIRST_WEIGHT]
    if resets is not None or seed is not None or not _autograd.is_eager(inputs):
        return
    x, key = inputs[0], id(module)
    on_gpu = isinstance(_places.find(options.backend, x.device), Resident)
    if lengths is not None and not on_gpu:
        return
    if len(_last_shapes) + len(_repeats) + len(_ragged_repeats) >= REMEMBERED:
        for remembered in (_last_shapes, _repeats, _ragged_repeats):
            remembered.clear()
    is_new, _last_shapes[key] = _last_shapes.get(key) != x.shape, x.shape
    if not is_new and _is_read_in_place(module, names, inputs):
        plan = _engine.plan(options, x.dtype, x.device)
        given = [tensor for tensor in inputs[:3] if tensor is not None]
        if (on_gpu or plan.place.views_addresses) and all(map(plan.place.shares, given)):
            if lengths is None:
                _repeats[key] = _Repeat(module, names, plan, inputs)
            else:
                _ragged_repeats[key] = _RaggedRepeat(plan, inputs)
            _last_shapes.pop(key, None)  # if calls keep missing, not each one pays for a new repeat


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
