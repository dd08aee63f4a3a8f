"""Serves a call that differs from a module's last one only in its tensors' values.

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

from metalrnn._network import NO_STEPS
from metalrnn.backend.protocol import Array, State
from metalrnn.torch import _autograd, _engine
from metalrnn.torch._call import FIRST_WEIGHT, Inputs, Options, result_count
from metalrnn.torch._engine import REMEMBERED, Plan
from metalrnn.torch._replay import Player
from metalrnn.torch._resident import Resident

# What `Options` is made from. A cell lacks some.
_SETTINGS = (
    *("input_size", "hidden_size", "proj_size", "num_layers", "bidirectional", "bias"),
    *("batch_first", "dropout", "training", "backend"),
)
_address = Tensor.data_ptr


def _guard(inputs: Inputs) -> Any:
    tensors = [tensor for tensor in inputs if tensor is not None]
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


class _HostPasses:
    """A plan's passes, unchecked, on tensors laid out as in one call. It holds none of them."""

    def __init__(self, plan: Plan, inputs: Inputs) -> None:
        (x, h, c), weights = inputs[:3], inputs[FIRST_WEIGHT:]
        self.options, self._plan, self._run = plan.options, plan, plan.place.run
        self._guard = _guard(inputs)
        self._addresses, self._network = tuple(map(_address, weights)), plan.bind(list(weights))
        arrays = plan.sequence(x), *plan.state(h, c)
        self._views: list[Any] = [None if a is None else plan.place.mover(a) for a in arrays]
        self._inference = self._network.inference(*arrays[0].shape[:2])

    def fit(self, x: Any, state: Sequence[Any], weights: Sequence[Any]) -> bool:
        alike = self._guard.check(x, *state, *weights)
        return alike and tuple(map(_address, weights)) == self._addresses

    def infer(self, x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
        y, final = self._run(self._inference, *self._arrays(x, state))
        return self._plan.results(y, final)

    def forward(self, inputs: Inputs, keep: bool) -> tuple[list[Tensor], list[Tensor]]:
        x, initial = self._arrays(inputs[0], inputs[1:3])
        outcome = self._run(self._network.forward, x, initial, NO_STEPS, None, keep)
        return self._plan.tensors(*outcome)

    def backward(
        self, inputs: Inputs, kept: Sequence[Tensor], grads: Inputs, needed: Sequence[bool]
    ) -> list[Tensor]:
        x, state = inputs[0], [part for part in inputs[1:3] if part is not None]
        # A saved-tensor hook, or an assignment to `.data`, may have moved them since `forward`.
        if not self.fit(x, state, inputs[FIRST_WEIGHT:]) or not all(map(_address, (x, *state))):
            return self._plan.backward(inputs, kept, grads, needed)
        given = *self._arrays(x, state), NO_STEPS, None
        return self._plan.gradients(self._network, given, kept, grads, needed)

    def _arrays(self, x: Tensor, state: Sequence[Tensor]) -> tuple[Array, State]:
        view_x, view_h, view_c = self._views
        return view_x(x), State(view_h and view_h(state[0]), view_c and view_c(state[1]))


class _GpuPasses:
    """The same for tensors on a GPU, where passes are replayed."""

    def __init__(self, plan: Plan, inputs: Inputs) -> None:
        self.options, self._plan, self._player = plan.options, plan, Player(plan)
        self._guard = _guard(inputs)
        self._nones = tuple(part for part in inputs[1:FIRST_WEIGHT] if part is None)

    def fit(self, x: Any, state: Sequence[Any], weights: Sequence[Any]) -> bool:
        return self._guard.check(x, *state, *weights)  # type: ignore[no-any-return]

    def infer(self, x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
        return self.forward((x, *state, *self._nones, *weights), False)[0]

    def forward(self, inputs: Inputs, keep: bool) -> tuple[list[Tensor], list[Tensor]]:
        def work(plan: Plan, tensors: Inputs) -> list[Tensor]:
            results, kept = plan.forward(tensors, keep)
            return results + kept

        outputs, count = self._player.run(work, inputs, keep), result_count(self.options)
        return outputs[:count], outputs[count:]

    def backward(
        self, inputs: Inputs, kept: Sequence[Tensor], grads: Inputs, needed: Sequence[bool]
    ) -> list[Tensor]:
        def work(plan: Plan, tensors: Inputs) -> list[Tensor]:
            start, end = len(inputs), len(inputs) + len(kept)
            return plan.backward(tensors[:start], tensors[start:end], tensors[end:], needed)

        others = *kept, *grads
        if not self._guard.check(*[tensor for tensor in inputs if tensor is not None]):
            return self._plan.backward(inputs, kept, grads, needed)
        layouts = [None if t is None else (t.stride(), t.is_neg()) for t in others]
        return self._player.run(work, (*inputs, *others), (*needed, *layouts))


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
        on_gpu = isinstance(plan.place, Resident)
        self._passes = _GpuPasses(plan, inputs) if on_gpu else _HostPasses(plan, inputs)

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
            and self._passes.fit(x, state, weights)
            and attributes.keys().isdisjoint(self._names)
            and is_grad_enabled() is self._grad_enabled
            and forward_ad._current_level < 0
            and not get_eval_frame_callback()
        ):
            return None
        if self._recorded:
            return _autograd.record(self._passes, x, *state, *self._nones, *weights)
        return self._passes.infer(x, state, weights)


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
    if not _autograd.is_eager(inputs):
        return
    if len(_last_shapes) + len(_repeats) >= REMEMBERED:
        _last_shapes.clear()
        _repeats.clear()
    x, key = inputs[0], id(module)
    is_new, _last_shapes[key] = _last_shapes.get(key) != x.shape, x.shape
    if not is_new and _is_read_in_place(module, names, inputs):
        plan = _engine.plan(options, x.dtype, x.device)
        given = [tensor for tensor in inputs[:3] if tensor is not None]
        in_place = plan.place.views_addresses or isinstance(plan.place, Resident)
        if in_place and all(map(plan.place.shares, given)):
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
