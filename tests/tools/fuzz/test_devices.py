"""The quick seeded pass over every device, and over torch."""

import pytest

from metalrnn._tools.fuzz import known_faults
from metalrnn._tools.fuzz.case import Recurrent
from metalrnn._tools.fuzz.compare import Problem
from metalrnn._tools.fuzz.runner import Finding, fuzz
from metalrnn._tools.fuzz.stream import Stream
from metalrnn.backend.weight_types import WeightType
from metalrnn.torch._call import HALVES
from tests.tools.fuzz.support import InProcess, planted, run_script, script_of


@pytest.mark.parametrize("name", known_faults.CASES)
def test_a_known_fault_is_absent(device, name):
    assert InProcess(device=device).run(known_faults.CASES[name]).problem is None


def test_the_cpu_is_clean_and_every_kernel_is_reached():
    summary = fuzz(InProcess(), seed=1, cases=1000)
    assert summary.finding is None
    assert summary.unreached == []


def test_a_gpu_is_clean(gpu):
    assert fuzz(InProcess(device=gpu), seed=1, cases=60).finding is None


def test_every_kernel_of_a_gpu_is_asked_for(gpu):
    abilities = InProcess(device=gpu).abilities
    stream = Stream(abilities, 0)
    missing = set(abilities.kernels)
    for number in range(2000):  # the default run
        if missing:
            missing -= {name for call in stream[number] for name in call.prefer}
    assert not missing


def test_the_tiled_transpose_of_every_width_is_reached(gpu):
    target = InProcess(device=gpu)
    stream = Stream(target.abilities, 0)
    missing = {name for name in target.abilities.kernels if name.startswith("transposed_copy")}
    assert len(missing) == 4
    for case in (stream[number] for number in range(600)):
        if missing and case[0].kind == "program":
            missing -= set(target.run(case).kernels)
    assert not missing


@pytest.mark.parametrize("source", [None, "metalrnn.torch:GRU"])
def test_a_fault_in_each_narrow_type_is_found(source, monkeypatch):
    worker = InProcess(source)
    stream, types = Stream(worker.abilities, 0), worker.abilities.weight_dtypes
    calls = [call for n in range(100) for call in stream[n] if isinstance(call, Recurrent)]
    chosen = [next(c for c in calls if c.weight_dtype == t and c.steps * c.batch) for t in types]
    assert len(chosen) == 2 and worker.run(tuple(chosen)).problem is None

    other = {WeightType.FLOAT16: WeightType.BFLOAT16, WeightType.BFLOAT16: WeightType.FLOAT16}
    monkeypatch.setattr("metalrnn.torch._engine.HALVES", {t: other[w] for t, w in HALVES.items()})
    widened = WeightType.widened
    monkeypatch.setattr(WeightType, "widened", lambda *arguments: 1.01 * widened(*arguments))
    assert all(worker.run((call,)).problem.kind == "wrong" for call in chosen)


def test_torch_is_clean_and_what_it_lacks_is_skipped():
    summary = fuzz(InProcess("torch:cpu"), cases=100)
    assert summary.finding is None
    assert "resets" in summary.skipped
    assert summary.skipped.keys() <= {"resets", "lengths of zero", "no steps"}


@pytest.mark.parametrize("source", [f"metalrnn.torch:{name}" for name in ("LSTM", "GRU", "RNN")])
def test_our_torch_modules_are_clean_and_lack_nothing(source):
    summary = fuzz(InProcess(source), cases=40)
    assert summary.finding is None
    assert not summary.skipped


@pytest.mark.parametrize(
    ("source", "kinds"),
    [
        ("torch.nn:RNN", ("rnn_tanh", "rnn_relu")),
        ("torch.nn:GRU", ("gru",)),
        ("tests.tools.fuzz.planted:RNN", ("lstm",)),
    ],
)
def test_a_factorys_name_and_arguments_tell_its_cells(source, kinds):
    assert InProcess(source).abilities.kinds == kinds


def test_options_that_a_factory_does_not_take_are_skipped():
    summary = fuzz(planted("one_direction"), cases=60)
    assert summary.finding is None
    assert {"bidirectional", "dropout"} <= summary.skipped.keys()
    assert summary.skipped.total() < summary.calls.total()


def test_a_case_depends_only_on_the_seed_and_its_number():
    abilities = InProcess().abilities
    cases = [Stream(abilities, 5)[number] for number in range(20)]
    again = Stream(abilities, 5)
    assert [again[number] for number in reversed(range(20))] == cases[::-1]
    assert not any(Stream(abilities, 6)[number] in cases for number in range(20))


@pytest.mark.parametrize("source", [None, "torch:cpu", "metalrnn.torch:LSTM"])
def test_any_case_can_be_written_as_a_script_that_runs(source):
    worker = InProcess(source)
    stream, ran = Stream(worker.abilities, 2), 0
    for number in range(30 if source else 120):
        case = stream[number]
        if not worker.run(case).skipped:
            try:
                run_script(script_of(worker, Finding(case, Problem("crash", ""))))
                ran += 1
            except (IndexError, ValueError):  # some programs end in a step that must raise
                assert case[0].kind == "program"
    assert ran >= (12 if source else 100)
