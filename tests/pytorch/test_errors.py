"""Bad input is refused before any kernel runs."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import metalrnn as mr
import metalrnn.torch as mt
from tests.pytorch.support import B, H, I, Recorder, T

x, h = torch.ones(T, B, I), torch.ones(1, B, H)
rows, sizes = torch.ones(6, I), torch.tensor([3, 2, 1])


def refuses(error, message, module, *args, **kwargs):
    with mr.profile() as profile, pytest.raises(error, match=message):
        module(*args, **kwargs)
    assert not profile.launches


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (nn.LSTM, (x[None],)),
        (nn.GRU, (x[0, 0],)),
        (nn.LSTM, (x[..., 1:],)),
        (nn.LSTM, (x.double(),)),
        (nn.GRU, (x.long(),)),
        (nn.LSTM, (x, (h[:, 1:], h))),
        (nn.LSTM, (x, (h, h[..., 1:]))),
        (nn.GRU, (x, h.expand(2, B, H))),
        (nn.LSTM, (x, (h[0], h[0]))),
        (nn.LSTM, (x[:, 0], (h, h))),
        (nn.GRU, (x, h[0])),
        (nn.GRU, (x[:, 0], h)),
        (nn.LSTMCell, (x,)),
        (nn.LSTMCell, (x[0], (h[0], h))),
        (nn.LSTMCell, (x[0], (h[0], h[0, :, 1:]))),
        (nn.GRUCell, (x[0, 0], h[0, 0, 1:])),
    ],
)
def test_torchs_errors_keep_their_type_and_words(kind, arguments):
    with pytest.raises((ValueError, RuntimeError)) as theirs:
        kind(I, H)(*arguments)
    with pytest.raises(theirs.type) as ours:
        mt.convert(kind(I, H))(*arguments)
    assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize(
    ("kind", "arguments", "error", "message"),
    [
        (mt.LSTM, (x.numpy(),), TypeError, "input must be a Tensor, got ndarray"),
        (mt.GRUCell, ([1.0] * I,), TypeError, "input must be a Tensor, got list"),
        (mt.LSTM, (x, h), RuntimeError, "must be a pair"),
        (mt.LSTM, (x, (h, h, h)), RuntimeError, "got 3 items"),
        (mt.LSTM, (x, (h, None)), TypeError, "got NoneType"),
        (mt.GRU, (x, (h, h)), TypeError, "hx must be a Tensor, got tuple"),
        (mt.GRU, (x, h.double()), RuntimeError, r"hx dtype \(torch.float64\)"),
        (mt.GRU, (x, h.to("meta")), RuntimeError, "not at the same device"),
        (mt.GRUCell, (x[0], h[0, 0]), RuntimeError, r"Expected hidden0 size \(3, 6\)"),
        (mt.GRUCell, (x[0].double(),), RuntimeError, "does not match weight dtype"),
    ],
)
def test_wrong_input_or_state(kind, arguments, error, message):
    refuses(error, message, kind(I, H), *arguments)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"lengths": [1, 2]}, ValueError, r"lengths must have shape \(3,\)"),
        ({"lengths": [1, T + 1, 2]}, ValueError, "got 6 for row 1"),
        ({"lengths": np.array([1, 1, -1])}, ValueError, "got -1 for row 2"),
        ({"lengths": torch.tensor([2**32 + 1, 1, 1])}, ValueError, "got 4294967297"),
        ({"lengths": torch.ones(B)}, TypeError, "lengths must be integers"),
        ({"lengths": "abc"}, TypeError, "lengths must be a tensor"),
        ({"resets": torch.ones(T, B)}, TypeError, "resets must be booleans"),
        ({"resets": torch.ones(B, T).bool()}, ValueError, r"resets must have shape \(5, 3\)"),
    ],
)
def test_wrong_lengths_or_resets(keywords, error, message):
    refuses(error, message, mt.LSTM(I, H), x, **keywords)


@pytest.mark.parametrize(
    ("packed", "message"),
    [
        (pack_padded_sequence(torch.ones(4, 2, I), [6, 4]), "add up to its 8 rows of data, got 10"),
        (PackedSequence(rows[None], sizes), "input must have 2 dimensions, got 3"),
        (PackedSequence(rows, sizes[:2]), "add up to its 6 rows"),
        (PackedSequence(rows, sizes.flip(0)), "never rise"),
        (PackedSequence(rows, torch.tensor([4, 3, -1])), "must be positive"),
        (PackedSequence(rows, sizes.float()), "int64"),
        (PackedSequence(rows[:0], sizes[:0]), "non-empty"),
        (PackedSequence(rows, sizes, torch.tensor([0, 0, 1])), "sorted_indices must be a perm"),
        (PackedSequence(rows, sizes, sizes - 1, sizes), "unsorted_indices must be a perm"),
    ],
)
def test_an_inconsistent_packed_sequence(packed, message):
    refuses(RuntimeError, message, mt.GRU(I, H), packed)


def test_a_packed_sequence_with_lengths_or_too_large_a_state():
    packed = PackedSequence(rows, sizes, sizes - 1)
    refuses(ValueError, "need a padded input", mt.GRU(I, H), packed, lengths=[3, 2, 1])
    refuses(RuntimeError, "Expected hidden size", mt.GRU(I, H), packed, torch.ones(1, 4, H))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-1], r"Expected weight_hh_l0 size \(24, 6\), got \[23, 6\]"),
        (lambda data: data.double(), "parameter tensor with torch.float64"),
    ],
)
def test_a_weight_that_no_longer_fits(change, message):
    lstm = mt.LSTM(I, H)
    y, _ = lstm(x)
    lstm.weight_hh_l0.data = change(lstm.weight_hh_l0.data)
    refuses(RuntimeError, message, lstm, x)
    refuses(RuntimeError, message, y.sum().backward)


def test_a_wrong_backend_or_model_changes_nothing():
    lstm = nn.LSTM(I, H)
    refuses(ValueError, "backend must be None or one of", mt.convert, lstm, "gpu")
    refuses(TypeError, "backend must be None or one of", mt.GRU, I, H, backend=0)
    refuses(TypeError, "model must be a torch.nn.Module", mt.convert, lstm.state_dict())
    assert type(lstm) is nn.LSTM


def test_a_named_device_is_used_or_refused():
    for name in {"metal", "cuda"} - set(mr.devices()):
        refuses(mr.DeviceError, f"(?i){name}", mt.LSTM, I, H, backend=name)


def test_a_gpu_refuses_float64(gpu):
    refuses(TypeError, "backend='cpu'", mt.LSTM(I, H, backend=gpu).double(), x.double())


def test_a_call_past_the_limits_is_refused_at_once(target):
    huge = torch.ones(1, device=target.home).expand(2**31, 2**10, I)
    refuses((ValueError, MemoryError), "too large", target.convert(nn.LSTM(I, H)), huge)


@pytest.mark.parametrize("stray", ["state", "weight", "lengths", "resets"])
def test_one_meta_tensor_is_refused_under_a_mode_too(stray):
    module, x = mt.GRU(4, 6), torch.randn(5, 3, 4)
    given = {
        "state": {"hx": torch.zeros(1, 3, 6, device="meta")},
        "lengths": {"lengths": torch.ones(3, dtype=torch.int64, device="meta")},
        "resets": {"resets": torch.ones(5, 3, dtype=torch.bool, device="meta")},
    }
    if stray == "weight":
        module.bias_hh_l0 = torch.nn.Parameter(module.bias_hh_l0.to("meta"))
    with Recorder(), pytest.raises(RuntimeError, match=r"same device|must have values"):
        module(x, **given.get(stray, {}))
