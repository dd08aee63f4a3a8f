"""Times and peak memory of jobs, taken fairly."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence

from metalrnn._tools.bench import trial
from metalrnn._tools.bench.cases import Case, Floats
from metalrnn._tools.bench.crew import Crew, WorkerError
from metalrnn._tools.bench.trial import Job
from metalrnn.backend.accuracy import error

ROUNDS = 6
_CPU_TURN_SECONDS = 0.06
_GPU_TURN_SECONDS = 0.02


class Meter:
    """Measures jobs on a crew. A job that fails gets no figure, and a line in `problems`."""

    def __init__(
        self, crew: Crew, rounds: int = ROUNDS, doing: Callable[[str], None] = lambda text: None
    ) -> None:
        self.crew = crew
        self.rounds = rounds
        self.doing = doing
        self.problems: list[str] = []

    @functools.cached_property
    def peak_flops(self) -> float:
        """What the CPU can do with all threads."""
        from metalrnn._tools.bench import (
            fma,  # it imports Numba, which the other measures do without
        )

        self.doing("measuring the FMA peak")
        return self.crew.call("metalrnn", fma.peak_flops)

    def seconds(self, jobs: Sequence[Job]) -> dict[Job, float]:
        """Each job's time a call. They take turns, so that a drifting machine slows all alike.

        Only a job whose results agree with those of the first on its case is timed.
        """
        earlier_problems = len(self.problems)
        times: dict[tuple[Job, str], list[float]] = {entry: [] for entry in self._prepare(jobs)}
        self.doing("timing")
        for _ in range(self.rounds):
            for job, process in list(times):
                turn = _CPU_TURN_SECONDS if job.device == "cpu" else _GPU_TURN_SECONDS
                try:
                    times[job, process] += self.crew.call(process, trial.take_turn, job, turn)
                except WorkerError as failure:
                    self._report(job, failure)
                    del times[job, process]
        for process in {process for job in jobs for process in job.library.processes}:
            if len(self.problems) > earlier_problems:
                self.crew.dismiss(process)  # a GPU's error would fail all later jobs as well
            else:
                self.crew.call(process, trial.forget)
        best: dict[Job, float] = {}
        for (job, _), samples in times.items():
            typical = min(samples) if job.device == "cpu" else statistics.median(samples)
            best[job] = min(typical, best.get(job, math.inf))
        return best

    def peak_bytes(self, jobs: Sequence[Job]) -> dict[Job, int]:
        """Each job's peak memory, in a new process: an old one would reuse what it has pooled."""
        self.doing("weighing")
        peaks = {}
        for job in jobs:
            # On CUDA, torch's allocator counts the bytes in use, pooled or not.
            process = job.library.processes[0] if job.device == "cuda" else "new"
            try:
                peaks[job] = self.crew.call(process, trial.peak_bytes, job)
            except WorkerError as failure:
                self._report(job, failure)
            self.crew.dismiss("new")
        return peaks

    def _prepare(self, jobs: Sequence[Job]) -> list[tuple[Job, str]]:
        ready = []
        first: dict[Case, tuple[str, dict[str, Floats]]] = {}
        for job in jobs:
            self.doing(f"preparing {job.library.name} (a first use compiles)")
            for process in job.library.processes:
                try:
                    got = self.crew.call(process, trial.prepare, job)
                except WorkerError as failure:
                    self._report(job, failure)
                    break
                other, want = first.setdefault(job.case, (job.library.name, got))
                if difference := _difference(got, want, job.library.tolerance):
                    self._report(job, f"differs from {other} in {difference}, so it is not timed")
                    break
                ready.append((job, process))
        return ready

    def _report(self, job: Job, problem: object) -> None:
        task = "training" if job.training else "inference"
        self.problems.append(f"{job.library.name}, {job.case.name}, {task}: {problem}")


def _difference(got: dict[str, Floats], want: dict[str, Floats], tolerance: float) -> str | None:
    for name, values in want.items():
        if not (distance := error(got[name], values)) <= tolerance:
            return f"{name}, by {distance:.1e}"
    return None
