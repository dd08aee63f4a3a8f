"""Calls under torch's modes and tracers: no alarm on sound modules, and one on each fault."""

from dataclasses import replace

import pytest
import torch

from metalrnn._tools.fuzz import torch_modes
from metalrnn._tools.fuzz.case import TORCH_MODES, Recurrent
from metalrnn._tools.fuzz.runner import Finding
from metalrnn._tools.fuzz.stream import Stream
from metalrnn.torch import _cells, _install
from tests.tools.fuzz.support import InProcess, run_script, script_of

PLAIN = Recurrent("gru", 4, 3, 2, 5, state=True)
TRAINED = replace(PLAIN, mode="training", gradients=("grad_y", "grad_h"))
PACKED = replace(TRAINED, lengths=(2, 4, 2), packed=True)

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*deprecated")


def planted(name):
    return InProcess(f"tests.tools.fuzz.planted_torch:{name}")


@pytest.mark.parametrize("mode", TORCH_MODES)
def test_torch_passes_in_every_mode(mode):
    outcome = InProcess("torch:cpu").run((replace(TRAINED, torch_mode=mode, warm=True),))
    assert outcome.problem is None and not outcome.skipped


@pytest.mark.parametrize(
    ("fault", "call", "mode"),
    [
        ("HidesFromTracersOnceWarmGRU", replace(PLAIN, warm=True), "make_fx"),
        ("HidesFromTracersOnceWarmGRU", replace(PLAIN, warm=True), "make_fx pre_dispatch"),
        ("HidesFromTracersOnceWarmGRU", replace(PLAIN, warm=True), "jit.trace"),
        ("KeepsBatchSizesAsConstantsGRU", PACKED, "jit.trace"),
        ("KeepsBatchSizesAsConstantsGRU", PACKED, "make_fx"),
        ("SavesUnwrittenMemoryGRU", TRAINED, "saved-tensor hooks"),
        ("ForgetsTheStateInAModeGRU", TRAINED, "function mode"),
    ],
)
def test_a_fault_shows_in_its_mode_alone_and_is_reproduced(fault, call, mode):
    worker, case = planted(fault), (replace(call, torch_mode=mode),)
    assert worker.run((call,)).problem is None
    problem = worker.run(case).problem
    assert problem is not None and problem.kind == "wrong"
    script = script_of(worker, Finding(case, problem))
    with pytest.raises(AssertionError):
        run_script(script)
    run_script(script.replace(fault, "SoundGRU"))


@pytest.mark.parametrize("call", [TRAINED, PACKED], ids=["dense", "packed"])
@pytest.mark.parametrize("mode", ["install", "batched gradients", "higher derivatives"])
def test_a_fault_in_a_route_of_its_own_is_found_and_reproduced(mode, call, monkeypatch):
    worker, case = InProcess("metalrnn.torch:GRU"), (replace(call, torch_mode=mode),)
    assert worker.run(case).problem is None
    with monkeypatch.context() as patch:
        if mode == "install":  # the two biases change places
            options = _install._options

            def swapping(cell, axes, weights, *settings):
                weights[2:] = weights[:1:-1]
                return options(cell, axes, weights, *settings)

            patch.setattr(_install, "_options", swapping)
        else:
            gru = _cells.BY_NAME["gru"]
            wrong = gru._replace(step=lambda x, h, *state: gru.step(h, x, *state))
            patch.setitem(_cells.BY_NAME, "gru", wrong)
        assert worker.run((call,)).problem is None
        problem = worker.run(case).problem
        assert problem is not None and problem.kind == "wrong"
        script = script_of(worker, Finding(case, problem))
        with pytest.raises(AssertionError):
            run_script(script)
    run_script(script)


def test_every_mode_is_drawn_cold_and_warm_and_packed_for_the_drop_in_alone():
    def drawn(source, count):
        stream = Stream(InProcess(source).abilities, 0)
        calls = [call for number in range(count) for call in stream[number]]
        return {(call.torch_mode, call.warm, call.packed) for call in calls}

    ours = drawn("metalrnn.torch:GRU", 400)
    for mode in TORCH_MODES:
        assert {warm for found, warm, _ in ours if found == mode} == {False, True}
        assert {packed for found, _, packed in ours if found == mode} == {False, True}
    assert drawn("torch:cpu", 20) == {("", False, False)}


@pytest.mark.parametrize(("same_count", "other"), [(True, [3, 2, 2, 1]), (False, [3, 3, 2])])
def test_a_graph_is_traced_on_other_lengths(same_count, other):
    sizes = torch.tensor([3, 3, 1, 1])
    assert torch_modes.other_batch_sizes(sizes, same_count).tolist() == other
