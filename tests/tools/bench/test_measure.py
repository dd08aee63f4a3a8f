"""The parts that compare libraries, run in this process on small shapes."""

import numpy as np
import pytest

from metalrnn import refimpl
from metalrnn._tools.bench import cases, plan, suites, trial
from metalrnn._tools.bench.cases import Case
from metalrnn._tools.bench.crew import WorkerError
from metalrnn._tools.bench.measure import Meter
from metalrnn._tools.bench.trial import Job
from tests.support import assert_close

SMALL = Case("small", 6, 3, 5, 7, layers=2, directions=2)
RAGGED = SMALL._replace(shortest=2)


class ScriptedCrew:
    """Gives each process a set time a call, and can spoil one's results."""

    def __init__(self, seconds=None, spoil=None):
        self.seconds, self.spoil, self.turns = seconds or {}, spoil or {}, []
        self.dismissed = []

    def dismiss(self, process):
        self.dismissed.append(process)

    def call(self, process, function, *args):
        if function is trial.take_turn:
            self.turns.append(process)
            return [factor * self.seconds.get(process, 1.0) for factor in (9, 2, 1)]
        if function is trial.prepare:
            return {"y": self.spoil.get(process, np.copy)(np.ones(4))}


def jobs_of(*libraries, device="cpu"):
    return [Job(library, SMALL, device, False) for library in libraries]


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


def check(job):
    got, want = trial.prepare(job), reference(job.case, job.training)
    trial.forget()
    assert got.keys() == want.keys()
    for name in want:
        assert_close(got[name], want[name].flatten(), job.case.dtype, name)


@pytest.mark.parametrize("case", [SMALL, RAGGED], ids=["dense", "ragged"])
@pytest.mark.parametrize("training", [False, True])
def test_we_compute_the_case(device, case, training):
    check(Job(plan.METALRNN, case, device, training))


@pytest.mark.parametrize("case", [SMALL, RAGGED, SMALL._replace(directions=1)])
def test_peers_compute_the_case(case):
    for library in (plan.TORCH, plan.MODULE, plan.ORT):
        check(Job(library, case, "cpu", False))
    for library in (plan.TORCH, plan.MODULE):
        check(Job(library, case, "cpu", True))


@pytest.mark.parametrize("change", [{"cell": "gru"}, {"proj_size": 4}, {"dtype": "float64"}])
def test_other_cells_compute_the_case(change):
    for library in (plan.TORCH, plan.MODULE):
        check(Job(library, SMALL._replace(**change), "cpu", True))


@pytest.mark.parametrize(
    "comparison", [c for c in plan.COMPARISONS if c.suite == "models"], ids=lambda c: c.subject
)
def test_both_sides_of_a_model_agree(comparison):
    case = comparison.cases[0]._replace(I=5, H=7)
    training = comparison.task == "training"
    ours, *others = (trial.prepare(Job(lib, case, "cpu", training)) for lib in comparison.libraries)
    trial.forget()
    for theirs in others:
        for name in ours:
            assert_close(theirs[name], ours[name], name=name)


def test_work_is_counted_by_real_tokens():
    per_token = 2 * (8 * 7 * (5 + 7) + 8 * 7 * (14 + 7))
    assert SMALL.flops(training=False) == 18 * per_token
    assert RAGGED.flops(training=True) == 3 * (6 + 4 + 2) * per_token


def test_libraries_take_turns_and_the_best_peer_counts():
    peer = plan.TORCH._replace(processes=("slow malloc", "fast malloc"))
    crew = ScriptedCrew({"metalrnn": 2, "slow malloc": 9, "fast malloc": 5, "onnxruntime": 7})
    ratio = plan.Ratio("ratio", plan.METALRNN, (peer, plan.ORT))
    comparison = plan.Comparison("sizes", "cpu", "inference", "", (SMALL,), (ratio,))
    rows = suites.compare(comparison, jobs_of(*comparison.libraries), Meter(crew, rounds=3))
    values = {name: figure.value for name, figure in rows["small"].items()}
    assert values == {"mr": 2, "torch": 5, "ORT": 7, "ratio": 2.5}
    assert crew.turns == list(crew.seconds) * 3


def test_a_gpu_is_given_its_median():
    jobs = jobs_of(plan.CUDNN, device="cuda")
    assert Meter(ScriptedCrew()).seconds(jobs) == {jobs[0]: 2.0}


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
    meter = Meter(ScriptedCrew(spoil={"onnxruntime": spoil}))
    ours, peer = jobs_of(plan.METALRNN, plan.ORT)
    assert list(meter.seconds([ours, peer])) == [ours]
    assert len(meter.problems) == 1 and f"ORT, small, inference: {problem}" in meter.problems[0]
    assert "onnxruntime" in meter.crew.dismissed
