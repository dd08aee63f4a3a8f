"""`convert`, and moving modules and checkpoints about."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import metalrnn as mr
import metalrnn.torch as mt
from tests.pytorch.support import CELLS, LAYERS, Draw, H, I, assert_tensors_close, plain_call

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


def test_a_subclass_with_its_own_forward_is_left_alone_with_a_warning():
    model = nn.ModuleDict({"own": OutputOnly(I, H), "patched": nn.GRU(I, H), "plain": nn.GRU(I, H)})
    model["patched"].forward = model["patched"].forward
    with pytest.warns(UserWarning, match="forward of its own") as caught:
        mt.convert(model)
    assert "own (OutputOnly)" in str(caught[0].message) and "patched" in str(caught[1].message)
    assert [type(module) for module in model.values()] == [OutputOnly, nn.GRU, mt.GRU]


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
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
