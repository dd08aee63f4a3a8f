"""How much memory a piece of work adds to this process."""

import ctypes
import resource
import sys
from collections.abc import Callable
from typing import Any

# Below malloc's limit for blocks that it maps one by one, so that it uses up its free lists first.
_BALLAST_BLOCK = 1 << 14


def resident_growth(work: Callable[[], Any], warm_up: Callable[[], Any] = lambda: None) -> int:
    """The bytes by which `work` raises resident memory at its peak, beyond what `warm_up` did.

    The system reports only the highest level that the process has ever had. So we first fill
    memory until that mark moves: from there on, it rises with every page that `work` touches.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))  # the mark can move before the free lists are used up
    old_mark, ballast = _high_water_mark(), []
    while _high_water_mark() == old_mark:
        ballast.append(b"\1" * _BALLAST_BLOCK)
    warm_up()
    start = _high_water_mark()
    work()
    return _high_water_mark() - start


def _high_water_mark() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
