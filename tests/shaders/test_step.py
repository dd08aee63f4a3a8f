"""Inference on a single step in one launch. test_variants.py has each cell at one size."""

import numpy as np
import pytest

import metalrnn as mr
from metalrnn.backend import cells, registry
from metalrnn.backend.gpu.gemm import FLOAT32
from metalrnn.backend.gpu.rnn import step
from metalrnn.backend.preference import preferring
from metalrnn.backend.spec import LayerSpec, NetworkSpec
from tests.support import (
    KINDS,
    assert_close,
    check_against_reference,
    planned,
    random_case,
    reference,
    state_of,
)

EVERY_CELL = [step.shader(cell).name for cell in cells.BY_NAME.values()]


def step_launches(profile):
    return sum(count for (_, name), count in profile.kernels.items() if name in EVERY_CELL)


@pytest.mark.parametrize("kind", ["lstm", "gru", "tanh"])
@pytest.mark.parametrize("bias", [True, False])
def test_a_step_takes_padding_resets_and_several_trips(gpu, kind, bias):
    module = KINDS[kind](67, 70, bias=bias, batch_first=True, device=gpu, seed=1)
    steps = {"lengths": np.array([1, 0, 1]), "resets": np.array([[False], [True], [True]])}
    with preferring(*EVERY_CELL), mr.profile() as profile:
        check_against_reference(module, 1, 3, **steps)
    assert step_launches(profile) == 1


@pytest.mark.parametrize("weight_dtype", ["float16", "int8"])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_step_reads_narrow_weights_and_needs_no_state(gpu, kind, weight_dtype):
    module = KINDS[kind](8, 19, bidirectional=True, weight_dtype=weight_dtype, device=gpu, seed=1)
    case = random_case(module, 1, 3)
    for state in {"h0": case["h0"], "c0": case.get("c0")}, {"h0": None, "c0": None}:
        with preferring(*EVERY_CELL), mr.profile() as profile:
            y, _ = module(case["x"], state_of(module, **state))
        assert_close(y, reference(module, **case | state)["y"])
        assert step_launches(profile) == 1


def test_an_infinite_input_does_not_reach_the_slot_that_is_no_gate(gpu):
    module = mr.GRU(5, 9, device=gpu, seed=1)
    case = random_case(module, 1, 3)
    case["x"][0, 1, 2] = np.inf
    with preferring(*EVERY_CELL):
        y, _ = module(case["x"], case["h0"])
    assert np.isfinite(y).all()
    assert_close(y, reference(module, **case)["y"])


@pytest.mark.parametrize("name", ["emulator", "emulator-direct"])
@pytest.mark.parametrize(
    ("T", "B", "H", "commands"),
    [(1, 1, 128, 1), (1, 1, 1024, 1), (2, 1, 128, 2), (1, 256, 256, 2)],
)
def test_only_a_single_step_of_a_small_batch_takes_one_launch(name, T, B, H, commands, monkeypatch):
    device = registry.get(name)
    monkeypatch.setattr(device.chooser, "_passes", lambda *_: True)  # only the plan is wanted
    spec = NetworkSpec(LayerSpec(cells.LSTM, 128, H, 0, 1, True, FLOAT32))
    assert len(planned(device, spec, "inference", T, B).commands) == commands
