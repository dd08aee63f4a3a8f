"""What runs inside a worker: one library's call on one case, timed or weighed."""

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


class Job(NamedTuple):
    library: Library
    case: Case
    device: str
    training: bool


class Trial(NamedTuple):
    """A call that is ready to be repeated. It returns once the device has finished."""

    call: Callable[[], Any]
    # What `call` returned, by common names: y, h and c, or the gradients of x and each weight.
    results: Callable[[Any], dict[str, Floats]]
    settings: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    peak_bytes: Callable[[Callable[[], Any]], int] = memory.resident_growth


_prepared: dict[Job, Trial] = {}


def build(job: Job) -> Trial:
    module, function = job.library.builder.split(":")
    builder = getattr(importlib.import_module(f"{__package__}.{module}"), function)
    trial: Trial = builder(job.case, job.device, job.training)
    return trial


def prepare(job: Job) -> dict[str, Floats]:
    """Build a job for `take_turn` and run it once. Returns a sample of each result."""
    trial = _prepared[job] = build(job)
    with trial.settings():
        results = trial.results(trial.call())
    return {name: _sample(values) for name, values in results.items()}


def take_turn(job: Job, seconds: float) -> list[float]:
    """The times of as many calls as fit, and at least two: the first finds the caches cold."""
    trial, clock = _prepared[job], time.perf_counter
    call, times = trial.call, list[float]()
    with trial.settings():
        deadline = clock() + seconds
        while len(times) < 2 or clock() < deadline:
            start = clock()
            call()
            times.append(clock() - start)
    return times


def forget() -> None:
    _prepared.clear()


def peak_bytes(job: Job) -> int:
    """The most memory that one call adds, its results included."""
    # Two steps first, so that loading the library's code and starting its threads do not count.
    short = job.case._replace(T=min(job.case.T, 2), shortest=min(job.case.shortest, 1))
    prepare(job._replace(case=short))
    forget()
    if ours := sys.modules.get("metalrnn.backend.cpu.results"):  # a peer's process has none
        ours.release_kept()  # the call would use it without being charged
    trial = build(job)
    with trial.settings():
        return trial.peak_bytes(trial.call)


def _sample(values: Floats) -> Floats:
    if values.size <= _SAMPLE_SIZE:
        return values.flatten()
    return np.take(values, np.random.default_rng(0).integers(values.size, size=_SAMPLE_SIZE))
