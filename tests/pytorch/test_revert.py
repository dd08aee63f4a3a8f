"""`revert` and `reverted`: the way back to plain torch, and the tools that need it."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.ao.quantization import quantize_dynamic
from torch.nn.utils import parametrize, prune

import metalrnn as mr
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
    needs_torchscript,
    observe,
    plain_call,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit.*deprecated", "ignore:.*quantiz.*deprecated", "ignore::DeprecationWarning"
)


class Doubled(nn.GRU):
    def forward(self, x, hx=None):
        return super().forward(2 * x, hx)


def parametrized(module, name="weight_hh_l0"):
    return parametrize.register_parametrization(module, name, nn.Tanhshrink())


def pruned(module):
    return prune.l1_unstructured(module, "weight_hh_l0", 0.5)


@pytest.mark.parametrize(
    "make",
    [
        *(lambda kind=kind: kind(I, H) for kind in LAYERS + CELLS),
        lambda: Doubled(I, H),
        lambda: parametrized(nn.LSTM(I, H)),
        lambda: parametrized(Doubled(I, H)),
        lambda: pruned(nn.LSTM(I, H)),
    ],
)
def test_revert_restores_the_class_and_sees_the_training_since(make, target):
    module = make().to(target.home)
    cls, attributes, text = type(module), set(vars(module)), repr(module)
    mt.convert(module, target.backend, strict=True)
    observe(module, plain_call, home=target.home)
    torch.optim.SGD(module.parameters(), 0.01).step()
    want = plain_call(module, Draw(home=target.home))
    assert mt.revert(module) is module
    assert (type(module), set(vars(module)), repr(module)) == (cls, attributes, text)
    with mr.profile() as profile:  # on the CPU, since cuDNN rounds to TF32
        assert_tensors_close(plain_call(module.cpu(), Draw()), want)
    assert not profile.launches


@pytest.mark.parametrize("before", [False, True])
def test_a_parametrization_that_came_after_converting_stays(before):
    lstm = parametrized(nn.LSTM(I, H), "weight_ih_l0") if before else nn.LSTM(I, H)
    want = plain_call(parametrized(mt.convert(lstm)), Draw())
    assert not isinstance(mt.revert(lstm), mt.LSTM)
    assert_tensors_close(plain_call(lstm, Draw()), want)
    for name in list(lstm.parametrizations):
        parametrize.remove_parametrizations(lstm, name)
    assert type(lstm) is nn.LSTM


def test_modules_that_were_built_or_unpickled_as_ours_revert():
    model = nn.Sequential(mt.LSTM(I, H), pickle.loads(pickle.dumps(mt.convert(Doubled(I, H)))))
    assert [type(module) for module in mt.revert(model)] == [nn.LSTM, Doubled]
    assert b"metalrnn" not in pickle.dumps(model)


def test_a_class_derived_from_ours_stays_with_a_warning():
    class Derived(mt.GRU):
        pass

    model = nn.Sequential(Derived(I, H), mt.GRU(I, H))
    with pytest.warns(UserWarning, match=r"cannot revert 0 \(Derived\)") as caught:
        mt.revert(model)
    assert [type(module) for module in model] == [Derived, nn.GRU]
    assert caught[0].filename == __file__


def test_reverted_brings_back_the_same_modules_and_backends_even_after_an_error():
    model = nn.Sequential(mt.LSTM(I, H, backend="cpu"), nn.GRU(I, H), mt.convert(Doubled(I, H)))
    classes = [type(module) for module in model]
    with pytest.raises(KeyError), mt.reverted(model) as same:
        assert same is model and [type(m) for m in model] == [nn.LSTM, nn.GRU, Doubled]
        raise KeyError
    assert [type(module) for module in model] == classes
    assert (model[0].backend, model[2].backend) == ("cpu", None)


@pytest.mark.parametrize("function", [mt.revert, mt.report, lambda m: mt.reverted(m).__enter__()])
def test_the_model_must_be_a_module(function):
    with pytest.raises(TypeError, match="model must be a torch.nn.Module, got dict"):
        function({})


@needs_torchscript
def test_what_is_saved_inside_the_block_runs_without_metalrnn(tmp_path):
    lstm, x = mt.LSTM(I, H, 2), torch.randn(T, B, I)
    torch.save((x, lstm(x)[0].detach()), tmp_path / "example.pt")
    with mt.reverted(lstm):
        torch.save(lstm, tmp_path / "whole.pt")
        torch.jit.script(lstm).save(tmp_path / "script.pt")
        torch.jit.trace(lstm, x).save(tmp_path / "trace.pt")
        torch.export.save(torch.export.export(lstm, (x,)), tmp_path / "program.pt2")
    code = """
import sys, torch
sys.modules["metalrnn"] = None
x, want = torch.load("example.pt")
models = [torch.load("whole.pt", weights_only=False), torch.export.load("program.pt2").module()]
models += [torch.jit.load("trace.pt"), torch.jit.load("script.pt").forward__0]
for model in models:
    torch.testing.assert_close(model(x)[0], want)
"""
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, *CELLS])
def test_quantize_dynamic_warns_and_works_inside_the_block(kind):
    theirs, x = nn.Sequential(kind(I, H)), torch.randn(T, B, I)
    x = x[0] if kind in CELLS else x
    model, want = mt.convert(copy.deepcopy(theirs)), quantize_dynamic(theirs)
    with pytest.warns(UserWarning, match="floating point.*reverted"):
        quantize_dynamic(model)
    with mt.reverted(model):
        got = quantize_dynamic(model)
    assert type(got[0]) is type(want[0]) is not kind
    assert_tensors_close(got(x), want(x))
    assert "quantised" in mt.report(got).skipped["0"]
