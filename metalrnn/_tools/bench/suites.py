"""Carries out the plan: from a choice of suites to tables of figures."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from metalrnn._tools.bench import cases, plan, probes
from metalrnn._tools.bench.cases import Case
from metalrnn._tools.bench.measure import Meter
from metalrnn._tools.bench.plan import Comparison, Library, Task
from metalrnn._tools.bench.report import Figure, Row, Unit
from metalrnn._tools.bench.runner import Workload


@dataclass(frozen=True)
class Selection:
    device: str
    suites: tuple[str, ...] = ("shapes",)
    tasks: tuple[Task, ...] = plan.TASKS
    shapes: tuple[Case, ...] = ()  # none for all
    libraries: tuple[str, ...] = ()  # none for all
    graphs: bool = True  # whether calls that are captured in a CUDA graph are timed too

    def cases(self, offered: tuple[Case, ...], suite: str) -> list[Case]:
        """Those of a suite's cases that were asked for, and shapes given by their sizes."""
        own = suite in ("shapes", "memory", "mlx")
        chosen = [c for c in self.shapes if c in offered or (own and c.name not in plan.CASES)]
        return chosen if self.shapes else list(offered)

    def workloads(self, libraries: Iterable[Library], case: Case, task: Task) -> list[Workload]:
        return [
            Workload(library, case, self.device, task == "training")
            for library in libraries
            if library.can_run(case) and (not self.libraries or library.name in self.libraries)
            if self.graphs or library not in plan.GRAPHS
        ]


class Measurement(NamedTuple):
    """A piece of work that gives some rows of a table."""

    suite: str
    title: str
    measure: Callable[[Meter], dict[str, Row]]


def measurements(selection: Selection) -> Iterator[Measurement]:
    for suite in selection.suites:
        for comparison in plan.COMPARISONS:
            if (comparison.suite, comparison.device) == (suite, selection.device):
                yield from _comparisons(selection, comparison)
        if suite == "load":
            yield Measurement(suite, "Steadiness", steadiness)
        for task in selection.tasks:
            yield from _task_measurements(selection, suite, task)


def _comparisons(selection: Selection, comparison: Comparison) -> Iterator[Measurement]:
    title = f"{comparison.subject}, {comparison.task}"
    for case in selection.cases(comparison.cases, comparison.suite):
        workloads = selection.workloads(comparison.libraries, case, comparison.task)
        if workloads and comparison.task in selection.tasks:
            yield Measurement(
                comparison.suite, title, functools.partial(compare, comparison, workloads)
            )


def _task_measurements(selection: Selection, suite: str, task: Task) -> Iterator[Measurement]:
    device = selection.device
    if suite == "memory":
        for case in selection.cases(plan.memory_cases(device), suite):
            if workloads := selection.workloads(plan.MEMORY_LIBRARIES[device][task], case, task):
                yield Measurement(
                    suite, f"Peak memory, {task}", functools.partial(peak_memory, workloads)
                )
    elif suite == "packed":
        libraries = plan.packed_libraries(device)
        if workloads := selection.workloads(libraries, cases.UNEVEN, task):
            title = f"Peak memory of one long row, {task}"
            yield Measurement(suite, title, functools.partial(packed_memory, workloads))
    elif suite == "recompute" and task == "training":
        for case in selection.cases(cases.RECOMPUTED, suite):
            if workloads := selection.workloads(plan.recompute_libraries(device), case, task):
                title = "Peak memory with recompute, training"
                yield Measurement(suite, title, functools.partial(peak_memory, workloads))
    elif suite == "mlx":
        for case in selection.cases(plan.mlx_cases("metal"), suite):
            if workloads := selection.workloads((plan.MLX_LAYERS, plan.MLX), case, task):
                title = f"MLX's graph for a GPU, {task}"
                yield Measurement(suite, title, functools.partial(mlx_graphs, workloads))
    elif suite == "scaling":
        yield Measurement(
            suite, f"Ten times the work, {task}", functools.partial(scaling, device, task)
        )
    elif suite == "startup":
        yield Measurement(
            suite, "From start to first result", functools.partial(startup, device, task)
        )


def compare(comparison: Comparison, workloads: list[Workload], meter: Meter) -> dict[str, Row]:
    """The times of some libraries on one case, and the ratios that they give."""
    case = workloads[0].case
    seconds = {workload.library: time for workload, time in meter.seconds(workloads).items()}
    row = {library.name: Figure(time, "seconds") for library, time in seconds.items()}
    unit: Unit = "factor" if comparison.suite == "load" else "speedup"  # there, the peer is us
    for ratio in comparison.ratios:
        peers = [seconds[peer] for peer in ratio.peers if peer in seconds]
        if peers and ratio.ours in seconds:
            row[ratio.name] = Figure(min(peers) / seconds[ratio.ours], unit)
    if (comparison.suite, comparison.device) == ("shapes", "cpu") and case in cases.BATCHED:
        ours = next((lib for lib in (plan.METALRNN, plan.MODULE) if lib in seconds), None)
        if ours:
            flops = case.flops(comparison.task == "training") / seconds[ours]
            row[f"{ours.name} / FMA peak"] = Figure(flops / meter.peak_flops, "share")
    return {case.name: row}


def peak_memory(workloads: list[Workload], meter: Meter) -> dict[str, Row]:
    case, peaks = workloads[0].case, meter.peak_bytes(workloads)
    row = {workload.library.name: Figure(peak, "bytes") for workload, peak in peaks.items()}
    if case in cases.TENFOLD:  # elsewhere, the weights' share would blur it
        for workload, peak in peaks.items():
            floats = peak / 4 / (case.T * case.B * case.H)
            row[f"{workload.library.name}, floats a unit"] = Figure(floats, "number")
    return {case.name: row}


def packed_memory(workloads: list[Workload], meter: Meter) -> dict[str, Row]:
    """Each library's peak on packed input, and that over its peak on as many dense tokens."""
    dense = [workload._replace(case=cases.EVEN) for workload in workloads]
    peaks, dense_peaks, row = meter.peak_bytes(workloads), meter.peak_bytes(dense), {}
    for packed, even in zip(workloads, dense, strict=True):
        if packed in peaks and dense_peaks.get(even):
            name = packed.library.name
            row[name] = Figure(peaks[packed], "bytes")
            row[f"{name} / its dense"] = Figure(peaks[packed] / dense_peaks[even], "factor")
    return {cases.UNEVEN.name: row}


def mlx_graphs(workloads: list[Workload], meter: Meter) -> dict[str, Row]:
    row: Row = {}
    for library, case, _, training in workloads:
        counts = meter.workers.call("graphs", _count, case, training, library == plan.MLX_LAYERS)
        row |= {f"{library.name} {name}": Figure(n, "count") for name, n in counts.items()}
    return {case.name: row}


def _count(case: Case, training: bool, ours: bool) -> dict[str, int]:
    from metalrnn._tools.bench import mlx_graphs  # it imports MLX, so only a worker does

    return mlx_graphs.of_case(case, training, ours)._asdict()


def scaling(device: str, task: Task, meter: Meter) -> dict[str, Row]:
    shapes = (cases.FORECAST, *cases.TENFOLD)
    workloads = [Workload(plan.METALRNN, case, device, task == "training") for case in shapes]
    seconds, peaks = meter.seconds(workloads), meter.peak_bytes(workloads)
    if len(seconds) + len(peaks) < 2 * len(workloads):
        return {}
    return {
        workload.case.name: {
            "time": Figure(seconds[workload], "seconds"),
            "memory": Figure(peaks[workload], "bytes"),
            "growth of time": Figure(seconds[workload] / seconds[workloads[0]], "factor"),
            "growth of memory": Figure(peaks[workload] / peaks[workloads[0]], "factor"),
        }
        for workload in workloads
    }


def startup(device: str, task: Task, meter: Meter) -> dict[str, Row]:
    meter.doing("compiling into an empty cache")
    first, second = (Figure(s, "seconds") for s in probes.startup(device, task == "training"))
    return {task: {"first process": first, "second process": second}}


def steadiness(meter: Meter) -> dict[str, Row]:
    meter.doing("probing")
    growth = meter.workers.call("steadiness", probes.growth_over_calls)
    idle = meter.workers.call("steadiness", probes.idle_load)
    latency = meter.workers.call("steadiness", probes.interrupt_latency)
    return {
        f"memory gained over {probes.CALLS:,} calls": {"mr": Figure(growth, "bytes")},
        "share of a core used while idle": {"mr": Figure(idle, "share")},
        "from Ctrl-C to KeyboardInterrupt": {"mr": Figure(latency, "seconds")},
    }
