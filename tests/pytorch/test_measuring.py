"""Torch's profiler and its counter of operations see our work."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.flop_counter import FlopCounterMode

import metalrnn.torch as mt
from tests.pytorch.support import B, H, I, T, observe, plain_call


def test_the_profiler_shows_both_passes(target):
    lstm = target.convert(nn.LSTM(I, H))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        observe(lstm, plain_call, home=target.home)
        with torch.no_grad():
            lstm(torch.ones(T, B, I, device=target.home))
    events = {event.key: event for event in profile.key_averages()}
    forward, backward = events["metalrnn::lstm_forward"], events["metalrnn::lstm_backward"]
    assert (forward.count, backward.count) == (2, 1)
    assert forward.cpu_time_total > 0 and backward.cpu_time_total > 0


def flops(module, use, dtype=torch.float32, home="cpu"):
    with FlopCounterMode(display=False) as counter:
        observe(module, use, dtype, home)
    return counter.get_total_flops()


def packed_call(module, draw):
    return module(pack_padded_sequence(draw(T, B, I), [T, 2, 1]), draw.state(module, B))


def constant_input(module, draw):
    module.weight_hh_l1.requires_grad_(False)
    return module(draw.constant(T, B, I), draw.state(module, B))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("module", "use"),
    [
        (nn.LSTM(I, H, 2, batch_first=True, bidirectional=True, proj_size=2), plain_call),
        (nn.GRU(I, H, 2), packed_call),
        (nn.RNN(I, H, 2), constant_input),
        (nn.GRUCell(I, H), plain_call),
    ],
    ids=["projected", "packed", "frozen", "cell"],
)
def test_the_count_is_that_of_torchs_own_products(module, use, target):
    want = flops(copy.deepcopy(module).double(), use, torch.float64)  # float64 avoids oneDNN
    assert flops(target.convert(module), use, home=target.home) == want > 0


def test_the_count_under_install():
    lstm = nn.LSTM(I, H)
    with mt.install():
        assert flops(lstm, plain_call) == 3 * 2 * T * B * 4 * H * (I + H)
