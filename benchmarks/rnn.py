"""The comparisons of `metalrnn bench`, as asv benchmarks.

Each comparison of the plan gives two classes, such as `CpuLstmTrainingTime` and
`CpuLstmTrainingRatio`. What needs a missing device or library is skipped.
"""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import metalrnn as mr
from metalrnn._tools.bench import cases, plan, probes, runner, suites
from metalrnn._tools.bench.measure import Meter
from metalrnn._tools.bench.runner import Workload
from metalrnn._tools.bench.workers import Workers
from metalrnn.backend.registry import EMULATED

_TIMEOUT_SECONDS = 300  # with room for a first compile


@contextlib.contextmanager
def _meter() -> Iterator[Meter]:
    with Workers() as workers:
        meter = Meter(workers)
        yield meter
    if meter.problems:
        raise RuntimeError("\n".join(meter.problems))


def _require(device: str, *conditions: object) -> None:
    if not all(conditions) or (device != "cpu" and device not in mr.devices()):
        raise NotImplementedError  # asv's word for a skip


def _workload(device: str, task: str, case: str, library: plan.Library) -> Workload:
    _require(device, library.can_run(plan.CASES[case]))
    return Workload(library, plan.CASES[case], device, task == "training")


def _time(comparison: plan.Comparison) -> type:
    libraries = {library.name: library for library in comparison.libraries}

    class Time:
        """One call, by asv's own clock."""

        params = [case.name for case in comparison.cases], list(libraries)
        param_names = "shape", "library"
        timeout = _TIMEOUT_SECONDS

        def __init__(self) -> None:
            self.settings = contextlib.ExitStack()  # asv tears down after a skip, too

        def setup(self, case: str, library: str) -> None:
            ready = runner.build(
                _workload(comparison.device, comparison.task, case, libraries[library])
            )
            self.call = ready.call
            self.settings.enter_context(ready.settings())
            self.call()

        def teardown(self, case: str, library: str) -> None:
            self.settings.close()

        def time_call(self, case: str, library: str) -> None:
            self.call()

    return Time


def _ratio(comparison: plan.Comparison) -> type:
    ratios = {ratio.name: ratio for ratio in comparison.ratios}
    selection = suites.Selection(comparison.device)

    class Ratio:
        """A peer's time over ours, with the two taking turns."""

        params = [case.name for case in comparison.cases], list(ratios)
        param_names = "shape", "ratio"
        timeout, unit = _TIMEOUT_SECONDS, "ratio"

        def setup(self, case: str, ratio: str) -> None:
            ours = _workload(comparison.device, comparison.task, case, ratios[ratio].ours)
            peers = selection.workloads(ratios[ratio].peers, ours.case, comparison.task)
            _require(comparison.device, peers)
            self.workloads = [ours, *peers]

        def track_ratio(self, case: str, ratio: str) -> float:
            with _meter() as meter:
                rows = suites.compare(comparison, self.workloads, meter)
            return rows[case][ratio].value

    return Ratio


def _memory(
    device: str, task: plan.Task, shapes: Iterable[cases.Case], measured: Iterable[plan.Library]
) -> type:
    libraries = {library.name: library for library in measured}

    class Memory:
        """What one call adds. asv's `peakmem_` would count the library's own code as well."""

        params = [case.name for case in shapes], list(libraries)
        param_names = "shape", "library"
        timeout, unit = _TIMEOUT_SECONDS, "bytes"

        def setup(self, case: str, library: str) -> None:
            self.workload = _workload(device, task, case, libraries[library])

        def track_peak(self, case: str, library: str) -> int:
            with _meter() as meter:
                peaks = meter.peak_bytes([self.workload])
            return peaks[self.workload]

    return Memory


def _publish(benchmark: type, *words: str) -> None:
    name = re.sub(r"\W", "", " ".join([*words, benchmark.__name__]).title())
    benchmark.__name__ = benchmark.__qualname__ = name
    globals()[name] = benchmark


for _comparison in plan.COMPARISONS:
    if _comparison.device not in EMULATED:
        _words = _comparison.device, _comparison.subject, _comparison.task
        _publish(_ratio(_comparison), *_words)
        if _comparison.suite != "load":  # its thread count is a setting of the worker's process
            _publish(_time(_comparison), *_words)
for _device, _by_task in plan.MEMORY_LIBRARIES.items():
    for _task, _libraries in _by_task.items():
        _shapes = plan.memory_cases(_device)
        _publish(_memory(_device, _task, _shapes, _libraries), _device, "LSTM", _task)
    _libraries = plan.recompute_libraries(_device)
    _publish(_memory(_device, "training", cases.RECOMPUTED, _libraries), _device, "Recompute")


class CpuShareOfPeak:
    params = [case.name for case in cases.BATCHED], plan.TASKS
    param_names = "shape", "task"
    timeout, unit = _TIMEOUT_SECONDS, "share"

    def track_share(self, case: str, task: str) -> float:
        workload = _workload("cpu", task, case, plan.METALRNN)
        with _meter() as meter:
            seconds, peak = meter.seconds([workload]), meter.peak_flops
        return workload.case.flops(workload.training) / seconds[workload] / peak


class CpuTenfold:
    params = [case.name for case in cases.TENFOLD], plan.TASKS, ["time", "memory"]
    param_names = "shape", "task", "measure"
    timeout, unit = _TIMEOUT_SECONDS, "ratio"

    def setup_cache(self) -> Any:
        with _meter() as meter:
            return {task: suites.scaling("cpu", task, meter) for task in plan.TASKS}

    def track_growth(self, tables: Any, case: str, task: str, measure: str) -> float:
        return float(tables[task][case][f"growth of {measure}"].value)


class MlxGraph:
    """What MLX would send to a GPU. Counting it needs none."""

    _libraries = {library.name: library for library in (plan.MLX_LAYERS, plan.MLX)}
    params = [case.name for case in plan.mlx_cases("metal")], plan.TASKS, list(_libraries)
    param_names = "shape", "task", "library"
    timeout, unit = _TIMEOUT_SECONDS, "count"

    def setup(self, case: str, task: str, library: str) -> None:
        workload = _workload("cpu", task, case, self._libraries[library])
        with _meter() as meter:
            self.row = suites.mlx_graphs([workload], meter)[case]

    def track_nodes(self, case: str, task: str, library: str) -> float:
        return self.row[f"{library} nodes"].value

    def track_launches(self, case: str, task: str, library: str) -> float:
        return self.row[f"{library} launches"].value


class Startup:
    params = plan.SUITES["startup"], plan.TASKS
    param_names = "device", "task"
    timeout, unit = _TIMEOUT_SECONDS, "seconds"

    def setup(self, device: str, task: str) -> None:
        _require(device)

    def track_first_process(self, device: str, task: str) -> float:
        return probes.startup(device, task == "training")[0]

    def track_second_process(self, device: str, task: str) -> float:
        return probes.startup(device, task == "training")[1]


def _probe(probe: Callable[[], float]) -> float:
    with Workers() as workers:
        return workers.call("steadiness", probe)


class CpuMemoryOverCalls:
    timeout, unit = _TIMEOUT_SECONDS, "bytes"

    def track_growth(self) -> float:
        return _probe(probes.growth_over_calls)


class CpuIdle:
    timeout, unit = _TIMEOUT_SECONDS, "cores"

    def track_load(self) -> float:
        return _probe(probes.idle_load)


class CpuInterrupt:
    timeout, unit = _TIMEOUT_SECONDS, "seconds"

    def track_latency(self) -> float:
        return _probe(probes.interrupt_latency)
