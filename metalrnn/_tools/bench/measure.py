"""Times and peak memory of workloads, taken fairly."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence

from metalrnn._tools.bench import runner
from metalrnn._tools.bench.cases import Case, Floats
from metalrnn._tools.bench.runner import Workload
from metalrnn._tools.bench.workers import WorkerError, Workers
from metalrnn.backend.accuracy import error

ROUNDS = 6
_CPU_TURN_SECONDS = 0.06
_GPU_TURN_SECONDS = 0.02


class Meter:
    """Measures workloads. One that fails gets no figure, and a line in `problems`."""

    def __init__(
        self,
        workers: Workers,
        rounds: int = ROUNDS,
        doing: Callable[[str], None] = lambda text: None,
    ) -> None:
        self.workers = workers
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
        return self.workers.call("metalrnn", fma.peak_flops)

    def seconds(self, workloads: Sequence[Workload]) -> dict[Workload, float]:
        """Each workload's time a call. They take turns, so that a drifting machine slows all alike.

        Only a workload whose results agree with those of the first on its case is timed.
        """
        earlier_problems = len(self.problems)
        times: dict[tuple[Workload, str], list[float]] = {
            entry: [] for entry in self._prepare(workloads)
        }
        self.doing("timing")
        for _ in range(self.rounds):
            for workload, process in list(times):
                turn = _CPU_TURN_SECONDS if workload.device == "cpu" else _GPU_TURN_SECONDS
                try:
                    times[workload, process] += self.workers.call(
                        process, runner.time_calls, workload, turn
                    )
                except WorkerError as failure:
                    self._report(workload, failure)
                    del times[workload, process]
        for process in {
            process for workload in workloads for process in workload.library.processes
        }:
            if len(self.problems) > earlier_problems:
                self.workers.end(process)  # a GPU's error would fail all later workloads as well
            else:
                self.workers.call(process, runner.forget)
        best: dict[Workload, float] = {}
        for (workload, _), samples in times.items():
            typical = min(samples) if workload.device == "cpu" else statistics.median(samples)
            best[workload] = min(typical, best.get(workload, math.inf))
        return best

    def peak_bytes(self, workloads: Sequence[Workload]) -> dict[Workload, int]:
        """Each workload's peak memory, in a new process: an old one would reuse its pool."""
        self.doing("measuring memory")
        peaks = {}
        for workload in workloads:
            # On CUDA, torch's allocator counts the bytes in use, pooled or not.
            process = workload.library.processes[0] if workload.device == "cuda" else "new"
            try:
                peaks[workload] = self.workers.call(process, runner.peak_bytes, workload)
            except WorkerError as failure:
                self._report(workload, failure)
            self.workers.end("new")
        return peaks

    def _prepare(self, workloads: Sequence[Workload]) -> list[tuple[Workload, str]]:
        ready = []
        first: dict[Case, tuple[str, dict[str, Floats]]] = {}
        for workload in workloads:
            self.doing(f"preparing {workload.library.name} (a first use compiles)")
            for process in workload.library.processes:
                try:
                    got = self.workers.call(process, runner.prepare, workload)
                except WorkerError as failure:
                    self._report(workload, failure)
                    break
                other, want = first.setdefault(workload.case, (workload.library.name, got))
                if difference := _difference(got, want, workload.library.tolerance):
                    self._report(
                        workload, f"differs from {other} in {difference}, so it is not timed"
                    )
                    break
                ready.append((workload, process))
        return ready

    def _report(self, workload: Workload, problem: object) -> None:
        task = "training" if workload.training else "inference"
        self.problems.append(f"{workload.library.name}, {workload.case.name}, {task}: {problem}")


def _difference(got: dict[str, Floats], want: dict[str, Floats], tolerance: float) -> str | None:
    for name, values in want.items():
        if not (distance := error(got[name], values)) <= tolerance:
            return f"{name}, by {distance:.1e}"
    return None
