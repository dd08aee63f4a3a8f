"""`recompute=True` gives the reference's results, in a fraction of the memory."""

import numpy as np
import pytest

import metalrnn as mr
from metalrnn.backend import cells, registry
from metalrnn.backend.spec import LayerSpec, NetworkSpec
from tests.support import (
    KINDS,
    assert_all_close,
    named,
    planned,
    random_case,
    reference,
    state_of,
)


def recomputed(module, x, h0=None, c0=None, lengths=None, resets=None, **grads):
    state = state_of(module, h0, c0)
    y, final, tape = module.forward(x, state, lengths, resets, seed=0, recompute=True)
    return named(y, final, module.backward(tape, **grads))


def check(module, case):
    assert_all_close(recomputed(module, **case), reference(module, **case), module.dtype)


@pytest.mark.parametrize("kind", KINDS)
def test_every_option_at_once(device, kind, rng, spoiled_scratch):
    """Rows end inside a window, at its edge and before the first step; so do the sequences."""
    options = {"num_layers": 2, "bidirectional": True, "dropout": 0.3, "batch_first": True}
    module = KINDS[kind](4, 6, **options, device=device, seed=0)
    case = random_case(module, T=10, B=5)
    case |= {"lengths": [6, 10, 0, 3, 8], "resets": rng.random((5, 10)) < 0.3}
    for row, length in enumerate(case["lengths"]):
        case["x"][row, length:] = case["grad_y"][row, length:] = np.nan
    check(module, case)


@pytest.mark.parametrize("left_out", [(), ("h0", "c0", "grad_h"), ("grad_y", "grad_c")])
@pytest.mark.parametrize("T", [0, 1, 4, 11])
def test_any_length_and_any_absent_argument(device, T, left_out):
    module = mr.LSTM(2, 5, bidirectional=T > 4, device=device, seed=0)
    case = random_case(module, T, B=3)
    check(module, {name: array for name, array in case.items() if name not in left_out})


def test_a_windows_boundaries_may_take_several_threadgroups(gpu, rng):
    module, T, B = mr.RNN(2, 3, bidirectional=True, device=gpu, seed=0), 6, 101
    bounds = {"lengths": rng.integers(0, T + 1, B), "resets": rng.random((T, B)) < 0.3}
    check(module, random_case(module, T, B) | bounds)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_long_call_uses_every_checkpoint(dtype, rng):
    module = mr.LSTM(4, 6, bidirectional=True, device="cpu", dtype=dtype, seed=0)
    check(module, random_case(module, T=301, B=3) | {"resets": rng.random((301, 3)) < 0.02})


@pytest.mark.parametrize("module", [mr.LSTM, mr.GRU])
def test_recompute_must_be_a_flag(module):
    with pytest.raises(TypeError, match="recompute must be True or False"):
        module(2, 3, device="cpu").forward(np.zeros((4, 2), "float32"), recompute=4)


def peak_floats(program, inputs):
    """The most that a program's outputs and living scratch hold at once."""
    first_scratch = inputs + len(program.outputs)
    uses = [{n for n in c.reads + c.writes if n >= first_scratch} for c in program.commands]
    living = (set().union(*uses[: n + 1]) & set().union(*uses[n:]) for n in range(len(uses)))
    scratch = max(sum(program.sizes[n] for n in buffers) for buffers in living)
    return (sum(program.sizes[inputs:first_scratch]) + scratch) / 4


def test_a_long_sequence_is_planned_in_two_floats_a_unit(device):
    T, B, H = 3650, 64, 64
    spec = NetworkSpec(LayerSpec(cells.LSTM, 8, H, 0, 1, True, np.dtype("float32")))
    forward, backward = (
        planned(registry.get(device), spec, mode, T, B, recompute=True)
        for mode in ("training", "backward")
    )
    kept = sum(view.layout.size for view in forward.outputs)  # with y
    assert kept < 1.02 * T * B * H
    assert kept + peak_floats(backward, backward.outputs[0].buffer) < 2 * T * B * H
