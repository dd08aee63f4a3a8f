"""What a reader needs to know about where the figures were taken."""

import contextlib
import importlib.metadata
import os
import platform
from pathlib import Path

from metalrnn.backend.cpu.threads import get_num_threads
from metalrnn.backend.protocol import Device
from metalrnn.backend.resources import macos

_PACKAGES = ("metalrnn", "numba", "numpy", "torch", "onnxruntime", "mlx")
_CUDA_PACKAGES = ("nvidia-cudnn-cu12", "nvidia-cudnn-cu13")


def describe(device: Device) -> dict[str, str]:
    versions = [f"Python {platform.python_version()}"]
    for package in _PACKAGES + (_CUDA_PACKAGES if device.name == "cuda" else ()):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    system = f"macOS {macos.version()}" if macos.version() else platform.system()
    return {
        "Device": f"{device.name}: {device.description}",
        "Host": f"{macos.chip() or _processor()}, {get_num_threads()} threads, {system}",
        "Load average at the start": f"{os.getloadavg()[0]:.1f}",
        "Software": ", ".join(versions),
    }


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
