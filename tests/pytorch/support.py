"""Runs the same user code on a converted model and on torch.nn's in float64, and compares."""

import copy
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import metalrnn as mr
import metalrnn.torch as mt
from tests.support import assert_close

T, B, I, H = 5, 3, 4, 6
LAYERS = (nn.LSTM, nn.GRU, nn.RNN)
CELLS = (nn.LSTMCell, nn.GRUCell, nn.RNNCell)

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "trace"), reason="torch 2.16 and later have no TorchScript"
)


class Target(NamedTuple):
    """Where the tensors live, and the `backend` argument."""

    home: str
    backend: str | None

    def convert(self, model):
        return mt.convert(copy.deepcopy(model), self.backend).to(self.home)


CPU = Target("cpu", None)


class Draw:
    """Random leaf tensors: the same values whatever their type and device."""

    def __init__(self, dtype=torch.float32, home="cpu"):
        self.dtype, self.home, self.leaves = dtype, home, []
        self.generator = torch.Generator().manual_seed(1)

    def constant(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.home, self.dtype)

    def __call__(self, *shape):
        return self.leaf(self.constant(*shape))

    def leaf(self, values):
        self.leaves.append(values.detach().to(self.home, self.dtype).requires_grad_())
        return self.leaves[-1]

    def state(self, module, *batch):
        """A module's hx, for a batch size or for none."""
        is_cell = isinstance(module, nn.RNNCellBase)
        layers = () if is_cell else (module.num_layers * (1 + module.bidirectional),)
        h = self(*layers, *batch, getattr(module, "proj_size", 0) or module.hidden_size)
        if not isinstance(module, nn.LSTM | nn.LSTMCell):
            return h
        return h, self(*layers, *batch, module.hidden_size)


class Recorder(TorchDispatchMode):
    """Collects the calls of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "metalrnn":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


def floats(tree):
    return [t for t in tree_leaves(tree) if torch.is_tensor(t) and t.is_floating_point()]


def assert_tensors_close(got, want, dtype="float32"):
    """The accuracy rule, for each float tensor of two nested results."""
    got, want = floats(got), floats(want)
    assert len(got) == len(want) > 0
    for index, pair in enumerate(zip(got, want, strict=True)):
        a, b = (tensor.detach().cpu().double().numpy() for tensor in pair)
        assert_close(a, b, dtype, f"tensor {index}")


def observe(model, use, dtype=torch.float32, home="cpu"):
    """The results of `use(model, draw)`, then the gradients of what it drew and of the weights."""
    draw = Draw(dtype, home)
    results = floats(use(model, draw))
    live = [result for result in results if result.requires_grad]
    torch.autograd.backward(live, [draw.constant(*result.shape) for result in live])
    return results, [leaf.grad for leaf in (*draw.leaves, *model.parameters())]


def compare(model, use, target=CPU, expected=None, dtype="float32"):
    """`use` on our modules must match `expected`, by default the same code, on torch's."""
    torch_dtype = getattr(torch, dtype)
    with mr.profile() as profile:
        got = observe(target.convert(model).to(torch_dtype), use, torch_dtype, target.home)
    want = observe(copy.deepcopy(model).double(), expected or use, torch.float64)
    assert {device for device, _ in profile.kernels} == {target.backend or target.home}
    assert {(t.dtype, t.device.type) for t in floats(got)} == {(torch_dtype, target.home)}
    assert [grad is None for grad in got[1]] == [grad is None for grad in want[1]]
    assert_tensors_close(got, want, dtype)


def assert_matches_torch(module, use, home="cpu"):
    """The results and gradients alone, on whichever device serves tensors from `home`."""
    got = observe(Target(home, None).convert(module), use, home=home)
    assert_tensors_close(got, observe(copy.deepcopy(module).double(), use, torch.float64))


def plain_call(module, draw):
    """A batch with a random initial state."""
    if isinstance(module, nn.RNNCellBase):
        return module(draw(B, module.input_size), draw.state(module, B))
    leading = (B, T) if module.batch_first else (T, B)
    return module(draw(*leading, module.input_size), draw.state(module, B))


def of_one_vector(module, tensors, call):
    """`call(module, *tensors)` as a function of one vector, and that vector with the parameters.

    Torch's gradient checks make a backward pass for each input and result, so one of each is quick.
    """
    names, weights = zip(*module.named_parameters(), strict=True)
    parts = [*tensors, *weights]

    def function(vector):
        pieces = vector.split([part.numel() for part in parts])
        values = [piece.view_as(part) for piece, part in zip(pieces, parts, strict=True)]
        own = dict(zip(names, values[len(tensors) :], strict=True))

        def with_weights(*args, **kwargs):
            return torch.func.functional_call(module, own, args, kwargs)

        results = floats(call(with_weights, *values[: len(tensors)]))
        return torch.cat([result.flatten() for result in results])

    return function, torch.cat([part.detach().flatten() for part in parts]).requires_grad_()


def map_state(function, state):
    return tuple(map(function, state)) if isinstance(state, tuple) else function(state)
