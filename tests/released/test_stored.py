"""What users of release 0.1.0 can have stored still opens, and gives the same results."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import metalrnn as mr
import metalrnn.torch as mt
from metalrnn._tools.fuzz import arguments, casefile, model
from tests.released.models import Doubling, Tagger
from tests.support import assert_close
from tests.tools.fuzz.support import InProcess

FILES = Path(__file__).parent / "files"
CASE_SUMS = json.loads((FILES / "case_sums.json").read_text())
OPTIONS = {"lstm": {"batch_first": True, "dropout": 0.25}, "gru": {"dtype": "float64"}}

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def check_module(module, name):
    stored = np.load(FILES / "results.npz")
    x, grad_y = stored[f"{name}_x"], stored[f"{name}_grad_y"]
    y, _, tape = module.forward(x, seed=7)
    got = {"y": module(x)[0], "training_y": y, "grad_x": module.backward(tape, grad_y).x}
    for key, value in got.items():
        assert value.dtype == x.dtype
        assert_close(value, stored[f"{name}_{key}"], x.dtype, key)


def check_tagger(tagger):
    stored = np.load(FILES / "tagger_results.npz")
    x = torch.tensor(stored["x"], dtype=torch.float32, requires_grad=True)
    y = tagger(x)
    y.backward(torch.tensor(stored["grad_y"]))
    assert_close(y.detach(), stored["y"])
    largest = np.abs(stored["grad_x"]).max()  # far below 1, where the usual rule is lax
    assert_close(x.grad / largest, stored["grad_x"] / largest)


@pytest.mark.parametrize("name", OPTIONS)
def test_a_pickled_module(name):
    module = pickle.loads((FILES / f"{name}.pickle").read_bytes())
    assert type(module) is getattr(mr, name.upper())
    check_module(module, name)
    check_module(pickle.loads(pickle.dumps(module)), name)


@pytest.mark.parametrize("name", OPTIONS)
def test_a_state_dict(name):
    weights = dict(np.load(FILES / f"{name}_state_dict.npz"))
    module = getattr(mr, name.upper()).from_state_dict(weights, device="cpu", **OPTIONS[name])
    assert list(module.state_dict()) == list(weights)
    check_module(module, name)


def test_a_pickled_tensor():
    tensor = pickle.loads((FILES / "tensor.pickle").read_bytes())
    assert isinstance(tensor, mr.Tensor) and tensor.device == "cpu"
    want = np.load(FILES / "results.npz")["tensor"][::-2]
    np.testing.assert_array_equal(np.asarray(tensor), want, strict=True)


def test_a_whole_converted_model():
    tagger = torch.load(FILES / "tagger.pt", weights_only=False)
    lstm, gru, own, lstm_cell, gru_cell = tagger.children()
    classes = [mt.LSTM, mt.GRU, mt.LSTMCell, mt.GRUCell]
    assert list(map(type, (lstm, gru, lstm_cell, gru_cell))) == classes
    assert isinstance(own, Doubling) and isinstance(own, mt.GRU)
    assert [module.backend for module in tagger.children()] == [None, "cpu", None, None, "emulator"]
    with mr.profile() as profile:
        check_tagger(tagger)
    assert {device for device, _ in profile.kernels} == {"cpu", "emulator"}


@pytest.mark.parametrize("convert", [mt.convert, lambda tagger: tagger], ids=["ours", "torch"])
def test_a_converted_models_state_dict(convert):
    tagger = convert(Tagger().eval())
    tagger.load_state_dict(torch.load(FILES / "tagger_state_dict.pt"))
    check_tagger(tagger)


@pytest.mark.parametrize("name", CASE_SUMS)
def test_a_version_1_case_file_stands_for_the_same_arrays_and_passes(name):
    case = casefile.load(FILES / name)
    call = case[0]
    if call.kind == "program":
        arrays = [value.data for value in model.values(call) if value.data is not None]
    elif call.kind == "gates":
        arrays = arguments.build(arguments.gate_inputs(call)).values()
    else:
        arrays = arguments.build(arguments.weights(call) | arguments.inputs(call)).values()
    sums = [np.sum(np.abs(array), dtype=float) for array in arrays]
    assert sums == pytest.approx(CASE_SUMS[name], rel=1e-6)

    outcome = InProcess(device=name.partition("-")[0]).run(case)
    assert outcome.problem is None and outcome.kernels


@pytest.mark.parametrize("name", [name for name in CASE_SUMS if "lstm" in name or "gru" in name])
def test_the_time_loops_that_a_case_file_prefers_keep_their_names(name):
    case, target = casefile.load(FILES / name), InProcess(device=name.partition("-")[0])
    loops = {kernel for kernel in case[0].prefer if "forward" in kernel or "backward_" in kernel}
    assert loops and loops <= set(target.abilities.kernels)
