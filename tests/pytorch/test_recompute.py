"""`recompute=True` on the torch modules: the same results by every route, and less kept."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.flop_counter import FlopCounterMode

import metalrnn.torch as mt
from tests.pytorch.support import (
    LAYERS,
    H,
    I,
    Recorder,
    Target,
    assert_tensors_close,
    compare,
    observe,
)


class Recomputing(Target):
    def convert(self, model):
        return mt.convert(copy.deepcopy(model), self.backend, recompute=True).to(self.home)


def dense(module, draw):
    return module(draw(9, 3, I), draw.state(module, 3))


def packed(module, draw):
    """Most rows end early, so that the later windows have fewer."""
    lengths = [2, 10, 1, 1, 4, 1, 2]
    x = pack_padded_sequence(draw(10, 7, I), lengths, enforce_sorted=False)
    y, final = module(x, draw.state(module, 7))
    return y.data, final


def kept_floats(module, x):
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.append(t.numel()) or t, lambda t: t
    ):
        module(x)
    return sum(kept)


@pytest.mark.parametrize("use", [dense, packed])
@pytest.mark.parametrize("kind", LAYERS)
def test_it_matches_torch(target, kind, use):
    compare(kind(I, H, num_layers=2, bidirectional=True), use, Recomputing(*target))


@pytest.mark.parametrize("trained", ["weight_hh_l0_reverse", "bias_ih_l1"])
def test_frozen_weights_and_an_input_without_a_gradient(trained):
    module = nn.LSTM(I, H, num_layers=2, bidirectional=True)
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(name == trained)
    compare(module, lambda m, draw: m(draw.constant(9, 3, I)), Recomputing("cpu", None))


@pytest.mark.parametrize("use", [dense, packed])
def test_dropout_draws_the_masks_that_it_draws_without(use):
    module = mt.LSTM(I, H, num_layers=3, dropout=0.4, proj_size=2)
    results = []
    for recompute in (False, True):
        torch.manual_seed(1)
        results.append(observe(mt.convert(copy.deepcopy(module), recompute=recompute), use))
    assert_tensors_close(*results)


@pytest.mark.parametrize("use", [dense, packed])
def test_the_operators_pass_torchs_checks(use):
    with Recorder() as recorder:
        observe(mt.GRU(I, H, num_layers=2, recompute=True), use)
    calls = [call for call in recorder.calls if "rnn" in call[0].name().partition("::")[2]]
    assert [arguments[-1] for _, arguments in calls] == [True, True]
    for operator, arguments in calls:
        detached = torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, arguments)
        torch.library.opcheck(operator, detached, test_utils=("test_schema", "test_faketensor"))


def test_one_compiled_graph_serves_every_length():
    def lengths(model, draw):
        return [model(draw(steps, 3, I)) for steps in (9, 300)]

    def use(model, draw):
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
        return lengths(compiled, draw)

    torch.compiler.reset()
    with torch._dynamo.config.patch(allow_rnn=True, error_on_recompile=True):
        compare(nn.LSTM(I, H), use, Recomputing("cpu", None), expected=lengths)


def test_autograd_keeps_little_besides_the_input():
    x = torch.randn(400, 3, I)
    usual, lean = (kept_floats(mt.LSTM(I, H, recompute=r), x) - x.numel() for r in (False, True))
    assert lean < usual / 25


def test_half_precision_weights_get_the_gradients_that_they_get_without(target):
    module, results = nn.LSTM(I, H, bidirectional=True).half(), []
    x = torch.randn(9, 3, I).half().to(target.home)
    for kind in (Target, Recomputing):
        own = kind(*target).convert(module)
        y = own(x)[0]
        results.append([y, *torch.autograd.grad(y.square().sum(), list(own.parameters()))])
    torch.testing.assert_close(*results)


def test_the_flop_counter_sees_a_second_forward_pass():
    def flops(recompute, backward=True):
        with FlopCounterMode(display=False) as counter:
            y, _ = mt.GRU(I, H, num_layers=2, recompute=recompute)(torch.randn(9, 3, I))
            if backward:
                y.sum().backward()
        return counter.get_total_flops()

    assert flops(True) - flops(False) == flops(False, backward=False) > 0


def test_the_setting_lives_through_reverted_and_a_pickle_and_goes_with_revert():
    model = mt.convert(nn.ModuleList([nn.GRU(I, H), nn.GRUCell(I, H)]), recompute=True)
    with mt.reverted(model):
        assert not hasattr(model[0], "recompute")
    assert pickle.loads(pickle.dumps(model))[0].recompute
    assert repr(model).count("recompute=True") == 1
    assert not mt.convert(model)[0].recompute
    assert not hasattr(mt.revert(model)[0], "recompute")


def test_recompute_must_be_a_flag():
    with pytest.raises(TypeError, match="recompute must be True or False"):
        mt.RNN(I, H, recompute="yes")
    with pytest.raises(TypeError, match="recompute must be True or False"):
        mt.convert(nn.RNN(I, H), recompute=1)
