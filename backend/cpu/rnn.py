"""Recurrent layers on the CPU: hands NumPy arrays to the drivers in refimpl."""

import operator
import struct
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, get_args

import numpy as np

from metalrnn.backend import events
from metalrnn.backend.cpu import choice, memory, pool, threads
from metalrnn.backend.cpu.choice import Call
from metalrnn.backend.cpu.memory import Block
from metalrnn.backend.cpu.plan import CALL_FIELDS, Plan, field_offset, plan
from metalrnn.backend.preference import preferred
from metalrnn.backend.protocol import Array, Cell, LayerSpec, State, Steps, Weights
from metalrnn.refimpl._simd_cells import SAVED

_LONG_SECONDS = 0.2  # of one core: a call that may take longer can be interrupted
_CALL_SECONDS = 1e-5
_EXACT_STEPS = 16  # longer calls share a plan with all up to the next power of two
_IN_ORDER = np.arange(1024)
_ARRAY_FIELDS, _write_arrays = field_offset("resets"), struct.Struct("8q").pack_into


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


class _Ready(NamedTuple):
    """A short forward job, kept as it is for the next call of its shape: a stream's next step."""

    key: tuple[tuple[int, ...], frozenset[str]]  # the shape of x, and the preferred kernels
    memory: memoryview
    counters: slice
    fresh_counters: bytes
    run: Callable[[], None]
    kernel: str
    packed: Block | None  # kept alive, should a racing first call replace the layer's


class CpuLayer:
    """See `protocol.Layer`. Unless it is frozen, it reads its weights afresh in every call."""

    def __init__(self, spec: LayerSpec, weights: Sequence[Weights], frozen: bool) -> None:
        self._spec, self._frozen = spec, frozen
        self._weights, self._weight_ids = tuple(weights), _ids(weights)
        self._packed: Block | None = None
        self._ready: deque[_Ready] = deque(maxlen=1)  # a caller takes it out while it runs

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy must not keep the addresses of the original's arrays."""
        return CpuLayer, (self._spec, self._weights, self._frozen)

    def forward(
        self, x: Array, initial: State, steps: Steps, y: Array, final: State, saved: Array | None
    ) -> None:
        (lengths, resets), (h0, c0), (h, c) = steps, initial, final
        try:
            ready = self._ready.pop()
        except IndexError:
            ready = None
        if ready is None or lengths is not None or ready.key != (x.shape, preferred()):
            job = self._plan(x.shape, False, False)
            self._run(job, steps, (x, h0, c0, saved, y, h, c), self._weight_ids)
            if lengths is None:
                self._prepare_repeat(job, x.shape)
            return
        # Spelled out, since a loop here would be a twentieth of a streaming step.
        _, job_memory, counters, fresh_counters, run, kernel, _ = ready
        _write_arrays(
            job_memory,
            _ARRAY_FIELDS,
            0 if resets is None else id(resets),
            id(x),
            0 if h0 is None else id(h0),
            0 if c0 is None else id(c0),
            0 if saved is None else id(saved),
            id(y),
            id(h),
            0 if c is None else id(c),
        )
        job_memory[counters] = fresh_counters
        run()
        self._ready.append(ready)
        events.launched("cpu", kernel)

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
        reverse = None if grad_x is None or self._spec.directions == 1 else np.empty_like(grad_x)
        arrays = x, *initial, saved, grad_y, *grad_final, grad_x, reverse, *grad_initial
        self._run(job, steps, arrays, self._weight_ids + _ids(grad_weights), grad_weights)

    def _plan(self, shape: tuple[int, int, int], backward: bool, grad_x: bool) -> Plan:
        T, B, _ = shape
        bound = T if T <= _EXACT_STEPS else 1 << (T - 1).bit_length()
        call = Call(self._spec, bound, B, backward, self._frozen and not backward, grad_x)
        return plan(call, threads.count_for_call(), threads.cores(), preferred())

    def _prepare_repeat(self, job: Plan, shape: tuple[int, int, int]) -> None:
        """Only for a call so short that it runs on one thread, whatever the count."""
        short = job.seconds < choice.SERIAL_SECONDS and shape[1] <= _IN_ORDER.size
        if not (short and job.workers == 1 and len(job.stages) == 1 + job.keeps_packed):
            return
        scratch, packed = Block(job.scratch_bytes), self._packed
        scratch.bytes[: len(job.image)] = job.image
        fields = shape[0], scratch.address, packed.address if packed else 0, id(_IN_ORDER)
        no_arrays = [0] * 9  # no lengths, and the eight that each call writes
        job.write(scratch.bytes, CALL_FIELDS, *fields, *no_arrays, self._weight_ids)
        run = partial(job.stages[-1].ctypes, scratch.address)
        counters = job.counters, job.image[job.counters]
        key = shape, preferred()
        self._ready.append(_Ready(key, scratch.bytes, *counters, run, job.kernel, packed))

    def _run(
        self, job: Plan, steps: Steps, arrays: tuple[Array, ...], weight_ids: bytes, *others: object
    ) -> None:
        """`arrays` are the job's, from x on. `others` holds any more that `weight_ids` names."""
        scratch, stages, packed = memory.take_scratch(job.scratch_bytes), job.stages, self._packed
        packed_address = scratch.address + job.packed
        if job.keeps_packed:
            if packed:
                stages = stages[1:]
            packed = packed or Block(job.packed_bytes)
            packed_address = packed.address

        T, B, _ = arrays[0].shape
        arrays = *_ranks(steps.lengths, T, B), steps.resets, *arrays
        ids = [0 if array is None else id(array) for array in arrays]
        scratch.bytes[: len(job.image)] = job.image
        job.write(scratch.bytes, CALL_FIELDS, T, scratch.address, packed_address, *ids, weight_ids)

        if job.seconds < _LONG_SECONDS:
            _run_stages(job, stages, scratch)
        else:
            pool.run_interruptibly(
                partial(_run_stages, job, stages, scratch, self, arrays, packed, others),
                partial(operator.setitem, scratch.bytes, job.cancelled, 1),
            )
        if job.keeps_packed:
            self._packed = packed
        memory.return_scratch(scratch)
        events.launched("cpu", job.kernel)


layer = CpuLayer


def _ids(weights: Sequence[Weights]) -> bytes:
    ids = [0 if array is None else id(array) for direction in weights for array in direction]
    return struct.pack(f"{len(ids)}q", *ids)


def _ranks(lengths: Array | None, T: int, B: int) -> tuple[Array, Array | None]:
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
            pool.run(stage, scratch.address, job.workers, job.crowded)
