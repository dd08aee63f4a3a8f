"""What runs inside a worker: one library's call on one case, timed or measured for memory."""

import contextlib
import importlib
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from metalrnn._tools.bench import memory
from metalrnn._tools.bench.cases import Case, Floats
from metalrnn._tools.bench.plan import Library

_SAMPLE_SIZE = 1 << 16


class Workload(NamedTuple):
    library: Library
    case: Case
    device: str
    training: bool


class PreparedCall(NamedTuple):
    """A call that is ready to be repeated. It returns once the device has finished."""

    call: Callable[[], Any]
    # What `call` returned, by common names: y, h and c, or the gradients of x and each weight.
    results: Callable[[Any], dict[str, Floats]]
    settings: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    peak_bytes: Callable[[Callable[[], Any]], int] = memory.resident_growth


_prepared: dict[Workload, PreparedCall] = {}


def build(workload: Workload) -> PreparedCall:
    module, function = workload.library.builder.split(":")
    builder = getattr(importlib.import_module(f"{__package__}.{module}"), function)
    prepared: PreparedCall = builder(workload.case, workload.device, workload.training)
    return prepared


def prepare(workload: Workload) -> dict[str, Floats]:
    """Build a workload for `time_calls` and run it once. Returns a sample of each result."""
    prepared = _prepared[workload] = build(workload)
    with prepared.settings():
        results = prepared.results(prepared.call())
    return {name: _sample(values) for name, values in results.items()}


def time_calls(workload: Workload, seconds: float) -> list[float]:
    """The times of as many calls as fit, and at least two: the first finds the caches cold."""
    prepared, clock = _prepared[workload], time.perf_counter
    call, times = prepared.call, list[float]()
    with prepared.settings():
        deadline = clock() + seconds
        while len(times) < 2 or clock() < deadline:
            start = clock()
            call()
            times.append(clock() - start)
    return times


def forget() -> None:
    _prepared.clear()


def peak_bytes(workload: Workload) -> int:
    """The most memory that one call adds, its results included."""
    # Two steps first, so that loading the library's code and starting its threads do not count.
    short = workload.case._replace(
        T=min(workload.case.T, 2), shortest=min(workload.case.shortest, 1)
    )
    prepare(workload._replace(case=short))
    forget()
    if ours := sys.modules.get("metalrnn.backend.cpu.memory"):  # a peer's process has none
        ours.pool.trim(0)  # the call would use it without being charged
    prepared = build(workload)
    with prepared.settings():
        return prepared.peak_bytes(prepared.call)


def _sample(values: Floats) -> Floats:
    if values.size <= _SAMPLE_SIZE:
        return values.flatten()
    return np.take(values, np.random.default_rng(0).integers(values.size, size=_SAMPLE_SIZE))
