"""A plan's passes for calls whose tensors are laid out as in an earlier one.

Torch's guard compares all tensors in one call: types, sizes, strides, devices, and the dispatch
keys, which also show any tracer, transform or mode begun since.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from metalrnn._network import NO_STEPS
from metalrnn.backend.protocol import Array, State
from metalrnn.torch._call import FIRST_WEIGHT, Inputs, result_count
from metalrnn.torch._engine import Plan
from metalrnn.torch._replay import Player

_address = Tensor.data_ptr


def _guard(inputs: Inputs) -> Any:
    tensors = [tensor for tensor in inputs if tensor is not None]
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


class HostPasses:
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


class GpuPasses:
    """The same for tensors on a GPU, where passes are replayed."""

    def __init__(self, plan: Plan, inputs: Inputs) -> None:
        self.options, self._plan, self._player = plan.options, plan, Player(plan)
        self._guard = _guard(inputs)
        self._nones = tuple(part for part in inputs[1:FIRST_WEIGHT] if part is None)

    def fit(self, x: Any, state: Sequence[Any], weights: Sequence[Any]) -> bool:
        return self._guard.check(x, *state, *weights)  # type: ignore[no-any-return]

    def fits(self, inputs: Inputs) -> bool:
        return bool(self._guard.check(*[tensor for tensor in inputs if tensor is not None]))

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
        if not self.fits(inputs):
            return self._plan.backward(inputs, kept, grads, needed)
        layouts = [None if t is None else (t.stride(), t.is_neg()) for t in others]
        return self._player.run(work, (*inputs, *others), (*needed, *layouts))
