"""Repeats a pass on CPU tensors from a script, which needs only their addresses."""

from collections.abc import Callable, Hashable
from functools import partial
from operator import call
from typing import NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

from metalrnn.backend.cpu.recording import Recorder
from metalrnn.backend.cpu.replay import maker
from metalrnn.backend.cpu.results import POOLED_BYTES
from metalrnn.backend.cpu.script import Script
from metalrnn.backend.errors import UnrecordableError
from metalrnn.backend.view import View
from metalrnn.torch._call import Inputs
from metalrnn.torch._engine import Plan
from metalrnn.torch._places import TEAM
from metalrnn.torch._stage import MOST_RECORDINGS, Pass, rehearse

_address = Tensor.data_ptr


class _Recording(NamedTuple):
    script: Script
    makers: list[Callable[[], Tensor]]  # of the results


class CpuPlayer:
    """Runs the passes of a plan that reads CPU tensors in place. It holds no tensor."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._recordings: dict[Hashable, _Recording | None] = {}

    def run(self, work: Pass, tensors: Inputs, kind: Hashable) -> list[Tensor]:
        """`work(plan, tensors)`. Calls of one `kind` may differ only in addresses and values."""
        addresses = [tensor.data_ptr() for tensor in tensors if tensor is not None]
        if not all(addresses):  # a storage has been freed
            return work(self._plan, tensors)
        recording = self._recordings.get(kind)
        if not (recording.script.is_current(TEAM) if recording else kind in self._recordings):
            if len(self._recordings) >= MOST_RECORDINGS:
                self._recordings.clear()
            recording = TEAM.call(self._record, work, tensors, Recorder(len(addresses)))
            self._recordings[kind] = recording
        if recording is None:
            return work(self._plan, tensors)
        results = [*map(call, recording.makers)]
        addresses += map(_address, results)
        recording.script.play(TEAM, addresses)
        return results

    def _record(self, work: Pass, tensors: Inputs, recorder: Recorder) -> _Recording | None:
        try:
            results = rehearse(work, self._plan, tensors, recorder)
            return _Recording(Script(recorder, results), [*map(self._maker, results)])
        except UnrecordableError:
            return None

    def _maker(self, view: View) -> Callable[[], Tensor]:
        shape, strides, _ = view.layout
        if view.layout.size * view.dtype.itemsize < POOLED_BYTES:  # sooner, with no dispatcher
            return partial(_empty_strided_cpu, shape, strides, self._plan.dtype)
        new_array = maker(view)
        return lambda: torch.from_numpy(new_array())
