"""Copies of 64 MB of float32 into new memory, against NumPy's on the CPU and torch's on NVIDIA.

`python -m benchmarks.copies DEVICE` prints the same figures as a table.
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import metalrnn as mr
from metalrnn.backend import registry
from metalrnn.backend.gpu.runtime import Runtime

# Rows that are a power of two apart fight for the same cache sets, so there is one of each kind.
SHAPES = {"4096x4096": (4096, 4096), "4001x4193": (4001, 4193)}
LAYOUTS = ["contiguous", "transposed"]
_ROUNDS = {"cpu": 9, "cuda": 201}

Call = Callable[[], object]


def _calls(device: str, shape: str, layout: str) -> tuple[Call, Call]:
    """Our copy and the peer's. Each returns when the copy is complete."""
    data = np.random.default_rng(0).random(SHAPES[shape], np.float32)

    def viewed(array: Any) -> Any:
        return array.T if layout == "transposed" else array

    ours, target = viewed(mr.asarray(data, device)), registry.get(device)
    np.testing.assert_array_equal(ours.copy(), viewed(data))
    if not isinstance(target, Runtime):
        return ours.copy, viewed(data).copy

    import torch

    theirs, launcher = viewed(torch.from_numpy(data).cuda()), target.launcher
    clone = functools.partial(theirs.clone, memory_format=torch.contiguous_format)

    def finished(call: Call) -> None:
        call()
        launcher.synchronize()

    return functools.partial(finished, ours.copy), functools.partial(finished, clone)


def _seconds(calls: tuple[Call, Call], rounds: int) -> list[float]:
    """The median wall time of each call, with the two taking turns."""
    samples: list[list[float]] = [[], []]
    for _ in range(rounds):
        for call, times in zip(calls, samples, strict=True):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in samples]


class _Copies:
    params = list(_ROUNDS), list(SHAPES), LAYOUTS
    param_names = "device", "shape", "layout"
    timeout = 300

    def setup(self, device: str, shape: str, layout: str) -> None:
        if device != "cpu" and device not in mr.devices():
            raise NotImplementedError  # asv's word for a skip
        self.calls = _calls(device, shape, layout)


class CopyTime(_Copies):
    def time_copy(self, device: str, shape: str, layout: str) -> None:
        self.calls[0]()


class CopyRatio(_Copies):
    unit = "ratio"

    def track_ratio(self, device: str, shape: str, layout: str) -> float:
        """The peer's time over ours."""
        ours, peer = _seconds(self.calls, _ROUNDS[device])
        return peer / ours


def main(device: str = "cpu") -> None:
    print(registry.get(device).description)
    print("| Shape | Source | metalrnn, ms | Peer, ms | Ratio |\n|---|---|---|---|---|")
    for shape in SHAPES:
        for layout in LAYOUTS:
            ours, peer = _seconds(_calls(device, shape, layout), _ROUNDS[device])
            print(
                f"| {shape} | {layout} | {ours * 1e3:.3g} | {peer * 1e3:.3g} | {peer / ours:.2f} |"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
