"""Modules in float16 and bfloat16, whose weights the kernels read as they are."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.profiler import ProfilerActivity, profile

import metalrnn.torch as mt
from tests.pytorch.support import B, H, I, T, floats

each_type = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def assert_rounded_once(got, want):
    """Each result is the float64 one in its own type, give or take a float32 error."""
    for a, b in zip(floats(got), floats(want), strict=True):
        eps = torch.finfo(a.dtype).eps
        assert eps > 1e-4
        torch.testing.assert_close(a.cpu().double(), b.detach(), rtol=eps / 2, atol=1e-5)


def gradients(module, x, **options):
    x = x.detach().requires_grad_()
    y = module(x)[0]
    grad_y = torch.linspace(-1, 1, y.numel()).bfloat16().view(y.shape).to(y)
    return torch.autograd.grad(y, [x, *module.parameters()], grad_y, **options)


@each_type
def test_every_weight_may_lie_anywhere(dtype, home):
    theirs = nn.LSTM(8, 12, 2, bidirectional=True, proj_size=4).to(dtype)
    ours = mt.convert(copy.deepcopy(theirs)).to(home)
    for index, weight in enumerate(ours.parameters()):
        room = weight.new_zeros(2 * weight.numel() + 3)
        place = room[index % 4 :: 2 if index % 7 == 1 else 1][: weight.numel()]
        weight.data = place.view_as(weight).copy_(weight.detach())
    x = torch.randn(T, B, 8).to(dtype)
    theirs.double()
    assert_rounded_once(gradients(ours, x.to(home)), gradients(theirs, x.double()))
    packed = pack_padded_sequence(x, [5, 2, 1])
    with torch.no_grad():
        assert_rounded_once(ours(packed.to(home)), theirs(packed.double()))


@each_type
@pytest.mark.parametrize("steps", [1, 40])
def test_a_call_makes_no_copy_of_the_weights_in_float32(dtype, steps):
    module, x = mt.GRU(150, 200).to(dtype), torch.randn(steps, 1, 150).to(dtype)
    with torch.no_grad(), profile(activities=[ProfilerActivity.CPU], profile_memory=True) as seen:
        module(x)
    largest = max(event.cpu_memory_usage for event in seen.events())
    assert 0 < largest < module.weight_ih_l0.nbytes


def test_compiled_gradients_have_the_type_of_the_weights():
    theirs, x = nn.GRU(I, H).half(), torch.randn(T, B, I).half()
    ours = torch.compile(mt.convert(copy.deepcopy(theirs)), backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(allow_rnn=True):
        got = gradients(ours, x)
    assert_rounded_once(got, gradients(theirs.double(), x.double()))


def test_second_derivatives():
    def penalty_gradients(module, x):
        grad_x, *grads = gradients(module, x, create_graph=True)
        return torch.autograd.grad(grad_x.sum() + grads[1].sum(), [*module.parameters()])

    theirs, x = nn.LSTM(I, H).half(), torch.randn(T, B, I).half()
    got = penalty_gradients(mt.convert(copy.deepcopy(theirs)), x)
    assert_rounded_once(got, penalty_gradients(theirs.double(), x.double()))
