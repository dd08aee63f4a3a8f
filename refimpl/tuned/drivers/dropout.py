"""Dropout between layers on the CPU: the twin of dropout.metal."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from metalrnn.refimpl.tuned.jit import helper, kernel


@helper
def absorb(state: Any, word: Any) -> Any:
    # Numba widens integer arithmetic to 64 bits; the casts keep it in 32, where it vectorises.
    z = np.uint32(np.uint32(state ^ np.uint32(word)) + np.uint32(0x9E3779B9))
    z = np.uint32(np.uint32(z ^ (z >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    z = np.uint32(np.uint32(z ^ (z >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(z ^ (z >> np.uint32(16)))


@kernel
def dropout(
    x: NDArray[Any], seed_low: int, seed_high: int, layer: int, threshold: int, scale: float
) -> None:
    """Scale x (T, B, F) in place, or zero it where the draw is under `threshold` / 2**24."""
    kept, dropped, limit = x.dtype.type(scale), x.dtype.type(0), np.uint32(threshold)
    key = absorb(absorb(absorb(np.uint32(0), seed_low), seed_high), layer)
    for t in range(x.shape[0]):
        for b in range(x.shape[1]):
            row, row_key = x[t, b], absorb(absorb(key, t), b)
            for j in range(len(row)):
                draw = np.uint32(absorb(row_key, j) >> np.uint32(8))
                row[j] *= kept if draw >= limit else dropped
