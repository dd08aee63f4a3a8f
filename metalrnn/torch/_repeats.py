"""Serves an inference call that differs from a module's last one only in its tensors' values.

A stream makes thousands of those, and checking and wrapping the arguments would cost three times
as much as the kernel. Torch's guard compares all tensors in one call: types, sizes, strides,
devices, and the dispatch keys, which also show any tracer, transform or mode begun since.
"""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad

from metalrnn.backend.protocol import State
from metalrnn.torch import _autograd, _engine
from metalrnn.torch._call import FIRST_WEIGHT, Inputs, Options
from metalrnn.torch._engine import REMEMBERED, Plan

# What `Options` is made from. A cell lacks some.
_SETTINGS = (
    *("input_size", "hidden_size", "proj_size", "num_layers", "bidirectional", "bias"),
    *("batch_first", "dropout", "training", "backend"),
)
_address = Tensor.data_ptr


class _Repeat:
    """A call without its values. It holds no tensor, and no reference to the module."""

    def __init__(self, module: nn.Module, names: Sequence[str], plan: Plan, inputs: Inputs) -> None:
        x, h, c = inputs[:3]
        weights, attributes = inputs[FIRST_WEIGHT:], vars(module)
        tensors = [tensor for tensor in inputs if tensor is not None]
        self._get_settings = itemgetter(*[name for name in _SETTINGS if name in attributes])
        self._settings = self._get_settings(attributes)
        self._names, self._get_weights = names, itemgetter(*names)
        self._absent = [name for name in names if module._parameters[name] is None]
        self._weight_count, self._addresses = len(weights), tuple(map(_address, weights))
        self._state_type: type = type(None) if h is None else Tensor if c is None else tuple
        self._grad_enabled = is_grad_enabled()
        self._guard = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)

        self._run, self._results = plan.place.run, plan.results
        arrays = plan.sequence(x), *plan.state(h, c)
        self._views: list[Any] = [
            None if array is None else plan.place.mover(array) for array in arrays
        ]
        self._forward = plan.bind(list(weights)).inference(*arrays[0].shape[:2])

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
        view_x, view_h, view_c = self._views
        state: Any = hx if view_c else (hx,) if view_h else ()
        if not (
            (len(state) == 2 or not view_c)
            and self._guard.check(x, *state, *weights)
            and tuple(map(_address, weights)) == self._addresses
            and attributes.keys().isdisjoint(self._names)
            and is_grad_enabled() is self._grad_enabled
            and forward_ad._current_level < 0
            and not get_eval_frame_callback()
        ):
            return None
        initial = State(view_h and view_h(state[0]), view_c and view_c(state[1]))
        y, final = self._run(self._forward, view_x(x), initial)
        return self._results(y, final)


# By the id of the module. A repeat checks all that it depends on, so a reused id does no harm.
_repeats: dict[int, _Repeat] = {}
_last_shapes: dict[int, Sequence[int]] = {}


def run(module: nn.Module, x: Any, hx: Any) -> Sequence[Tensor] | None:
    """Those of y, h and c that the module has, or None if the call is no repeat."""
    repeat = _repeats.get(id(module))
    return None if repeat is None else repeat.serve(module.__dict__, x, hx)


def note(module: nn.Module, names: Sequence[str], options: Options, inputs: Inputs) -> None:
    """Take note of a call that has succeeded. The second of one shape prepares for more."""
    if any(extra is not None for extra in inputs[3:FIRST_WEIGHT]):
        return
    if not _autograd.is_direct(inputs):
        return
    if len(_last_shapes) + len(_repeats) >= REMEMBERED:
        _last_shapes.clear()
        _repeats.clear()
    x, key = inputs[0], id(module)
    is_new, _last_shapes[key] = _last_shapes.get(key) != x.shape, x.shape
    if not is_new and _is_read_in_place(module, names, inputs):
        plan = _engine.plan(options, x.dtype, x.device)
        given = [tensor for tensor in inputs[:3] if tensor is not None]
        if plan.place.views_addresses and all(map(plan.place.shares, given)):
            _repeats[key] = _Repeat(module, names, plan, inputs)
            _last_shapes.pop(key, None)  # if calls keep missing, not each one pays for a new repeat


def _is_read_in_place(module: nn.Module, names: Sequence[str], inputs: Inputs) -> bool:
    """Whether the weights are the module's registered parameters, and nothing needs a cast."""
    weights, dtype = inputs[FIRST_WEIGHT:], inputs[0].dtype
    return (
        dtype.itemsize >= 4
        and inputs[0].numel() > 0
        and all(tensor is None or tensor.dtype is dtype for tensor in inputs)
        and all(name in module._parameters for name in names)
        and all(module._parameters[name] is w for name, w in zip(names, weights, strict=False))
        and all(map(_engine.is_dense, weights))
    )
