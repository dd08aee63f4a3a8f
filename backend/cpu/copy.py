"""Copies between views of any strides, and fills."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from metalrnn.backend import events
from metalrnn.backend.cpu.elements import elementwise, in_bytes, walk
from metalrnn.backend.layout import merged, transposition
from metalrnn.backend.preference import preferred
from metalrnn.refimpl.tuned.tensors import copies

WORDS = {1: np.uint8(0), 2: np.uint16(0), 4: np.uint32(0), 8: np.uint64(0)}  # by width in bytes


def copy(destination: NDArray[Any], source: NDArray[Any]) -> None:
    if destination.dtype != source.dtype:
        elementwise("copy", destination, source)
        return
    if not destination.size:
        return
    width = destination.itemsize
    to, origin = merged([in_bytes(destination), in_bytes(source)])
    order = transposition(to, origin, unit=width)
    if order is not None and _is_worth_tiling(min(to.shape[axis] for axis in order[-2:])):
        copies.transposed_copy(walk([to.permuted(order), origin.permuted(order)]), WORDS[width])
        events.launched("cpu", "transposed_copy")
    else:
        copies.strided_copy(walk([to, origin]), WORDS[width])
        events.launched("cpu", "strided_copy")


def fill(destination: NDArray[Any], value: float) -> None:
    copy(destination, np.broadcast_to(destination.dtype.type(value), destination.shape))


def _is_worth_tiling(side: int) -> bool:
    wanted = preferred()
    return "transposed_copy" in wanted or (side >= copies.TILE and "strided_copy" not in wanted)
