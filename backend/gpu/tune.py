"""Times the variants on one GPU device, for `metalrnn tune`."""

import functools
import math
import time
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple, get_args

import numpy as np

from metalrnn.backend import cells, selfcheck
from metalrnn.backend.gpu import gemm
from metalrnn.backend.gpu.device import GpuDevice
from metalrnn.backend.gpu.gemm import FLOAT32
from metalrnn.backend.gpu.hardware import Hardware
from metalrnn.backend.gpu.rnn import choice, loops, trial
from metalrnn.backend.gpu.rnn.loops import Pass
from metalrnn.backend.preference import preferring
from metalrnn.backend.sample import Sample, Trial
from metalrnn.backend.spec import LayerSpec
from metalrnn.backend.weight_types import WeightType
from metalrnn.shaders import Shader

_BATCHES = (1, 4, 16, 64, 256, 1024)
_MAX_UNITS = 2**21  # of a timed call, T * B * H: it keeps a trial's memory under 200 MB
_HOPELESS = 20  # a variant that is estimated this many times slower than another is not timed
_RUNS = 5


class Problem(NamedTuple):
    name: str
    work: float  # multiply-adds
    shaders: list[Shader]
    prepare: Callable[[], Callable[[], None]]  # makes the data, and returns the call to time


class Timing(NamedTuple):
    problem: str
    seconds: dict[str, float]
    winner: str


class Tuner:
    def __init__(self, device: GpuDevice) -> None:
        self._device = device
        self._checked: dict[Shader, str | None] = {}

    @property
    def failures(self) -> dict[str, str]:
        """What is wrong with each variant that failed its check against the reference."""
        return {shader.name: cause for shader, cause in self._checked.items() if cause}

    def problems(self) -> list[Problem]:
        """One problem of each class that tuning is stored for, the smallest first."""
        classes = {p.name: p for p in (*self._loop_problems(), *self._product_problems())}
        return sorted(classes.values(), key=lambda problem: problem.work)

    def time(self, problem: Problem) -> Timing | None:
        """The times of the variants that are right, or None if none is."""
        call, seconds = problem.prepare(), dict[str, float]()
        for shader in problem.shaders:
            if self.failure(shader) is None:
                with preferring(shader.name):
                    best = min(seconds.values(), default=math.inf)
                    seconds[shader.name] = self._seconds(call, give_up_past=2 * best)
        return (
            Timing(problem.name, seconds, min(seconds, key=seconds.__getitem__))
            if seconds
            else None
        )

    def _seconds(self, call: Callable[[], None], give_up_past: float) -> float:
        least = math.inf
        for run in range(_RUNS):
            start = time.perf_counter()
            call()
            self._device.launcher.synchronize()
            least = min(least, time.perf_counter() - start)
            if run and least > give_up_past:  # the first run plans and allocates as well
                break
        return least

    def failure(self, shader: Shader) -> str | None:
        """How the variant differs from the reference, or None."""
        if shader not in self._checked:
            self._checked[shader] = self._check(shader)
        return self._checked[shader]

    def _check(self, shader: Shader) -> str | None:
        if shader.entry == "matmul":
            return gemm.matmul_failure(self._device, shader)
        cell = cells.BY_NAME.get(str(dict(shader.macros).get("CELL")), cells.LSTM)
        uses = trial.full_uses(shader, cell)
        with preferring(*trial.with_variant(shader, cell)):
            causes = (selfcheck.layer_failure(self._device, *use) for use in uses)
            return next(filter(None, causes), None)

    def _loop_problems(self) -> Iterator[Problem]:
        hardware = self._device.hardware
        for spec in _specs():
            H = spec.hidden_size
            for B in _BATCHES:
                # Long enough for the loop to outweigh the launches round it.
                T = min(max(16, 2**24 // (B * H * H)), 256, _MAX_UNITS // (B * H))
                passes: tuple[Pass, ...] = ("forward",) if spec.matrix_type else get_args(Pass)
                for which in passes if T >= 8 else ():
                    hopeful = _hopeful(hardware, which, spec, T, B)
                    prepare = functools.partial(self._pass, which, spec, T, B)
                    yield Problem(
                        loops.problem(which, spec, B),
                        spec.cell.slots * T * B * H * H,
                        hopeful,
                        prepare,
                    )

    def _product_problems(self) -> Iterator[Problem]:
        for side in (128, 256, 512, 1024, 2048):  # of the result, were it square
            for K in (8, 64, 512):
                spec = LayerSpec(cells.LSTM, K, min(side // 4, 128), 0, 1, True, FLOAT32)
                rows = side * side // (4 * spec.hidden_size)
                B = min(rows, 256)
                for entry, prepare in {
                    "matmul": functools.partial(self._matmul, side, K),
                    "rnn_inputs": functools.partial(self._pass, "forward", spec, rows // B, B),
                    "rnn_gradients": functools.partial(self._pass, "backward", spec, rows // B, B),
                }.items():
                    name = gemm.problem(entry, *choice.product_sizes(spec, rows))
                    shaders = [kernel.shader for kernel in gemm.kernels(entry)]
                    yield Problem(name, side * side * (K + spec.hidden_size), shaders, prepare)

    def _pass(self, which: Pass, spec: LayerSpec, T: int, B: int) -> Callable[[], None]:
        layer = Trial(self._device, Sample(spec, T, B))
        layer.forward()
        return layer.forward if which == "forward" else layer.backward

    def _matmul(self, side: int, K: int) -> Callable[[], None]:
        device, rng = self._device, np.random.default_rng(0)
        a, b = (device.upload(rng.random(shape), FLOAT32) for shape in ((side, K), (K, side)))
        return functools.partial(gemm.matmul, device, device.empty((side, side), FLOAT32), a, b)


def _hopeful(hardware: Hardware, which: Pass, spec: LayerSpec, T: int, B: int) -> list[Shader]:
    """The time loops that are worth timing, the likeliest first. Unproven ones get a fair turn."""
    candidates = loops.candidates(hardware, which, spec, B)
    ranked = sorted(candidates, key=lambda loop: loop.seconds(hardware, spec, T))
    limit = _HOPELESS * ranked[0].seconds(hardware, spec, T)
    fair = [loop._replace(unproven=False) for loop in ranked]
    return [loop.shader for loop in fair if loop.seconds(hardware, spec, T) <= limit]


def _specs() -> Iterator[LayerSpec]:
    for H in loops.TUNED_SIZES:
        for cell in cells.BY_NAME.values():
            yield LayerSpec(cell, 8, H, 0, 1, True, FLOAT32)
        yield LayerSpec(cells.LSTM, 8, H, H // 2, 1, True, FLOAT32)
        if H >= loops.NARROW_UNITS:
            for cell, kind in product(
                cells.BY_NAME.values(), (WeightType.FLOAT16, WeightType.INT8)
            ):
                yield LayerSpec(cell, 8, H, 0, 1, True, FLOAT32, kind)
