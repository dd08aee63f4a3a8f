"""Kernels that produce the positions for a gather or a scatter."""

from typing import Any

from metalrnn.refimpl.tuned.jit import kernel


@kernel
def nonzero(positions: Any) -> int:
    """Replace flags by the positions of those that are set, then zeros. Returns their number."""
    found = 0
    for n in range(positions.size):
        flag = positions[n]
        positions[n] = 0
        positions[found] = n if flag else 0
        found += flag
    return found


@kernel
def locate(indices: Any, real: Any, low: int, high: int, size: int) -> int:
    """Turn indices into positions, in place. Returns the place of the first bad one, or -1."""
    for n in range(indices.size):
        if real.size and not real[n]:
            indices[n] = -1
        elif not low <= indices[n] <= high:
            return n
        elif indices[n] < 0:
            indices[n] += size
    return -1
