"""What macOS says about the machine. On other systems every answer is None."""

import ctypes
import functools
import re
import subprocess
import sys
from typing import Any

_IOREG = ("/usr/sbin/ioreg", "-r", "-d", "1", "-c", "AGXAccelerator")


def chip() -> str | None:
    """Such as "Apple M2 Pro"."""
    return _text("machdep.cpu.brand_string")


def version() -> str | None:
    """Such as "15.3 (24D60)". The shader compiler is part of macOS, and changes with it."""
    release = _text("kern.osproductversion")
    return release and f"{release} ({_text('kern.osversion')})"


def is_apple_silicon() -> bool:
    return bool(_number("hw.optional.arm64"))


@functools.cache
def performance_cores() -> int | None:
    """The CPU's cores, less the efficiency cores.

    Level 0 has the fastest ones. On an M5 Pro level 1 is not made of efficiency cores either.
    """
    count = _number("hw.perflevel0.physicalcpu")
    if not count:
        return None
    for level in range(1, _number("hw.nperflevels") or 1):
        if _text(f"hw.perflevel{level}.name") == "Performance":
            count += _number(f"hw.perflevel{level}.physicalcpu") or 0
    return count


def cache_bytes_per_core() -> int | None:
    """A performance core's share of its cluster's L2 cache."""
    size, cores = _number("hw.perflevel0.l2cachesize"), _number("hw.perflevel0.cpusperl2")
    return size // cores if size and cores else None


@functools.cache
def gpu_cores() -> int | None:
    """An Apple GPU's number of cores. Metal has no query for it, but the I/O Registry lists it."""
    try:
        listing = subprocess.run(_IOREG, capture_output=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.search(rb'"gpu-core-count" = ([1-9]\d*)', listing)
    return int(found[1]) if found else None


def _number(name: str) -> int | None:
    value = _sysctl(name)
    return None if value is None else int.from_bytes(value, sys.byteorder)


def _text(name: str) -> str | None:
    value = _sysctl(name)
    return None if value is None else value.rstrip(b"\0").decode(errors="replace")


@functools.cache
def _sysctl(name: str) -> bytes | None:
    function = _sysctlbyname()
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    if not function or function(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t()):
        return None
    return value.raw[: size.value]


def _sysctlbyname() -> Any:
    return ctypes.CDLL(None).sysctlbyname if sys.platform == "darwin" else None
