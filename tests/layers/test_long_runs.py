"""Nothing piles up in a process that makes many calls."""

import gc

import numpy as np
import psutil

import metalrnn as mr


def growth(step, warm_up, calls):
    """The bytes of resident memory and the compiles that the calls after the warm-up add."""
    for n in warm_up:
        step(n)
    gc.collect()
    before = psutil.Process().memory_info().rss
    with mr.profile() as p:
        for n in calls:
            step(n)
    return psutil.Process().memory_info().rss - before, p.compiles


def trainer(device):
    module = mr.LSTM(2, 3, device=device)

    def step(T):
        y, _, tape = module.forward(np.ones((T, 1, 2), np.float32))
        module.backward(tape, y)

    return step


def test_memory_levels_off_over_calls_of_one_shape(device):
    module, x = mr.LSTM(2, 3, device=device), np.ones((4, 5, 2), np.float32)
    grown, compiles = growth(lambda _: module(x), range(300), range(10_000))
    # metalcompute keeps each command buffer, which no code of ours can free.
    assert compiles == 0 and grown < 2**21 + (2**30 if device == "metal" else 0)


def test_every_length_in_turn_keeps_no_kernel_and_no_memory(device):
    lengths = range(1, 2001, 97 if device.startswith("emulator") else 1)
    grown, compiles = growth(trainer(device), [2**n for n in range(12)], lengths)
    assert compiles == 0 and grown < 2**25 + (2**30 if device == "metal" else 0)
