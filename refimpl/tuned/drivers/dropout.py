"""Dropout between layers on the CPU: the twin of dropout.metal."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from metalrnn.refimpl.tuned.jit import helper
from metalrnn.refimpl.tuned.native import load_int32, record_at
from metalrnn.refimpl.tuned.tensors.walk import pointer


@dataclass
class Dropout:
    """Scale x (T, B, F) in place, or zero it where the draw is under `threshold` / 2**24."""

    x: int  # addresses
    seed: int
    T: int
    B: int
    F: int
    itemsize: int
    layer: int
    threshold: int
    scale: float


_dropout_at = record_at(Dropout)


@helper
def absorb(state: Any, word: Any) -> Any:
    # Numba widens integer arithmetic to 64 bits; the casts keep it in 32, where it vectorises.
    z = np.uint32(np.uint32(state ^ np.uint32(word)) + np.uint32(0x9E3779B9))
    z = np.uint32(np.uint32(z ^ (z >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    z = np.uint32(np.uint32(z ^ (z >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(z ^ (z >> np.uint32(16)))


def dropout(address: int) -> None:
    task = _dropout_at(address)
    if task.itemsize == 4:
        _apply_mask(task, np.float32(task.scale), np.float32(0))
    else:
        _apply_mask(task, task.scale, 0.0)


@helper
def _apply_mask(task: Dropout, kept: Any, dropped: Any) -> None:
    low, high, limit = load_int32(task.seed), load_int32(task.seed + 4), np.uint32(task.threshold)
    key, F = absorb(absorb(absorb(np.uint32(0), low), high), task.layer), task.F
    for t in range(task.T):
        for b in range(task.B):
            row = pointer(task.x + (t * task.B + b) * F * task.itemsize, kept)
            row_key = absorb(absorb(key, t), b)
            for j in range(F):
                draw = np.uint32(absorb(row_key, j) >> np.uint32(8))
                row[j] *= kept if draw >= limit else dropped
