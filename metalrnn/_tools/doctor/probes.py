"""What the doctor runs in a child process. A route is a device's name, or such as "torch mps"."""

import functools
import importlib.util
import statistics
import sys
import time
import warnings

import numpy as np

from metalrnn.backend import events, registry, selfcheck
from metalrnn.backend.errors import DeviceError
from metalrnn.backend.gpu.device import GpuDevice
from metalrnn.backend.gpu.tune import Tuner
from metalrnn.backend.protocol import Device
from metalrnn.shaders import Shader

TORCH, MLX = "torch ", "mlx "

_TIMED_LAUNCHES = 200


def describe(route: str) -> tuple[bool, str]:
    """Whether the route is present; and its hardware, or why it is missing."""
    if route.startswith(MLX) and importlib.util.find_spec("mlx") is None:
        return False, "MLX is not installed. To use it, run: pip install 'metalrnn[mlx]'"
    if not route.startswith(TORCH):
        try:
            return True, _device(route).description
        except DeviceError as error:
            return False, str(error)
    place = route.removeprefix(TORCH)
    if importlib.util.find_spec("torch") is None:
        return False, "torch is not installed. To use it, run: pip install 'metalrnn[torch]'"
    if place == "mps" and sys.platform != "darwin":
        return False, "torch has MPS tensors on a Mac only"
    if place == "cuda" and not (cuda := describe("cuda"))[0]:
        return cuda
    torch = importlib.import_module("torch")
    if not getattr(torch, place).is_available():
        return False, f"torch {torch.__version__} finds no {place} device here"
    return True, _device(route).description


def compile_problem(route: str, shader: Shader) -> str | None:
    try:
        _gpu(route).pipeline(shader)
    except DeviceError as error:
        return str(error)
    return None


def size_problem(route: str, shader: Shader) -> str | None:
    """metalcompute builds a pipeline only at a launch, so this is also where Metal refuses one."""
    device = _gpu(route)
    try:
        granted = device.launcher.granted_threads(device.pipeline(shader))
    except DeviceError as error:
        return str(error)
    if granted == 0:
        return f"kernel {shader.name} never ran: the GPU dropped its launch"
    if granted != shader.threads:
        return f"kernel {shader.name} needs {shader.threads} threads, but is granted {granted}"
    return None


def result_problem(route: str, shader: Shader) -> str | None:
    cause = Tuner(_gpu(route)).failure(shader)
    return cause and f"kernel {shader.name}: {cause}"


def selfcheck_problem(route: str) -> str | None:
    return selfcheck.failure(_device(route))


def launch_cost(route: str) -> str:
    """Of a one-element launch: waited for, and as one of many."""
    device = _gpu(route)
    array = device.empty((1,), np.dtype(np.float32))

    def seconds_each(launches: int) -> float:
        start = time.perf_counter()
        for _ in range(launches):
            device.fill(array, 1.0)
        device.launcher.synchronize()
        return (time.perf_counter() - start) / launches

    alone = statistics.median(seconds_each(1) for _ in range(_TIMED_LAUNCHES))
    with events.profile() as profile:
        among_many = seconds_each(_TIMED_LAUNCHES)
    text = f"{1e6 * alone:.0f} us, with the wait; {1e6 * among_many:.0f} us among many"
    on_the_gpu = profile.gpu_seconds / _TIMED_LAUNCHES
    return f"{text}, {1e6 * on_the_gpu:.1f} us of it on the GPU" if on_the_gpu else text


@functools.cache
def _device(route: str) -> Device:
    if route.startswith(MLX):
        from metalrnn.mlx import _routes

        backend = route.removeprefix(MLX)
        return registry.get("cpu") if backend == "cpu" else _routes.gpu_route(backend).device
    if not route.startswith(TORCH):
        return registry.get(route)
    import torch

    from metalrnn.torch import _binders

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*failed its self-check")  # and would use the CPU
        return _binders.find(None, torch.empty(0, device=route.removeprefix(TORCH)).device).device


def _gpu(route: str) -> GpuDevice:
    device = _device(route)
    assert isinstance(device, GpuDevice)
    return device
