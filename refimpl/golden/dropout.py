"""The golden reference's dropout masks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from metalrnn.refimpl.golden.cell import Floats


def dropout_mask(shape: tuple[int, int, int], probability: float, seed: int, layer: int) -> Floats:
    """The float64 factors, 0 or 1 / (1 - probability), for the (T, B, F) output of `layer`."""
    if not 0 <= probability <= 1:
        raise ValueError(f"the dropout probability must be from 0 to 1, got {probability}")
    if not 0 <= seed < 2**64:
        raise ValueError(f"seed must be from 0 to 2**64 - 1, got {seed}")
    z: NDArray[Any] = np.zeros((1, 1, 1), np.uint32)
    for word in (seed % 2**32, seed // 2**32, layer, *np.indices(shape, sparse=True)):
        z = (z ^ np.asarray(word, np.uint32)) + np.uint32(0x9E3779B9)
        z = (z ^ (z >> 16)) * np.uint32(0x85EBCA6B)
        z = (z ^ (z >> 13)) * np.uint32(0xC2B2AE35)
        z = z ^ (z >> 16)
    kept = (z >> 8) >= round(probability * 2**24)
    return np.where(kept, 1 / (1 - probability) if probability < 1 else 0.0, 0.0)
