"""Decides which device runs a call."""

from collections.abc import Sequence

from metalrnn.backend import registry
from metalrnn.backend.arrays import DType
from metalrnn.backend.protocol import Device
from metalrnn.backend.recompute import check_size
from metalrnn.backend.spec import LayerSpec


def home(name: str, dtype: DType) -> Device:
    """The named device, or for "auto" the best one that has the type."""
    device = registry.get(name)
    if dtype not in device.dtypes and name == "auto":
        return registry.get("cpu")
    _require(device, dtype)
    return device


def resident(name: str, dtype: DType, device: Device) -> Device:
    """The device of a call's tensors. Only "auto" follows them wherever they are."""
    if name not in ("auto", device.name):
        raise ValueError(f"expected tensors on device {name!r}, got them on {device.name!r}")
    _require(device, dtype)
    return device


def fastest(
    gpu: Device, specs: Sequence[LayerSpec], T: int, B: int, training: bool, recompute: bool
) -> Device:
    """The GPU or the CPU, whichever should finish a call on host data first."""
    cpu = registry.get("cpu")
    if gpu is cpu:
        return cpu
    try:
        for spec in specs[:2]:
            check_size(gpu, spec, T, B, training, recompute)
    except ValueError:
        return cpu
    return min(
        (cpu, gpu), key=lambda d: sum(d.estimate_seconds(spec, T, B, training) for spec in specs)
    )


def _require(device: Device, dtype: DType) -> None:
    if dtype not in device.dtypes:
        raise ValueError(
            f"dtype {dtype} needs device 'cpu'; got device {device.name!r}, which has float32"
        )
