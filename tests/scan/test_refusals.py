"""What cannot be fused is refused, with the operation, the user's line and what to do instead."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import metalrnn.torch as mt
from tests.scan.support import B, H, T
from tests.scan.test_operations import Clipped

OUTSIDE = torch.randn(H)


def call(cell, *constants, **options):
    x, h = torch.randn(T, B, H, requires_grad=True), torch.randn(B, H)
    return mt.Scan(cell, **options)(x, h, *constants)


def hooked(x, h):
    h.register_hook(lambda grad: grad * 2)
    return h + x


def sneaky(x, h):
    h = h + x
    h.data.clamp_(-1, 1)
    return h


REFUSED = [
    (lambda x, h: x + h - h.mean(0), "sum", "mixes the rows", "h.mean(0)"),
    (lambda x, h: x + h / h.norm(), "sum", "mixes the rows", "h.norm()"),
    (lambda x, h: x + h.roll(1, 0), "roll", "mixes the rows", "h.roll"),
    (lambda x, h: x + h[0], "select", "mixes the rows", "h[0]"),
    (lambda x, h: h.T.reshape(B, H), "", "mixes the rows", "h.T"),
    (lambda x, h: (h @ h.T) @ x, "mm", "mixes the rows", "h @ h.T"),
    (lambda x, h: torch.ones(B, B) @ h, "mm", "mixes the rows", "@ h"),
    (lambda x, h: h + x.softmax(0), "softmax", "mixes the rows", "x.softmax(0)"),
    (lambda x, h: h + x.flip(0), "flip", "mixes the rows", "x.flip(0)"),
    (lambda x, h: h + x[1], "add", "mixes the rows", "x[1]"),
    (lambda x, h: F.batch_norm(h, None, None, training=True), "batch_norm", "rows", "F.batch_norm"),
    (lambda x, h: h if h.sum() > 0 else x, "bool", "torch.where", "h.sum() > 0"),
    (lambda x, h: h * x.max().item(), "item", "torch.where", "item()"),
    (lambda x, h: h * x.tolist()[0][0], "tolist", "torch.where", "tolist()"),
    (lambda x, h: h * float(x.detach().numpy()[0, 0]), "numpy", "torch.where", "numpy()"),
    (lambda x, h: h + x[x > 0].sum(), "index", "torch.where", "x[x > 0]"),
    (lambda x, h: F.dropout(h) + x, "bernoulli", "as a constant", "F.dropout"),
    (lambda x, h: h + torch.randn_like(x), "randn_like", "random", "randn_like"),
    (lambda x, h: h * random.random(), "random", "random numbers", "random.random"),
    (lambda x, h: h * np.random.rand(), "random", "random numbers", "np.random"),
    (lambda x, h: h.add_(x), "add_", "in place", "h.add_"),
    (lambda x, h: h + x * OUTSIDE, "mul", "as a constant", "OUTSIDE"),
    (lambda x, h: h.sort(1).values, "sort", "docs/cells.md", "h.sort"),
    (lambda x, h: torch.lgamma(h), "lgamma", "docs/cells.md", "lgamma"),
    (lambda x, h: h.half().float(), "rounding", "docs/cells.md", "half"),
    (hooked, "register_hook", "autograd.Function", "h.register_hook"),
    (sneaky, "clamp_", "without autograd", "h.data.clamp_"),
]


@pytest.mark.parametrize(("cell", "what", "advice", "line"), REFUSED, ids=[r[3] for r in REFUSED])
def test_a_refusal_names_the_operation_the_line_and_the_remedy(cell, what, advice, line):
    with pytest.raises(NotImplementedError) as refusal:
        call(cell)
    first, place, source = str(refusal.value).splitlines()
    assert what in first.partition(":")[0] and advice in first
    assert __file__ in place and line in source


class Counting(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.register_buffer("total", torch.zeros(H))
        self.linear, self.calls, self.change = nn.Linear(H, H), 0, change

    def forward(self, x, h):
        self.change(self, h)
        return self.linear(h) + x + self.total


@pytest.mark.parametrize(
    "change",
    [
        lambda self, h: self.total.add_(1),
        lambda self, h: self.total[:2].fill_(1),
        lambda self, h: setattr(self, "total", self.total + 1),
        lambda self, h: setattr(self, "calls", self.calls + 1),
        lambda self, h: setattr(self, "last", h * 2),
    ],
)
def test_a_cell_that_changes_its_module_is_refused_and_the_module_is_left_alone(change):
    cell = Counting(change)
    with pytest.raises(NotImplementedError, match=r"(?s)part of the state.*test_refusals.py"):
        call(cell)
    assert cell.calls == 0 and not cell.total.any() and not hasattr(cell, "last")


def test_a_batch_norm_in_training_keeps_its_statistics():
    norm = nn.BatchNorm1d(H)
    with pytest.raises(NotImplementedError):
        call(lambda x, h: norm(x) + h)
    assert norm.num_batches_tracked == 0 and not norm.running_mean.any()


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
def test_a_hook_is_refused_even_after_a_trace_and_only_while_it_is_there(kind):
    cell = Counting(lambda self, h: None)
    cell.unused = nn.Identity()
    cell.unused.register_forward_hook(lambda *_: None)
    call(cell)
    handle = getattr(cell.linear, f"register_{kind}")(lambda *_: None)
    with pytest.raises(NotImplementedError, match=r"(?s)a hook on Linear.*self.linear\(h\)"):
        call(cell)
    handle.remove()
    call(cell)
    with nn.modules.module.register_module_forward_hook(lambda *_: None):  # noqa: SIM117
        with pytest.raises(NotImplementedError, match="a hook on"):
            call(cell)


def test_a_plain_tensor_attribute_is_refused():
    cell = Counting(lambda self, h: None)
    del cell.total
    cell.total = torch.ones(H)
    with pytest.raises(NotImplementedError, match="as a constant"):
        call(cell)


def test_the_check_after_a_trace_finds_what_the_recorder_cannot_see():
    numbers = iter(range(100))
    with pytest.raises(NotImplementedError, match=r"differ from the cell's own .* in the"):
        call(lambda x, h: h + x * next(numbers))
    weight = torch.randn(H, requires_grad=True)
    with pytest.raises(NotImplementedError, match="in the gradients"):
        call(lambda x, h, w: h.tanh() * Clipped.apply(w) + x, weight)


def test_a_variable_that_the_cell_changes_gets_a_warning_and_no_new_trace():
    calls = []

    def cell(x, h):
        calls.append(1)
        return h + x

    with pytest.warns(RuntimeWarning, match="the cell changes 'calls'"):
        call(cell)
    count = len(calls)
    call(cell)
    assert len(calls) == count


def repeated(times, step):
    def cell(x, h):
        for _ in range(times):
            h = step(h)
        return h

    return cell


@pytest.mark.parametrize(
    ("cell", "limit"),
    [
        (repeated(10**9, torch.tanh), "operations, and the limit is 2,000"),
        (repeated(17, lambda h: h @ torch.eye(H)), "matrix products, and the limit is 16"),
        (repeated(400, F.mish), "instructions in a pass"),
        (lambda x, h: h.repeat(1, 6000)[:, :H], "floats in a row of one tensor"),
    ],
)
def test_a_cell_past_a_limit_is_refused_before_anything_compiles(cell, limit, monkeypatch):
    monkeypatch.setattr("metalrnn.backend.programs.program_for", None)
    with pytest.raises(NotImplementedError, match=limit):
        call(cell)


def test_second_derivatives_transforms_and_tracers_are_refused():
    layer, x, h = mt.Scan(torch.mul), torch.randn(T, B, H, requires_grad=True), torch.randn(B, H)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        torch.autograd.grad(layer(x, h)[0].sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="real tensors"):
        torch.func.grad(lambda x: layer(x, h)[0].sum())(x)
    with pytest.raises(NotImplementedError, match="real tensors"):
        layer(x.to("meta"), h.to("meta"))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        layer(x.detach(), torch.autograd.forward_ad.make_dual(h, h))


X, STATE = torch.zeros(T, B, H), torch.zeros(B, H)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((X.numpy(), STATE), {}, TypeError, "x must be a tensor or a tuple of them, got ndarray"),
        ((X, None), {}, TypeError, "state must be a tensor or a tuple of them, got NoneType"),
        (((X, X[1:]), STATE), {}, ValueError, "with one T and one B"),
        ((X, STATE[1:]), {}, ValueError, rf"state must be \({B}, N\)"),
        ((X, STATE.long()), {}, TypeError, "state must be floats"),
        ((X.double(), STATE), {}, ValueError, "must return a state like the one it was given"),
        ((X, STATE), {"lengths": [T + 1] * B}, ValueError, "lengths must be from 0 to"),
        ((X, STATE), {"lengths": torch.ones(B)}, TypeError, "lengths must be an array of integers"),
        ((X, STATE), {"lengths": [1]}, ValueError, "lengths must have shape"),
        ((X, STATE), {"resets": X[..., 0]}, TypeError, "resets must be booleans"),
        ((X, STATE), {"resets": X[..., 0].T > 0}, ValueError, "resets must have shape"),
    ],
)
def test_bad_arguments_are_named(arguments, options, error, message):
    with pytest.raises(error, match=message):
        mt.Scan(torch.add)(*arguments, **options)


def test_bad_options_are_named():
    with pytest.raises(TypeError, match="cell must be a module or a function, got int"):
        mt.Scan(3)
    with pytest.raises(ValueError, match="backend must be None or one of"):
        mt.Scan(torch.add, backend="tpu")
    with pytest.raises(TypeError, match="does not compute in torch.float64"):
        mt.Scan(torch.add, backend="emulator")(X.double(), STATE.double())
    with pytest.raises(ValueError, match=rf"output must return tensors of shape \({B}, N\)"):
        mt.Scan(torch.add, output=lambda h: h.T)(X, STATE)
    with pytest.raises(RuntimeError, match="call the layer before explain"):
        mt.Scan(torch.add).explain()
