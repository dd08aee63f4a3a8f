"""Notes a pass's jobs instead of running them, so that it can be replayed."""

import math
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from metalrnn.backend.cpu import rnn
from metalrnn.backend.cpu.memory import Block
from metalrnn.backend.cpu.plan import Plan
from metalrnn.backend.errors import UnrecordableError
from metalrnn.backend.layout import contiguous
from metalrnn.backend.protocol import DTYPES, Array, DType, LayerSpec, Steps, Weights
from metalrnn.backend.view import View


class NotedJob(NamedTuple):
    """Each array is None, a `View` of a numbered buffer, or a NumPy array that never changes."""

    plan: Plan
    T: int
    arrays: tuple[Array, ...]  # the job's, from `order` on
    weights: tuple[Array, ...]  # and then their gradients
    packed: Block | None  # if the plan keeps its packed weights


class Recorder:
    """Stands in for the device in a pass of recurrent layers with no lengths and no dropout.

    A buffer is a number: from 1 on those of the pass's arguments, and then the new ones.
    """

    name, dtypes = "cpu", DTYPES
    saved_width = staticmethod(rnn.saved_width)

    def __init__(self, arguments: int) -> None:
        self.arguments = arguments
        self.jobs: list[NotedJob] = []
        self.allocated: dict[int, int] = {}  # the bytes of each new buffer

    def empty(self, shape: tuple[int, ...], dtype: DType) -> View:
        number = 1 + self.arguments + len(self.allocated)
        self.allocated[number] = math.prod(shape) * dtype.itemsize
        return View(number, dtype, contiguous(shape))

    def layer(self, spec: LayerSpec, weights: Sequence[Weights], frozen: bool) -> "_NotingLayer":
        return _NotingLayer(self, spec, weights, frozen)

    def twin(self, layer: rnn.CpuLayer) -> "_NotingLayer":
        """A layer with the same weights, packed ones included."""
        twin = self.layer(layer.spec, layer.weights, layer.frozen)
        twin.packed = layer.packed
        return twin

    def check_size(self, spec: LayerSpec, T: int, B: int, training: bool) -> None:
        """The pass has run before."""

    def _refuse(self, *arguments: object) -> NoReturn:
        raise UnrecordableError

    copy = fill = dropout = _refuse


class _NotingLayer(rnn.CpuLayer):
    def __init__(
        self, recorder: Recorder, spec: LayerSpec, weights: Sequence[Weights], frozen: bool
    ) -> None:
        super().__init__(spec, weights, frozen)
        self._recorder = recorder

    def _empty_like(self, array: Array) -> Array:
        return self._recorder.empty(array.shape, array.dtype)

    def _run(
        self, job: Plan, steps: Steps, arrays: tuple[Array, ...], grad_weights: Sequence[Weights]
    ) -> None:
        if steps.lengths is not None or (job.keeps_packed and not self.packed):
            raise UnrecordableError
        T, B, _ = arrays[0].shape
        arrays = *rnn.ranks(None, T, B), steps.resets, *arrays
        weights = tuple(array for own in (*self.weights, *grad_weights) for array in own)
        packed = self.packed if job.keeps_packed else None
        self._recorder.jobs.append(NotedJob(job, T, arrays, weights, packed))
