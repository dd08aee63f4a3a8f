"""Initialisation and state dicts."""

import numpy as np
import pytest
import torch

import metalrnn as mr
from tests.support import assert_close, assert_same_bits

OPTIONS = [
    ("LSTM", {}),
    ("LSTM", {"num_layers": 3, "bidirectional": True, "proj_size": 2}),
    ("LSTM", {"num_layers": 2, "bias": False}),
    ("GRU", {"num_layers": 2, "bidirectional": True}),
]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("kind", "options"), OPTIONS)
def test_a_torch_checkpoint_gives_torchs_results(kind, options, device):
    torch.manual_seed(0)
    rnn = getattr(torch.nn, kind)(4, 6, batch_first=True, **options)
    model = torch.nn.ModuleDict({"rnn": rnn, "head": torch.nn.Linear(6, 1)})
    module = getattr(mr, kind).from_state_dict(dict(model.named_parameters()), "rnn.", True, device)
    assert {name: getattr(module, name) for name in options} == options
    assert_same_bits(module.state_dict(), {n: w.numpy() for n, w in rnn.state_dict().items()})
    x = torch.randn(3, 5, 4)
    assert_close(module(x.numpy())[0], rnn(x)[0].detach())


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_cells_names_make_one_layer(kind):
    cell = getattr(torch.nn, kind + "Cell")(4, 6).bfloat16()
    module = getattr(mr, kind).from_state_dict(cell.state_dict())
    want = {f"{name}_l0": w.float().numpy() for name, w in cell.state_dict().items()}
    assert_same_bits(module.state_dict(), want)


def test_initial_weights_are_uniform_within_torchs_bound():
    values = np.concatenate([w.ravel() for w in mr.LSTM(30, 100, seed=0).state_dict().values()])
    assert np.abs(values).max() <= np.float32(0.1)
    np.testing.assert_allclose(
        np.percentile(values, [0, 25, 50, 100]), [-0.1, -0.05, 0, 0.1], atol=2e-3
    )


def test_a_seed_fixes_the_initial_weights():
    first, again, *fresh = (mr.GRU(3, 4, seed=s).state_dict() for s in (7, 7, None, None))
    assert_same_bits(first, again)
    assert (fresh[0]["weight_hh_l0"] != fresh[1]["weight_hh_l0"]).all()


def test_state_dicts_are_copies_both_ways(device, rng):
    module, x = mr.LSTM(3, 4, device=device), rng.standard_normal((5, 2, 3))
    weights, want = module.state_dict(), module(x)[0]
    module.load_state_dict(weights)
    for array in (*weights.values(), *module.state_dict().values()):
        array[...] = 0
    np.testing.assert_array_equal(module(x)[0], want)
    module.load_state_dict(weights)
    assert not module(x)[0].any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"bias_hh_l1": None}, ValueError, r"missing \['bias_hh_l1'\]"),
        ({"weight_hr_l0": np.ones((2, 4))}, ValueError, r"unexpected \['weight_hr_l0'\]"),
        ({"bias_hh_l1": np.ones(15)}, ValueError, r"bias_hh_l1.*\(16,\); got \(15,\)"),
        ({"bias_hh_l1": np.ones(16, int)}, TypeError, "bias_hh_l1.*floats, got dtype int64"),
        ({"bias_hh_l1": "zeros"}, TypeError, "bias_hh_l1.*floats, got a str"),
    ],
)
def test_loading_is_all_or_nothing(change, error, message):
    module = mr.LSTM(3, 4, 2)
    before = module.state_dict()
    weights = {n: w for n, w in (mr.LSTM(3, 4, 2).state_dict() | change).items() if w is not None}
    with pytest.raises(error, match=message):
        module.load_state_dict(weights)
    assert_same_bits(module.state_dict(), before)


def test_a_wrong_prefix_names_the_right_one():
    weights = {f"encoder.rnn.{name}": w for name, w in mr.LSTM(3, 4).state_dict().items()}
    with pytest.raises(ValueError, match=r"try a prefix from \['encoder.rnn.'\]"):
        mr.LSTM.from_state_dict(weights, "encoder.")


@pytest.mark.parametrize("hidden", [4, 5])
def test_a_grus_weights_are_no_lstms(hidden):
    with pytest.raises(ValueError, match="must have shape"):
        mr.LSTM.from_state_dict(mr.GRU(3, hidden).state_dict())


def test_an_rnn_is_told_its_nonlinearity_with_its_weights():
    relu = mr.RNN(3, 5, 2, "relu", bidirectional=True, device="cpu")
    twin = mr.RNN.from_state_dict(relu.state_dict(), device="cpu", nonlinearity="relu")
    assert repr(twin) == repr(relu) and "nonlinearity='relu'" in repr(twin)
    x = np.random.default_rng(0).normal(size=(4, 2, 3))
    np.testing.assert_array_equal(twin(x)[0], relu(x)[0])
    for wrong, error in ("gelu", ValueError), (None, TypeError):
        with pytest.raises(error, match=f"nonlinearity must be 'tanh' or 'relu', got {wrong!r}"):
            mr.RNN(3, 5, nonlinearity=wrong)
