"""The parts that compare libraries, run in this process on small shapes."""

import numpy as np
import pytest

from metalrnn import refimpl
from metalrnn._tools.bench import cases, plan, runner, suites
from metalrnn._tools.bench.cases import Case
from metalrnn._tools.bench.measure import Meter
from metalrnn._tools.bench.runner import Workload
from metalrnn._tools.bench.workers import WorkerError
from tests.support import assert_close

SMALL = Case("small", 6, 3, 5, 7, layers=2, directions=2)
RAGGED = SMALL._replace(shortest=2)


class ScriptedWorkers:
    """Gives each process a set time a call, and can spoil one's results."""

    def __init__(self, seconds=None, spoil=None):
        self.seconds, self.spoil, self.turns = seconds or {}, spoil or {}, []
        self.ended = []

    def end(self, process):
        self.ended.append(process)

    def call(self, process, function, *args):
        if function is runner.time_calls:
            self.turns.append(process)
            return [factor * self.seconds.get(process, 1.0) for factor in (9, 2, 1)]
        if function is runner.prepare:
            return {"y": self.spoil.get(process, np.copy)(np.ones(4))}


def workloads_of(*libraries, device="cpu"):
    return [Workload(library, SMALL, device, False) for library in libraries]


def reference(case, training):
    given = cases.data(case)
    if case.cell == "lstm":
        forward, backward, state = refimpl.lstm_forward, refimpl.lstm_backward, given.state
    else:
        forward, backward, state = refimpl.gru_forward, refimpl.gru_backward, given.state[0]
    y, last = forward(given.weights, given.x, state, case.lengths())
    if not training:
        return {"y": y, "h": last[0], "c": last[1]}
    g = backward(given.weights, given.x, state, case.lengths(), grad_y=given.grad_y)
    return {"y": y, "x": g.x, **g.weights}


def check(workload):
    got, want = runner.prepare(workload), reference(workload.case, workload.training)
    runner.forget()
    assert got.keys() == want.keys()
    for name in want:
        assert_close(got[name], want[name].flatten(), workload.case.dtype, name)


@pytest.mark.parametrize("case", [SMALL, RAGGED], ids=["dense", "ragged"])
@pytest.mark.parametrize("training", [False, True])
def test_we_compute_the_case(device, case, training):
    check(Workload(plan.METALRNN, case, device, training))


@pytest.mark.parametrize("case", [SMALL, RAGGED, SMALL._replace(directions=1)])
def test_peers_compute_the_case(case):
    for library in (plan.TORCH, plan.MODULE, plan.ORT):
        check(Workload(library, case, "cpu", False))
    for library in (plan.TORCH, plan.MODULE):
        check(Workload(library, case, "cpu", True))


@pytest.mark.parametrize(
    "library", [plan.FLOAT16, plan.INT8, plan.TORCH_INT8, plan.ORT_INT8], ids=lambda lib: lib.name
)
def test_rounded_weights_stay_close_enough_to_be_timed(library):
    case = cases.TTS._replace(T=6)
    got = runner.prepare(Workload(library, case, "cpu", False))
    runner.forget()
    error = max(
        np.abs(got[name] - want.flatten()).max() for name, want in reference(case, False).items()
    )
    assert 2e-5 < error < library.tolerance


@pytest.mark.parametrize("change", [{"cell": "gru"}, {"proj_size": 4}, {"dtype": "float64"}])
def test_other_cells_compute_the_case(change):
    for library in (plan.TORCH, plan.MODULE):
        check(Workload(library, SMALL._replace(**change), "cpu", True))


@pytest.mark.parametrize(
    "comparison", [c for c in plan.COMPARISONS if c.suite == "models"], ids=lambda c: c.subject
)
def test_both_sides_of_a_model_agree(comparison):
    case = comparison.cases[0]._replace(I=5, H=7)
    training = comparison.task == "training"
    ours, *others = (
        runner.prepare(Workload(lib, case, "cpu", training)) for lib in comparison.libraries
    )
    runner.forget()
    for theirs in others:
        for name in ours:
            assert_close(theirs[name], ours[name], name=name)


def test_work_is_counted_by_real_tokens():
    per_token = 2 * (8 * 7 * (5 + 7) + 8 * 7 * (14 + 7))
    assert SMALL.flops(training=False) == 18 * per_token
    assert RAGGED.flops(training=True) == 3 * (6 + 4 + 2) * per_token


def test_libraries_take_turns_and_the_best_peer_counts():
    peer = plan.TORCH._replace(processes=("slow malloc", "fast malloc"))
    workers = ScriptedWorkers({"metalrnn": 2, "slow malloc": 9, "fast malloc": 5, "onnxruntime": 7})
    ratio = plan.Ratio("ratio", plan.METALRNN, (peer, plan.ORT))
    comparison = plan.Comparison("sizes", "cpu", "inference", "", (SMALL,), (ratio,))
    rows = suites.compare(comparison, workloads_of(*comparison.libraries), Meter(workers, rounds=3))
    values = {name: figure.value for name, figure in rows["small"].items()}
    assert values == {"mr": 2, "torch": 5, "ORT": 7, "ratio": 2.5}
    assert workers.turns == list(workers.seconds) * 3


def test_a_gpu_is_given_its_median():
    workloads = workloads_of(plan.CUDNN, device="cuda")
    assert Meter(ScriptedWorkers()).seconds(workloads) == {workloads[0]: 2.0}


def fail(values):
    raise WorkerError("out of memory")


@pytest.mark.parametrize(
    "spoil, problem",
    [
        (lambda y: y + 1e-3, "differs from mr in y, by 1.0e-03"),
        (lambda y: y * np.nan, "differs from mr in y, by nan"),
        (lambda y: y[1:], "differs from mr in y"),
        (fail, "out of memory"),
    ],
)
def test_a_peer_that_differs_or_fails_is_reported_and_not_timed(spoil, problem):
    meter = Meter(ScriptedWorkers(spoil={"onnxruntime": spoil}))
    ours, peer = workloads_of(plan.METALRNN, plan.ORT)
    assert list(meter.seconds([ours, peer])) == [ours]
    assert len(meter.problems) == 1 and f"ORT, small, inference: {problem}" in meter.problems[0]
    assert "onnxruntime" in meter.workers.ended
