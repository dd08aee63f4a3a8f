"""Recurrent layers on the CPU: hands NumPy arrays to the drivers in refimpl."""

import struct
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

from metalrnn.backend import events
from metalrnn.backend.cpu import choice, memory, pool, threads
from metalrnn.backend.cpu.choice import Call
from metalrnn.backend.cpu.memory import Block
from metalrnn.backend.cpu.plan import CALL_FIELDS, Plan, plan
from metalrnn.backend.preference import preferred
from metalrnn.backend.protocol import Array, Cell, LayerSpec, State, Steps, Weights
from metalrnn.refimpl._simd_cells import SAVED

_LONG_SECONDS = 0.15  # of one core: a call that may take longer can be interrupted
_CALL_SECONDS = 1e-5
_EXACT_STEPS = 16  # longer calls share a plan with all up to the next power of two


def kernels() -> list[str]:
    return [
        choice.kernel_name(cell, backward, *way)
        for cell in get_args(Cell)
        for backward in (False, True)
        for way in choice.ways(backward)
    ]


def saved_width(spec: LayerSpec) -> int:
    return spec.directions * (SAVED * spec.hidden_size + spec.proj_size)


def estimate_seconds(spec: LayerSpec, T: int, B: int, training: bool) -> float:
    workers = min(threads.count_for_call(), threads.cores(), spec.directions * max(B // 8, 2))
    return _CALL_SECONDS + choice.core_seconds(spec, T, B) * (3 if training else 1) / workers


class CpuLayer:
    """See `protocol.Layer`. Unless it is frozen, it reads its weights afresh in every call."""

    def __init__(self, spec: LayerSpec, weights: Sequence[Weights], frozen: bool) -> None:
        self._spec, self._frozen = spec, frozen
        self._weights = [array for direction in weights for array in direction]
        self._packed: Block | None = None
        self._step_seconds = choice.core_seconds(spec, 1, 1)

    def forward(
        self, x: Array, initial: State, steps: Steps, y: Array, final: State, saved: Array | None
    ) -> None:
        arrays = [x, *initial, saved, y, *final, None, None, None, None, *self._weights]
        self._run(False, self._frozen, False, steps, arrays)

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
        reverse = None if grad_x is None or self._spec.directions == 1 else np.empty_like(grad_x)
        arrays = [x, *initial, saved, grad_y, *grad_final, grad_x, reverse, *grad_initial]
        arrays += self._weights + [array for direction in grad_weights for array in direction]
        self._run(True, False, grad_x is not None, steps, arrays)

    def _run(
        self, backward: bool, frozen: bool, grad_x: bool, steps: Steps, arrays: list[Array | None]
    ) -> None:
        """`arrays` are the job's, from x on."""
        T, B, _ = arrays[0].shape  # type: ignore[union-attr]
        bound = T if T <= _EXACT_STEPS else 1 << (T - 1).bit_length()
        call = Call(self._spec, bound, B, backward, frozen, grad_x)
        if self._step_seconds * T * B < choice.SERIAL_SECONDS:
            job = plan(call, 1, 1, preferred())  # even asking for the counts would be felt
        else:
            job = plan(call, threads.count_for_call(), threads.cores(), preferred())

        scratch, stages = memory.take_scratch(job.scratch_bytes), job.stages
        packed = self._packed if frozen else None
        if job.pack and not packed:
            stages = (job.pack, *stages)
            packed = Block(job.packed_bytes) if frozen else None
        packed_address = packed.address if packed else scratch.address + job.packed

        arrays[:0] = *_ranks(steps.lengths, T, B), steps.resets
        fields = [0 if array is None else id(array) for array in arrays]
        scratch.bytes[: len(job.image)] = job.image
        layout = f"{3 + len(fields)}q"
        struct.pack_into(
            layout, scratch.bytes, CALL_FIELDS, T, scratch.address, packed_address, *fields
        )

        if self._step_seconds * T * (1 + B / 6) * (1 + backward) < _LONG_SECONDS:
            _run_stages(job, stages, scratch)
        else:
            pool.run_interruptibly(
                lambda: _run_stages(job, stages, scratch, arrays, packed),
                lambda: scratch.bytes.__setitem__(job.cancelled, 1),
            )
        if packed:
            self._packed = packed
        memory.return_scratch(scratch)
        events.launched("cpu", job.kernel)


layer = CpuLayer


def _ranks(lengths: Array | None, T: int, B: int) -> tuple[Array, Array | None]:
    """The rows from longest to shortest, and their lengths in that order."""
    if lengths is None:
        return np.arange(B), None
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
            pool.run(stage, scratch.address, job.workers)
