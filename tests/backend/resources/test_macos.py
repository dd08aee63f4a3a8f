"""The queries of macOS, against a `sysctlbyname` and an `ioreg` that give a Mac's answers."""

import ctypes
import inspect
import platform
import subprocess
import sys

import pytest

from metalrnn.backend.resources import macos

M1_PRO = {
    "machdep.cpu.brand_string": "Apple M1 Pro",
    "kern.osproductversion": "15.3",
    "kern.osversion": "24D60",
    "hw.optional.arm64": 1,
    "hw.nperflevels": 2,
    "hw.perflevel0.name": "Performance",
    "hw.perflevel0.physicalcpu": 6,
    "hw.perflevel0.l2cachesize": 12 << 20,
    "hw.perflevel0.cpusperl2": 3,
    "hw.perflevel1.name": "Efficiency",
    "hw.perflevel1.physicalcpu": 2,
}
M5_PRO = M1_PRO | {
    "hw.perflevel0.name": "Super",
    "hw.perflevel0.physicalcpu": 5,
    "hw.perflevel1.name": "Performance",
    "hw.perflevel1.physicalcpu": 10,
}

_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t
_SYSCTLBYNAME = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, _POINTER, ctypes.POINTER(_SIZE), _POINTER, _SIZE
)


def pretend(monkeypatch, answers):
    """Until the test ends, the system is a Mac with these sysctl values."""

    @_SYSCTLBYNAME
    def sysctlbyname(name, place, size, new_value, new_size):
        value = answers.get(name.decode())
        if value is None or new_value or new_size:
            return -1
        data = value.encode() + b"\0" if isinstance(value, str) else bytes(ctypes.c_int(value))
        ctypes.memmove(place, data, len(data))
        size[0] = len(data)
        return 0

    monkeypatch.setattr(macos, "_sysctlbyname", lambda: sysctlbyname)
    for name in ("_sysctl", "performance_cores"):
        monkeypatch.setattr(macos, name, inspect.unwrap(getattr(macos, name)))  # no caches


def answers():
    return macos.chip(), macos.version(), macos.performance_cores(), macos.cache_bytes_per_core()


def test_an_m1_pro(monkeypatch):
    pretend(monkeypatch, M1_PRO)
    assert answers() == ("Apple M1 Pro", "15.3 (24D60)", 6, 4 << 20)
    assert macos.is_apple_silicon()


def test_a_second_level_of_performance_cores_counts(monkeypatch):
    pretend(monkeypatch, M5_PRO)
    assert macos.performance_cores() == 15


def test_a_system_without_these_values_gives_none(monkeypatch):
    pretend(monkeypatch, {})
    assert answers() == (None, None, None, None)
    assert not macos.is_apple_silicon()


@pytest.mark.parametrize(
    ("command", "cores"),
    [
        (["echo", '+-o AGXAcceleratorG13X\n {\n  "model" = "M1"\n  "gpu-core-count" = 14\n }'], 14),
        (["echo", ""], None),
        (["/no/such/ioreg"], None),
    ],
)
def test_the_gpus_cores_come_from_the_registry(monkeypatch, command, cores):
    monkeypatch.setattr(macos, "_IOREG", command)
    assert macos.gpu_cores.__wrapped__() == cores


def test_this_system_answers_as_its_own_tools_do():
    if sys.platform != "darwin":
        assert answers() == (None, None, None, None)
        return
    name = subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True)
    assert macos.chip() == name.strip()
    assert macos.version().startswith(platform.mac_ver()[0])
