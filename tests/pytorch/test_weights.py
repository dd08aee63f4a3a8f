"""Weights that change without notice are seen on the next call."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import metalrnn.torch as mt
from tests.pytorch.support import Draw, H, I, assert_tensors_close, compare, floats, plain_call


def through_data(module, name):
    getattr(module, name).data.mul_(-2)


def new_data(module, name):
    getattr(module, name).data = getattr(module, name).data.flip(0)


def new_parameter(module, name):
    setattr(module, name, nn.Parameter(getattr(module, name).data * 3))


def column_major(module, name):
    getattr(module, name).data = getattr(module, name).data.T.contiguous().T * 2


def same_address_other_strides(module, name):
    weight = getattr(module, name)
    weight.data = weight.data.view(weight.shape[::-1]).T


def fused_optimiser(module, name):
    for weight in module.parameters():
        weight.grad = torch.ones_like(weight)
    torch.optim.Adam(module.parameters(), lr=0.1, fused=True).step()
    module.zero_grad()


def loaded(module, name):
    module.load_state_dict({key: -value for key, value in module.state_dict().items()})


def parametrized(module, name):
    parametrize.register_parametrization(module, name, nn.Tanhshrink())


def normalised(module, name):
    parametrizations.weight_norm(module, name)
    module.parametrizations[name].original0.data.mul_(2)


def pruned(module, name):
    prune.l1_unstructured(module, name, 0.5)


@pytest.mark.parametrize(("kind", "name"), [(nn.LSTM, "weight_hh_l0"), (nn.GRUCell, "weight_ih")])
@pytest.mark.parametrize(
    "change",
    [
        through_data,
        new_data,
        new_parameter,
        column_major,
        same_address_other_strides,
        fused_optimiser,
        loaded,
        parametrized,
        normalised,
        pruned,
    ],
)
def test_a_changed_weight_is_seen(kind, name, change, target):
    def use(module, draw):
        floats(plain_call(module, draw))[0].sum().backward()
        module.zero_grad()
        with torch.no_grad():
            before = [plain_call(module, draw) for _ in range(3)]
        change(module, name)
        with torch.no_grad():
            after = plain_call(module, draw)
        return before, after, plain_call(module, draw)

    compare(kind(I, H), use, target)


def test_functional_call_uses_the_given_weights_and_then_the_modules_own(target):
    def use(lstm, draw):
        weights = {name: draw(*weight.shape) / 3 for name, weight in lstm.named_parameters()}
        x = draw(5, 3, I)
        return lstm(x), torch.func.functional_call(lstm, weights, x), lstm(x)

    compare(nn.LSTM(I, H), use, target)


def test_one_parameter_may_serve_both_directions(target):
    lstm = nn.LSTM(I, H, bidirectional=True)
    lstm.weight_hh_l0_reverse = lstm.weight_hh_l0
    compare(lstm, plain_call, target)


def test_options_changed_after_a_call_are_seen():
    def use(lstm, draw):
        first = plain_call(lstm, draw)
        lstm.batch_first, lstm.dropout = True, 1.0
        return first, plain_call(lstm, draw)

    compare(nn.LSTM(I, H, 2), use)


def test_many_modules_of_one_size_keep_their_own_weights():
    cells = [nn.LSTMCell(I, H) for _ in range(300)]
    want = [plain_call(cell, Draw()) for cell in cells]
    assert_tensors_close([plain_call(mt.convert(cell), Draw()) for cell in cells], want)
