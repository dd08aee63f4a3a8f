"""Times the two Metal launchers against each other, for `metalrnn tune`."""

import statistics
import time

from metalrnn.backend import cells, selfcheck
from metalrnn.backend.gpu.device import GpuDevice
from metalrnn.backend.gpu.gemm import FLOAT32
from metalrnn.backend.gpu.tune import Timing
from metalrnn.backend.resources import launcher_choice
from metalrnn.backend.sample import Sample, Trial
from metalrnn.backend.spec import LayerSpec

SHAPES = ((100, 1, 64), (64, 32, 128), (32, 16, 512))  # T, B and H: a stream, a batch, a wide layer
_RUNS = 4
_MARGIN = 1.05  # the standard launcher stays unless the other wins clearly


def compare(standard: GpuDevice, direct: GpuDevice) -> Timing | None:
    """Time training steps on both, and store the winner for "auto".

    A launcher that fails the self-check is not timed. None if both do.
    """
    sound = [device for device in (standard, direct) if selfcheck.failure(device) is None]
    if not sound:
        return None
    seconds = {
        device.name: statistics.geometric_mean(_step_seconds(device, *shape) for shape in SHAPES)
        for device in sound
    }
    winner = min(seconds, key=lambda name: seconds[name] * (_MARGIN if name == direct.name else 1))
    launcher_choice.save(standard.description, winner)
    return Timing("the launcher for 'auto'", seconds, winner)


def _step_seconds(device: GpuDevice, T: int, B: int, H: int) -> float:
    """The best of some runs: the first one compiles and plans as well."""
    trial = Trial(device, Sample(LayerSpec(cells.LSTM, H, H, 0, 1, True, FLOAT32), T, B))

    def seconds() -> float:
        start = time.perf_counter()
        for run_pass in (trial.forward, trial.backward):
            run_pass()
            device.launcher.synchronize()
        return time.perf_counter() - start

    return min(seconds() for _ in range(_RUNS))
