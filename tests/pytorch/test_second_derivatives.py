"""Second derivatives and batched gradients, which run in plain torch operations."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import metalrnn.torch as mt
from tests.pytorch.support import (
    CELLS,
    LAYERS,
    B,
    Draw,
    H,
    I,
    T,
    assert_tensors_close,
    compare,
    floats,
    of_one_vector,
    plain_call,
)

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def penalty(call):
    """A use whose results are first derivatives, so that their gradients are second ones."""

    def use(module, draw):
        loss = sum((r.sin() * draw.constant(*r.shape)).sum() for r in floats(call(module, draw)))
        return torch.autograd.grad(loss, [*draw.leaves, *module.parameters()], create_graph=True)

    return use


def packed_call(module, draw):
    x = pack_padded_sequence(draw(T, B, I), [2, T, 3], enforce_sorted=False)
    return module(x, draw.state(module, B))


@pytest.mark.parametrize("kind", LAYERS + CELLS)
def test_a_gradient_penalty(kind, target):
    compare(kind(I, H), penalty(plain_call), target)


@pytest.mark.parametrize(
    ("module", "call"),
    [
        (lambda: nn.LSTM(I, H, 2, False, True, 0.0, True, 2), plain_call),
        (lambda: nn.RNN(I, H, 2, "relu"), lambda rnn, draw: rnn(draw(T, I))),
        (lambda: nn.GRU(I, H, 2, bidirectional=True), packed_call),
        (lambda: nn.LSTMCell(I, H), lambda cell, draw: cell(draw(I), (draw(H),) * 2)),
    ],
    ids=["projected", "unbatched", "packed", "one tensor twice"],
)
def test_a_gradient_penalty_with_options(module, call, target):
    compare(module(), penalty(call), target)


def ragged(module, x, *state):
    """Every feature at once, with the same dropout mask in each call."""
    torch.manual_seed(4)
    resets = torch.tensor([[1, 0, 0], [0, 0, 1], [1, 1, 0], [0, 0, 0], [1, 1, 0]]).bool()
    hx = state if len(state) == 2 else state[0]
    return tuple(floats(module(x, hx, lengths=[3, T, 0], resets=resets)))


@pytest.mark.parametrize("kind", LAYERS)
def test_lengths_resets_and_dropout_against_differences_of_the_kernels_gradients(kind):
    module = mt.convert(kind(I, H, 3, dropout=0.4, bidirectional=True)).double()
    draw = Draw(torch.float64)
    inputs = draw(T, B, I), *floats(draw.state(module, B))
    assert torch.autograd.gradgradcheck(*of_one_vector(module, inputs, ragged), fast_mode=True)


@pytest.mark.parametrize("kind", LAYERS)
def test_batched_gradients_equal_the_kernels_with_nan_in_the_padding(kind, target):
    module = target.convert(kind(I, H, 3, dropout=0.4, bidirectional=True))
    draw = Draw(home=target.home)
    x = draw.constant(T, B, I)
    x[3:, 0] = torch.nan
    results = ragged(module, draw.leaf(x), *floats(draw.state(module, B)))
    leaves = [*draw.leaves, *module.parameters()]
    grads = [draw.constant(2, *result.shape) for result in results]
    grads[0][:, 3:, 0] = torch.nan
    each = [torch.autograd.grad(results, leaves, [g[n] for g in grads], True) for n in range(2)]
    got = torch.autograd.grad(results, leaves, grads, is_grads_batched=True)
    assert all(grad.isfinite().all() for grad in got)
    assert_tensors_close(got, [torch.stack(pair) for pair in zip(*each, strict=True)])


def test_packed_input_keeps_its_dropout_mask(target):
    lstm, draw = target.convert(nn.LSTM(I, H, 3, dropout=0.4)), Draw(home=target.home)
    y = packed_call(lstm, draw)[0].data
    leaves, grad = [*draw.leaves, *lstm.parameters()], draw.constant(*y.shape)
    want = torch.autograd.grad(y, leaves, grad, retain_graph=True)
    got = torch.autograd.grad(y, leaves, grad[None], is_grads_batched=True)
    assert_tensors_close([batch[0] for batch in got], want)


def test_a_third_derivative():
    def use(gru, draw):
        x = draw(T, B, I)
        result = gru(x, draw.state(gru, B))[0]
        for _ in range(2):
            (result,) = torch.autograd.grad(result.square().sum(), x, create_graph=True)
        return result

    compare(nn.GRU(I, H), use, dtype="float64")


def test_under_saved_tensor_hooks_and_autocast():
    gru = nn.GRU(I, H)
    grads = []
    for module in copy.deepcopy(gru).double(), mt.convert(gru):
        with torch.autograd.graph.save_on_cpu(), torch.autocast("cpu"):
            first = penalty(plain_call)(module, Draw(module.weight_ih_l0.dtype))
            grads.append(torch.autograd.grad(first[0].square().sum(), module.weight_hh_l0))
    assert_tensors_close(grads[1], grads[0])


@pytest.mark.parametrize(
    "hessian",
    [
        lambda f, x: torch.autograd.functional.hessian(f, x, vectorize=True),
        lambda f, x: torch.func.jacrev(torch.func.jacrev(f))(x),
        lambda f, x: torch.func.vmap(torch.func.jacrev(torch.func.grad(f)))(x[None])[0],
    ],
    ids=["vectorize", "jacrev", "vmap"],
)
def test_a_hessian(hessian):
    lstm, x = nn.LSTM(I, H).double(), torch.randn(2, I).double()

    def loss(x):
        return lstm(x)[0].square().sum()

    want = torch.autograd.functional.hessian(loss, x)
    mt.convert(lstm)
    assert_tensors_close(hessian(loss, x), want, "float64")


def test_no_steps():
    gru, h = mt.GRU(I, H), torch.randn(1, B, H, requires_grad=True)
    (grad,) = torch.autograd.grad(gru(torch.ones(0, B, I), h)[1].pow(3).sum(), h, create_graph=True)
    assert_tensors_close(torch.autograd.grad(grad.sum(), h), 6 * h)
