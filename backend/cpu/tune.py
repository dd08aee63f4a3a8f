"""Measures whether the BLAS wins the large time-independent products on this machine."""

import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from metalrnn.backend import cells, programs, registry, selfcheck
from metalrnn.backend.cpu import choice, threads
from metalrnn.backend.cpu.choice import Method, Problem
from metalrnn.backend.cpu.job_layout import job_layout
from metalrnn.backend.errors import DeviceError
from metalrnn.backend.preference import preferring
from metalrnn.backend.resources import tuning
from metalrnn.backend.sample import Sample, Trial
from metalrnn.backend.spec import LayerSpec

Timing = tuple[str, dict[str, float], str]  # what was timed, each candidate's seconds, the winner

_T, _B, _SIZE = 32, 32, 384
_ROUNDS = 5
_MARGIN = 1.05  # the BLAS's threads can get in the way of others, so it must win clearly
_SETTLE_SECONDS = 0.15  # for the last candidate's threads to stop spinning


def tune(progress: Callable[[Sequence[Problem]], Iterable[Problem]] = iter) -> list[Timing]:
    """Time whole layers with each method, and store the winners. `progress` wraps the steps."""
    specs = [
        LayerSpec(cells.LSTM, _SIZE, _SIZE, 0, 1, True, np.dtype(name)) for name in ("f4", "f8")
    ]
    calls = [Problem(spec, _T, _B, back, grad_x=back) for spec in specs for back in (False, True)]
    timings = [_compare(problem) for problem in progress(calls)]
    tuning.save(*choice.tuning_identity(), {what: winner for what, _, winner in timings})
    choice.tuned.cache_clear()
    job_layout.cache_clear()
    programs.forget()
    return timings


def _compare(problem: Problem) -> Timing:
    split = choice.choose(problem, threads.get_num_threads(), threads.cores(), frozenset()).split
    methods: list[Method] = [m for m, s in choice.ways() if s == split and m != "in_place"]
    kernels = {
        m: choice.kernel_name(problem.spec.cell, problem.backward, m, split) for m in methods
    }
    for kernel in kernels.values():
        with preferring(kernel):
            small = problem.spec._replace(input_size=70, hidden_size=37)
            if cause := selfcheck.layer_failure(registry.get("cpu"), small, T=7, B=9):
                raise DeviceError(f"the CPU kernel {kernel} is wrong on this machine: {cause}")

    run = _pass_of(problem)
    seconds: dict[str, float] = {}
    for method, kernel in [*kernels.items()] * 2:
        time.sleep(_SETTLE_SECONDS)
        with preferring(kernel):
            best = min(_seconds(run) for _ in range(_ROUNDS))
        seconds[method] = min(best, seconds.get(method, best))
    winner = "blas" if seconds.get("blas", np.inf) * _MARGIN < seconds["packed"] else "packed"
    return choice.tuning_key(problem.spec, problem.backward), seconds, winner


def _seconds(run: Callable[[], None]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _pass_of(problem: Problem) -> Callable[[], None]:
    trial = Trial(registry.get("cpu"), Sample(problem.spec, problem.T, problem.B))
    trial.forward()
    return trial.backward if problem.backward else trial.forward
