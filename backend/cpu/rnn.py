"""Recurrent layers on the CPU: hands NumPy arrays to the drivers in refimpl."""

import operator
import struct
from collections.abc import Sequence
from functools import partial
from typing import Any, get_args

import numpy as np

from metalrnn.backend import events
from metalrnn.backend.cpu import choice, memory, results, thread_pool, threads
from metalrnn.backend.cpu.choice import Call
from metalrnn.backend.cpu.memory import Block
from metalrnn.backend.cpu.plan import CALL_FIELDS, Plan, plan
from metalrnn.backend.preference import preferred
from metalrnn.backend.protocol import Array, Cell, LayerSpec, State, Steps, Weights
from metalrnn.refimpl.tuned.vector.cell import SAVED

LONG_SECONDS = 0.2  # of one core: a call that may take longer can be interrupted
_CALL_SECONDS = 1e-5
_EXACT_STEPS = 16  # longer calls share a plan with all up to the next power of two
_IN_ORDER = np.arange(1024)


def kernels() -> list[str]:
    return [
        choice.kernel_name(cell, backward, *way)
        for cell in get_args(Cell)
        for backward in (False, True)
        for way in choice.ways()
    ]


def saved_width(spec: LayerSpec) -> int:
    return spec.directions * (SAVED * spec.hidden_size + spec.proj_size)


def estimate_seconds(spec: LayerSpec, T: int, B: int, training: bool) -> float:
    workers = min(threads.count_for_call(), threads.cores(), spec.directions * max(B // 8, 2))
    return _CALL_SECONDS + choice.core_seconds(spec, T, B) * (3 if training else 1) / workers


class CpuLayer:
    """See `protocol.Layer`. Unless it is frozen, it reads its weights afresh in every call."""

    def __init__(self, spec: LayerSpec, weights: Sequence[Weights], frozen: bool) -> None:
        self.spec, self.frozen = spec, frozen
        self.weights, self._weight_ids = tuple(weights), _ids(weights)
        self.packed: Block | None = None
        self._last: tuple[object, Plan] | None = None  # a short forward plan, and what it is for

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy must not keep the addresses of the original's arrays."""
        return CpuLayer, (self.spec, self.weights, self.frozen)

    def forward(
        self, x: Array, initial: State, steps: Steps, y: Array, final: State, saved: Array | None
    ) -> None:
        key, last = (x.shape, preferred()), self._last
        if last and last[0] == key:
            job = last[1]
        else:
            job = self._plan(x.shape, False, False)
            self._last = (key, job) if job.is_short else None
        self._run(job, steps, (x, *initial, saved, y, *final), ())

    def backward(
        self,
        x: Array,
        initial: State,
        steps: Steps,
        saved: Array,
        grad_y: Array | None,
        grad_final: State,
        grad_x: Array | None,
        grad_initial: State,
        grad_weights: Sequence[Weights],
    ) -> None:
        job = self._plan(x.shape, True, grad_x is not None)
        reverse = None if grad_x is None or self.spec.directions == 1 else self._empty_like(grad_x)
        arrays = x, *initial, saved, grad_y, *grad_final, grad_x, reverse, *grad_initial
        self._run(job, steps, arrays, grad_weights)

    def _empty_like(self, array: Array) -> Array:
        return results.empty(array.shape, array.dtype, array.nbytes)

    def _plan(self, shape: tuple[int, int, int], backward: bool, grad_x: bool) -> Plan:
        T, B, _ = shape
        bound = T if T <= _EXACT_STEPS else 1 << (T - 1).bit_length()
        call = Call(self.spec, bound, B, backward, self.frozen and not backward, grad_x)
        return plan(call, threads.count_for_call(), threads.cores(), preferred())

    def _run(
        self, job: Plan, steps: Steps, arrays: tuple[Array, ...], grad_weights: Sequence[Weights]
    ) -> None:
        """`arrays` are the job's, from x on."""
        scratch, stages, packed = memory.take_scratch(job.scratch_bytes), job.stages, self.packed
        packed_address = scratch.address + job.packed
        if job.keeps_packed:
            if packed:
                stages = stages[1:]
            packed = packed or Block(job.packed_bytes)
            packed_address = packed.address

        T, B, _ = arrays[0].shape
        arrays = *ranks(steps.lengths, T, B), steps.resets, *arrays
        ids = [0 if array is None else id(array) for array in arrays]
        weight_ids = self._weight_ids + _ids(grad_weights) if grad_weights else self._weight_ids
        scratch.bytes[: len(job.image)] = job.image
        job.write(scratch.bytes, CALL_FIELDS, T, scratch.address, packed_address, *ids, weight_ids)

        if job.seconds < LONG_SECONDS:
            _run_stages(job, stages, scratch)
        else:
            thread_pool.run_interruptibly(
                partial(_run_stages, job, stages, scratch, self, arrays, packed, grad_weights),
                partial(operator.setitem, scratch.bytes, job.cancelled, 1),
            )
        if job.keeps_packed:
            self.packed = packed
        memory.return_scratch(scratch)
        events.launched("cpu", job.kernel)


layer = CpuLayer


def _ids(weights: Sequence[Weights]) -> bytes:
    ids = [0 if array is None else id(array) for direction in weights for array in direction]
    return struct.pack(f"{len(ids)}q", *ids)


def ranks(lengths: Array | None, T: int, B: int) -> tuple[Array, Array | None]:
    """The rows from longest to shortest, and their lengths in that order."""
    if lengths is None:
        return _IN_ORDER if _IN_ORDER.size >= B else np.arange(B), None
    clamped = np.minimum(np.maximum(lengths, 0, dtype=np.int64), T)
    order = np.argsort(-clamped, kind="stable")
    return order, clamped[order]


def _run_stages(job: Plan, stages: Sequence[Any], scratch: Block, *in_use: object) -> None:
    """`in_use` stays alive to the end, even if an interrupted caller does not wait for that."""
    for index, stage in enumerate(stages):
        if index:
            scratch.bytes[job.counters] = job.image[job.counters]
        if job.workers == 1:
            stage.ctypes(scratch.address)
        else:
            thread_pool.run(stage, scratch.address, job.workers, job.oversubscribed)
