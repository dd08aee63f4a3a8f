"""The checks of `metalrnn doctor`."""

import platform
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from importlib import metadata
from typing import Literal, NamedTuple

import numpy as np

from metalrnn import shaders
from metalrnn._tools.fuzz import known_faults
from metalrnn._tools.fuzz.runner import fuzz, run_with_retry
from metalrnn._tools.fuzz.worker import Target, TargetError, Worker
from metalrnn.backend import registry
from metalrnn.backend.errors import DeviceError
from metalrnn.backend.gpu import catalog
from metalrnn.backend.gpu.device import GpuDevice
from metalrnn.backend.launchers.cuda import CudaLauncher
from metalrnn.backend.launchers.metal import MetalLauncher
from metalrnn.backend.protocol import Device
from metalrnn.shaders import Shader

FUZZ_CASES, FUZZ_SECONDS = 200, 15.0  # whichever comes first
_TIMED_LAUNCHES = 200
_PACKAGES = ("metalrnn", "numpy", "numba", "metalcompute", "cuda-bindings", "nvidia-cuda-nvrtc")


class Check(NamedTuple):
    name: str
    status: Literal["ok", "failed", "missing"]
    summary: str  # one line
    problems: Sequence[str] = ()  # in full


def environment() -> dict[str, str]:
    """What a bug report needs to know besides the devices. Nothing here identifies the user."""
    facts = {"system": platform.platform(), "python": sys.version.split()[0]}
    for package in _PACKAGES:
        for found in metadata.distributions(name=package):
            facts.setdefault(package, found.version)
    return facts | {"shaders": shaders.digest()}


def examine(on_step: Callable[[], object]) -> dict[str, list[Check]]:
    """Check every device. `on_step` is called after each shader and each case."""
    devices: dict[str, Device] = {}
    report: dict[str, list[Check]] = {}
    for name in registry.NAMES:
        try:
            devices[name] = registry.get(name)
            report[name] = [Check("device", "ok", devices[name].description)]
        except DeviceError as error:
            report[name] = [Check("device", "missing", str(error))]

    for name, checks in zip(devices, _side_by_side([*devices.values()], on_step), strict=True):
        report[name] += checks
    for name, device in devices.items():  # now that nothing else of ours is running
        if isinstance(device, GpuDevice):
            report[name].append(_launch_cost(device))
    return report


def _side_by_side(devices: list[Device], on_step: Callable[[], object]) -> list[list[Check]]:
    stopping = threading.Event()  # Ctrl-C reaches only the main thread

    def step() -> None:
        if stopping.is_set():
            raise CancelledError
        on_step()

    with ThreadPoolExecutor(len(devices)) as threads:
        try:
            return list(threads.map(lambda device: list(_checks(device, step)), devices))
        finally:
            stopping.set()


def _checks(device: Device, on_step: Callable[[], object]) -> Iterator[Check]:
    if isinstance(device, GpuDevice):
        yield from _check_shaders(device, on_step)
    try:
        with Worker(Target(device=device.name)) as worker:
            yield from _check_results(worker, on_step)
    except TargetError as error:
        yield Check("results", "failed", "cannot be opened in a new process", [str(error)])


def _check_shaders(device: GpuDevice, on_step: Callable[[], object]) -> Iterator[Check]:
    variants = catalog.variants()
    compile_problems: list[str] = []
    size_problems: list[str] = []
    for shader in variants:
        try:
            device.pipeline(shader)
        except DeviceError as error:
            compile_problems.append(str(error))
        else:
            size_problems += filter(None, [_size_problem(device, shader)])
        on_step()
    yield _tally("shaders", len(variants), "compile", compile_problems)
    if compiled := len(variants) - len(compile_problems):
        yield _tally("threadgroups", compiled, "get the size that they ask for", size_problems)


def _size_problem(device: GpuDevice, shader: Shader) -> str | None:
    """Metal builds a pipeline only at a launch, so this is also where it refuses one."""
    assert isinstance(device.launcher, MetalLauncher | CudaLauncher)
    try:
        granted = device.launcher.granted_threads(device.pipeline(shader))
    except DeviceError as error:
        return str(error)
    if granted == 0:
        return f"kernel {shader.name} never ran: the GPU dropped its launch"
    if granted != shader.threads:
        return f"kernel {shader.name} needs {shader.threads} threads, but is granted {granted}"
    return None


def _check_results(worker: Worker, on_step: Callable[[], object]) -> Iterator[Check]:
    problems = {}
    for title, case in known_faults.CASES.items():
        if problem := run_with_retry(worker, case).problem:
            problems[title] = f"{title}: {problem}"
        on_step()
    # Fast math promises nothing about NaN, so this one may differ from one GPU to the next.
    about_nan = [title for title in known_faults.CASES if "NaN" in title]
    nan_problems = [problems.pop(title) for title in about_nan if title in problems]
    others = len(known_faults.CASES) - len(about_nan)
    yield _tally("known faults", others, "match the reference", list(problems.values()))
    yield _tally("NaN", len(about_nan), "keep a NaN, and only in its row", nan_problems)

    summary = fuzz(worker, seed=0, cases=FUZZ_CASES, seconds=FUZZ_SECONDS, after_case=on_step)
    reached = len(summary.known_kernels) - len(summary.unreached)
    verb = f"match the reference, on {reached} of {len(summary.known_kernels)} kernels"
    again = f"metalrnn fuzz --device {worker.target.device} --seed 0 --cases {summary.cases}"
    found = [f"{summary.finding.problem}\nTo shrink it, run: {again}"] if summary.finding else []
    yield _tally("fuzz", summary.cases, verb, found)


def _launch_cost(device: GpuDevice) -> Check:
    seconds = []
    try:
        array = device.empty((1,), np.dtype(np.float32))
        for _ in range(_TIMED_LAUNCHES):
            start = time.perf_counter()
            device.fill(array, 1.0)
            device.launcher.synchronize()
            seconds.append(time.perf_counter() - start)
    except DeviceError as error:
        return Check("launch cost", "failed", "not measured", [str(error)])
    return Check("launch cost", "ok", f"{1e6 * statistics.median(seconds):.0f} us, with the wait")


def _tally(name: str, total: int, verb: str, problems: Sequence[str]) -> Check:
    summary = f"{total - len(problems)} of {total} {verb}"
    return Check(name, "failed" if problems else "ok", summary, problems)
