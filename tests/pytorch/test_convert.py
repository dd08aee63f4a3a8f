"""`convert`, and moving modules and checkpoints about."""

import abc
import copy
import io
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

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
    compare,
    needs_torchscript,
    plain_call,
)

every_kind = pytest.mark.parametrize("kind", LAYERS + CELLS)


class ZeroBiases(nn.LSTM):
    def __init__(self, size):
        super().__init__(I, size)

    def reset_parameters(self):
        super().reset_parameters()
        nn.init.zeros_(self.bias_hh_l0)


class OutputOnly(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


class Masking(abc.ABC, nn.RNNBase):
    """A mixin with a `lengths` of its own, as in pytorch-forecasting."""

    @abc.abstractmethod
    def scale(self): ...

    def forward(self, x, lengths=None):
        return super().forward(x * self.scale(), hx=None)[0][:lengths]


class MaskingGRU(Masking, nn.GRU):
    def scale(self):
        return 2

    def extra_repr(self):
        return "masking"


class ThroughAHelper(OutputOnly):
    @torch.enable_grad()
    def forward(self, x):
        return self.helper(x)

    def helper(self, x):
        return super(ThroughAHelper, self).forward(x)  # noqa: UP008


class NamesItsBase(nn.LSTM):
    def forward(self, x):
        super().flatten_parameters()
        return nn.LSTM.forward(self, x)


class LiGRU(nn.Module):
    def __init__(self):
        super().__init__()
        self.gates = nn.Linear(I, H)


def devices_used(module):
    with mr.profile() as profile:
        plain_call(module, Draw())
    return {device for device, _ in profile.kernels}


def test_convert_works_in_place_at_any_depth_and_keeps_parameters_and_hooks():
    inner = nn.ModuleList([kind(I, H) for kind in (*LAYERS, *CELLS, nn.Linear)])
    model, calls = nn.Sequential(nn.Linear(2, 2), inner).eval(), []
    inner[0].register_forward_hook(lambda *_: calls.append("hook"))
    before = list(model.parameters())
    assert mt.convert(model) is model
    ours = [mt.LSTM, mt.GRU, mt.RNN, mt.LSTMCell, mt.GRUCell, mt.RNNCell]
    assert [type(m) for m in inner] == [*ours, nn.Linear]
    assert all(a is b for a, b in zip(model.parameters(), before, strict=True))
    assert devices_used(inner[0]) == {"cpu"} and calls == ["hook"] and not inner[0].training


def test_converting_again_changes_the_backend(gpu):
    lstm = mt.convert(nn.LSTM(I, H))
    assert devices_used(mt.convert(lstm, gpu)) == {gpu}
    assert repr(lstm) == f"LSTM({I}, {H}, backend={gpu!r})"
    assert devices_used(mt.convert(lstm)) == {"cpu"}


@pytest.mark.parametrize("kind", [OutputOnly, MaskingGRU, ThroughAHelper])
def test_a_subclass_that_calls_super_forward_converts_and_pickles(kind, target):
    module, x = kind(I, H), torch.randn(T, B, I)
    compare(module, lambda module, draw: module(draw(T, B, I)), target)
    want = module(x)
    twin = pickle.loads(pickle.dumps(mt.convert(module)))
    with mr.profile() as profile:
        assert_tensors_close(twin(x), want)
    assert isinstance(twin, kind) and profile.launches
    assert repr(twin).count("kernels=metalrnn") == 1


def mixed_model():
    model = nn.ModuleDict({"own": NamesItsBase(I, H), "by_hand": LiGRU()})
    model.update({name: nn.GRU(I, H) for name in ("patched", "clash", "plain")})
    model["patched"].forward = model["patched"].forward
    model["clash"].backend = "the user's"
    return model


def test_what_cannot_be_converted_is_left_alone_with_a_warning_and_reported():
    model = mixed_model()
    assert "has not been called" in mt.report(model).skipped["plain"]
    assert type(model["plain"]) is nn.GRU
    with pytest.warns(UserWarning) as caught:
        mt.convert(model)
    assert [type(m) for m in model.values()] == [NamesItsBase, LiGRU, nn.GRU, nn.GRU, mt.GRU]
    report = mt.report(model)
    assert (report.converted, report.hand_written) == (["plain"], ["by_hand"])
    reasons = {"own": "super().forward", "patched": "instance", "clash": "'backend'"}
    assert list(report.skipped) == list(reasons)
    for warning, (name, word) in zip(caught, reasons.items(), strict=True):
        assert word in report.skipped[name] and report.skipped[name] in str(warning.message)
    assert "own (NamesItsBase)" in str(caught[0].message)
    assert str(report).splitlines()[:2] == ["Module   Status", "plain    converted"]


def test_strict_and_warnings_as_errors_change_nothing():
    model = mixed_model()
    with pytest.raises(ValueError, match="own .*patched .*clash "):
        mt.convert(model, strict=True)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        mt.convert(model)
    with pytest.raises(TypeError, match="strict must be True or False, got a str"):
        mt.convert(model, strict="no")
    assert mt.report(model).converted == []


def test_a_model_with_nothing_to_convert_says_so():
    with pytest.warns(UserWarning, match="nothing to convert in LiGRU"):
        mt.convert(LiGRU())
    with pytest.raises(ValueError, match="nothing to convert"):
        mt.convert(LiGRU(), strict=True)
    assert "no LSTM" in str(mt.report(nn.Linear(I, H)))
    with warnings.catch_warnings(action="error"):
        mt.convert(mt.GRU(I, H), strict=True)


@every_kind
def test_repr_shows_the_conversion(kind):
    assert repr(mt.convert(kind(I, H))) == f"{kind.__name__}({I}, {H}, kernels=metalrnn)"


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@needs_torchscript
def test_a_scripted_module_is_left_alone_with_a_warning():
    with pytest.warns(UserWarning, match="TorchScript"):
        mt.convert(nn.Sequential(torch.jit.script(nn.GRUCell(I, H))))


def test_a_subclass_without_its_own_forward_keeps_its_methods_and_pickles():
    lstm = ZeroBiases(H)
    want = plain_call(lstm, Draw())
    mt.convert(lstm)
    for module in (lstm, copy.deepcopy(lstm), pickle.loads(pickle.dumps(lstm))):
        assert isinstance(module, ZeroBiases) and devices_used(module) == {"cpu"}
        assert_tensors_close(plain_call(module, Draw()), want)
    lstm.reset_parameters()
    assert not lstm.bias_hh_l0.any()


def test_a_parametrized_module_converts_and_stays_converted():
    lstm = parametrize.register_parametrization(nn.LSTM(I, H), "weight_hh_l0", nn.Tanhshrink())
    want = plain_call(lstm, Draw())
    assert devices_used(mt.convert(lstm)) == {"cpu"}
    assert_tensors_close(plain_call(lstm, Draw()), want)
    parametrize.remove_parametrizations(lstm, "weight_hh_l0")
    assert type(lstm) is mt.LSTM
    assert_tensors_close(plain_call(lstm, Draw()), want)


@every_kind
def test_checkpoints_move_both_ways(kind):
    def transfer(source, destination):
        file = io.BytesIO()
        torch.save(source.state_dict(), file)
        destination.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert_tensors_close(plain_call(destination, Draw()), plain_call(source, Draw()))

    ours = getattr(mt, kind.__name__)
    transfer(kind(I, H), ours(I, H))
    transfer(ours(I, H), kind(I, H))


@every_kind
def test_a_used_module_pickles_and_copies_with_its_backend(kind, device):
    module = getattr(mt, kind.__name__)(I, H, backend=device)
    want = plain_call(module, Draw())
    pickled = pickle.dumps(module)
    assert b"metalrnn.torch._" not in pickled
    twins = pickle.loads(pickled), copy.deepcopy(module)
    nn.init.zeros_(next(module.parameters()))
    for twin in twins:
        assert type(twin) is type(module) and devices_used(twin) == {device}
        assert_tensors_close(plain_call(twin, Draw()), want)


def test_importing_without_torch_names_the_extra():
    code = "import sys; sys.modules['torch'] = None; import metalrnn.torch"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'metalrnn[torch]'" in result.stderr.splitlines()[-1]
