"""The rule that says whether a result is right."""

import numpy as np
from numpy.typing import ArrayLike

TOLERANCE = {np.dtype(np.float32): 2e-5, np.dtype(np.float64): 1e-11}


def error(got: ArrayLike, want: ArrayLike) -> float:
    """max|got - want| / max(1, max|want|). Test it with `<=`, so that a NaN fails."""
    a, b = np.asarray(got, np.float64), np.asarray(want, np.float64)
    if a.shape != b.shape:
        return float("inf")
    with np.errstate(invalid="ignore"):
        return float(np.abs(a - b).max(initial=0.0) / np.abs(b).max(initial=1.0))
