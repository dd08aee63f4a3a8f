"""`convert` and `revert` change classes in place, and say what they skip."""

import copy
import pickle
import warnings

import mlx.core as mx
import mlx.nn as nn
import pytest

import metalrnn as mr
import metalrnn.mlx as mm
from tests.mlx.support import B, H, I, T, assert_trees_close, normal


class Residual(nn.GRU):
    def __call__(self, x):
        return x + super().__call__(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(I, H)
        self.rest = [{"rnn": nn.RNN(H, H, nonlinearity=nn.relu)}, Residual(H, H)]

    def __call__(self, x):
        return self.rest[1](self.rest[0]["rnn"](self.lstm(x)[0]))


def run(model, x):
    with mr.profile() as profile:
        return model(x), profile.launches


def test_a_model_is_converted_and_reverted_in_place(backend):
    model, x = Model(), normal(B, T, I)
    want, classes, Wx, text = model(x), [*map(type, model.modules())], model.lstm.Wx, repr(model)
    assert mm.convert(mm.convert(model), backend) is model
    assert type(model.lstm) is mm.LSTM and model.lstm.Wx is Wx
    assert isinstance(model.rest[1], Residual) and isinstance(model.rest[1], mm.GRU)
    assert repr(model).count(f"metalrnn, backend='{backend}'") == 3
    got, launches = run(model, x)
    assert_trees_close(got, want)
    assert launches == (3 if backend == "cpu" else 6)

    assert mm.revert(model) is model
    assert [*map(type, model.modules())] == classes and repr(model) == text
    assert run(model, x)[1] == 0 and not hasattr(model.lstm, "backend")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_converted_model_can_be_copied(clone):
    model, x = nn.Sequential(nn.GRU(I, H), Residual(H, H)), normal(B, T, I)
    got, launches = run(twin := clone(mm.convert(model, "cpu")), x)
    assert_trees_close(got, model(x))
    assert launches == 2 and type(mm.revert(twin).layers[1]) is Residual


def test_what_is_skipped_is_named_with_its_reason():
    class OwnCall(nn.LSTM):
        def __call__(self, x):
            return nn.LSTM.__call__(self, x)

    class MyLSTM(nn.Module):
        def __init__(self):
            super().__init__()
            self.Wx = mx.zeros((4, 1))

    clashing = nn.GRU(I, H)
    clashing.backend = "mine"
    layers = [OwnCall(I, H), MyLSTM(), nn.RNN(I, H, nonlinearity=mx.sin), clashing, nn.GRU(I, H)]
    model, classes = nn.Sequential(*layers), [*map(type, layers)]
    with warnings.catch_warnings(), pytest.raises(UserWarning):
        warnings.simplefilter("error")
        mm.convert(model)
    assert [*map(type, layers)] == classes
    with pytest.warns(UserWarning) as warned:
        mm.convert(model)
    assert [*map(type, layers)] == [*classes[:-1], mm.GRU]
    messages = sorted(str(warning.message) for warning in warned)
    reasons = "__call__ of its own", "metalrnn.mlx.lstm", "tanh and mlx.nn.relu", "'backend'"
    for number, (message, reason) in enumerate(zip(messages, reasons, strict=True)):
        assert (
            f"skipped layers.{number} ({classes[number].__name__})" in message and reason in message
        )


def test_a_model_with_nothing_to_convert_gets_a_warning():
    with pytest.warns(UserWarning, match="nothing to convert in Linear"):
        mm.convert(nn.Linear(I, H))


def test_a_bidirectional_layer_follows_convert_and_stays_on_revert():
    both = mm.convert(mm.Bidirectional(mm.GRU(I, H), nn.GRU(I, H)), "cpu")
    assert both.backend == "cpu"
    with pytest.warns(UserWarning, match=r"skipped the model \(Bidirectional\)"):
        mm.revert(both)
    assert type(both.forward) is type(both.backward) is nn.GRU
