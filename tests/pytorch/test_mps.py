"""The launcher for MPS tensors, against a look-alike of `torch.mps`."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import metalrnn as mr
import metalrnn.torch as mt
from metalrnn import refimpl
from metalrnn.backend import preference
from tests.pytorch.support import B, H, I, T, assert_matches_torch, assert_tensors_close, plain_call


def devices_that_match_torch(module, use):
    mt.GRUCell(I, H)(torch.ones(I))  # the self-check's launches do not count
    with mr.profile() as profile:
        assert_matches_torch(module, use)
    return {device for device, _ in profile.kernels}


def offset_views(module, draw):
    x = draw(B, 2 * T, I + 1)[:, 1::2, 1:].transpose(0, 1)
    h = draw(B * H + 3)[3:].view(B, H).expand(2, B, H)
    weights = {name: draw(w.numel() + 1)[1:].view(w.shape) for name, w in module.named_parameters()}
    return torch.func.functional_call(module, weights, (x, h))[0].sum()


def packed(module, draw):
    x = pack_padded_sequence(draw(T, B, I), [2, 5, 3], enforce_sorted=False)
    return module(x, draw.state(module, B))


def test_results_and_gradients_match_torch(mps):
    cases = [
        (nn.LSTM(I, H, 2, batch_first=True, bidirectional=True), plain_call),
        (nn.LSTM(I, H, 2, dropout=1.0), packed),
        (nn.GRU(I, H, 2), offset_views),
        (nn.LSTMCell(I, H), plain_call),
    ]
    for module, use in cases:
        assert devices_that_match_torch(module, use) == {"mps"}


def test_dropout_and_resets_give_the_cpus_results(mps):
    lstm, x = mt.LSTM(I, H, 2, dropout=0.3), torch.randn(T, B, I)
    resets = (torch.rand(B, T + 1) > 0.6)[:, 1:].T
    torch.manual_seed(4)
    y, _ = lstm(x, resets=resets)
    torch.manual_seed(4)
    weights = {name: weight.numpy() for name, weight in lstm.state_dict().items()}
    seed = int(torch.randint(2**62, ()))
    want, _ = refimpl.lstm_forward(
        weights, x.numpy(), resets=resets.numpy(), dropout=0.3, seed=seed
    )
    assert_tensors_close(y, torch.from_numpy(want))


def test_the_pieces_of_a_long_job_go_in_separate_command_buffers(mps):
    with preference.preferring(preference.SHORT_LAUNCHES):
        assert devices_that_match_torch(nn.LSTM(I, H), plain_call) == {"mps"}
    assert max(mps.command_buffers) == 1


@pytest.mark.parametrize("earlier_calls", [1, 3])
def test_a_dropped_launch_raises_in_its_own_call_and_the_device_stays_usable(mps, earlier_calls):
    lstm, x = mt.LSTM(I, H), torch.randn(T, B, I)
    for _ in range(earlier_calls):
        want, _ = lstm(x)
    mps.drops = lambda name: name.startswith(("forward", "backward"))
    with pytest.raises(mr.DeviceError, match="forward.* did not finish on device 'mps'"):
        lstm(x)
    with pytest.raises(mr.DeviceError, match="backward.* did not finish"):
        want.sum().backward()
    mps.drops = lambda name: False
    assert torch.equal(lstm(x)[0], want)


@pytest.mark.parametrize(
    ("fault", "value", "cause"),
    [("drops", lambda name: True, "did not finish"), ("thread_limit", 16, "grants 16")],
)
def test_a_gpu_that_fails_the_self_check_gives_way_to_the_cpu(mps, fault, value, cause):
    setattr(mps, fault, value)
    with pytest.warns(RuntimeWarning, match=f"(?s)'mps' failed its self-check.*{cause}"):
        assert devices_that_match_torch(nn.LSTM(I, H), plain_call) == {"cpu"}


def test_the_first_call_may_come_from_a_tracer(mps):
    cell, x = mt.GRUCell(I, H), torch.randn(B, I)
    assert torch.equal(torch.compile(cell, backend="aot_eager", fullgraph=True)(x), cell(x))
