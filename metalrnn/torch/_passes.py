"""A plan's passes for calls whose tensors are laid out as in an earlier one.

Torch's guard compares all tensors in one call: types, sizes, strides, devices, and the dispatch
keys, which also show any tracer, transform or mode begun since.
"""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from metalrnn.torch._call import Inputs, result_count
from metalrnn.torch._cpu_replay import CpuPlayer
from metalrnn.torch._engine import Plan
from metalrnn.torch._gpu_replay import GpuPlayer
from metalrnn.torch._resident import Resident


class ReplayedPasses:
    """A plan's passes, unchecked, on tensors laid out as in one call. It holds none of them."""

    def __init__(self, plan: Plan, inputs: Inputs) -> None:
        self.options, self._plan = plan.options, plan
        self._player = GpuPlayer(plan) if isinstance(plan.place, Resident) else CpuPlayer(plan)
        self._count = result_count(plan.options)
        tensors = [tensor for tensor in inputs if tensor is not None]
        guard = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        # fit(*tensors) takes those of a call's inputs that are not None.
        self.fit: Callable[..., bool] = guard.check

    def fits(self, inputs: Inputs) -> bool:
        return self.fit(*[tensor for tensor in inputs if tensor is not None])

    def infer(self, inputs: Inputs) -> list[Tensor]:
        return self._player.run(_infer, inputs, "inference")

    def forward(self, inputs: Inputs, keep: bool) -> tuple[list[Tensor], list[Tensor]]:
        outputs = self._player.run(_train, inputs, "training") if keep else self.infer(inputs)
        return outputs[: self._count], outputs[self._count :]

    def backward(
        self, inputs: Inputs, kept: Sequence[Tensor], grads: Inputs, needed: Sequence[bool]
    ) -> list[Tensor]:
        def work(plan: Plan, tensors: Inputs) -> list[Tensor]:
            start, end = len(inputs), len(inputs) + len(kept)
            return plan.backward(tensors[:start], tensors[start:end], tensors[end:], needed)

        others = *kept, *grads
        # A saved-tensor hook, or an assignment to `.data`, may have changed them since `forward`.
        if not self.fits(inputs):
            return self._plan.backward(inputs, kept, grads, needed)
        layouts = [None if t is None else (t.stride(), t.dtype, t.is_neg()) for t in others]
        return self._player.run(work, (*inputs, *others), (*needed, *layouts))


def _infer(plan: Plan, inputs: Inputs) -> list[Tensor]:
    return plan.forward(inputs, False)[0]


def _train(plan: Plan, inputs: Inputs) -> list[Tensor]:
    results, kept = plan.forward(inputs, True)
    return results + kept
