"""Opens devices by name, once a process, and decides what "auto" means."""

import importlib
import warnings

from metalrnn.backend.cpu.threads import HostTeam
from metalrnn.backend.errors import DeviceError
from metalrnn.backend.protocol import Device
from metalrnn.backend.resources import launcher_choice, locks

NAMES = ("cpu", "metal", "metal-direct", "cuda", "emulator", "emulator-direct")
METALS = ("metal", "metal-direct")
EMULATED = ("emulator", "emulator-direct")
_AUTO_CANDIDATES = ("metal", "metal-direct", "cuda")

_lock = locks.renewed()
_opened: dict[str, Device] = {}


def get(name: str) -> Device:
    """The device of that name, or a `DeviceError` that says why it cannot be used here."""
    if not isinstance(name, str):
        raise TypeError(f"device must be a name such as 'cpu', got {type(name).__name__}")
    if name not in _opened:
        if name != "auto" and name not in NAMES:
            raise ValueError(f"device must be one of {('auto', *NAMES)}, got {name!r}")
        with _lock:
            if name not in _opened:
                _opened[name] = _choose() if name == "auto" else _open(name)
    return _opened[name]


def available() -> list[str]:
    """The names of the devices that can be used here."""
    return [name for name in NAMES if _is_present(name)]


def _is_present(name: str) -> bool:
    try:
        get(name)
    except DeviceError:
        return False
    return True


def open_cpu(team: HostTeam | None) -> Device:
    """A new CPU device, on a host library's threads if it has a `team`."""
    with locks.importing:
        importlib.import_module("metalrnn.refimpl")  # it imports Numba safely from Ctrl-C
        from metalrnn.backend.cpu.device import CpuDevice
    return CpuDevice(team)


def _open(name: str) -> Device:
    if name == "cpu":
        return open_cpu(None)
    with locks.importing:
        from metalrnn.backend.gpu.device import GpuDevice

        launchers = importlib.import_module(f"metalrnn.backend.launchers.{name.replace('-', '_')}")
    return GpuDevice(launchers.open_launcher())


def _choose() -> Device:
    """A real GPU that has passed the self-check, else the CPU."""
    with locks.importing:
        from metalrnn.backend import selfcheck

    names = list(_AUTO_CANDIDATES)
    if _is_present("metal") and launcher_choice.load(get("metal").description) == "metal-direct":
        names.sort(key=lambda name: name != "metal-direct")
    for name in filter(_is_present, names):
        cause = selfcheck.failure(get(name))
        if cause is None:
            return get(name)
        message = f"device {name!r} failed its self-check, so 'auto' will not use it: {cause}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return get("cpu")
