"""Repeats a pass on a GPU from a recording of its allocations and launches.

Working out their arguments takes longer than a small pass's kernels do. It depends only on the
layouts of the tensors, so a recording serves every call whose tensors are laid out alike.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, cast

from torch import Tensor

from metalrnn.backend.errors import UnrecordableError
from metalrnn.backend.gpu.array import GpuArray
from metalrnn.backend.gpu.device import GpuDevice
from metalrnn.backend.gpu.recording import Recorder
from metalrnn.backend.preference import preferred
from metalrnn.shaders import Shader
from metalrnn.torch._call import Inputs
from metalrnn.torch._engine import Plan
from metalrnn.torch._resident import Block, Resident, float_count, new_block
from metalrnn.torch._stage import MOST_RECORDINGS, Pass, rehearse


class _Step(NamedTuple):
    """Each buffer lives only from its first use to its last."""

    new: list[tuple[int, tuple[int, ...], tuple[int, ...]]]  # number, shape and strides
    shader: Shader
    launches: Iterable[tuple[int, bytes]]
    buffers: Callable[[list[Any]], Sequence[Any]]
    finished: list[int]


class _Recording(NamedTuple):
    steps: list[_Step]
    room: list[None]  # for the new buffers
    results: list[int]


class GpuPlayer:
    """Runs the passes of a plan whose place is `Resident`. It holds no tensor."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._place = plan, cast(Resident, plan.place)
        self._device = cast(GpuDevice, plan.device)
        self._recordings: dict[Hashable, _Recording | None] = {}

    def run(self, work: Pass, tensors: Inputs, kind: Hashable) -> list[Tensor]:
        """`work(plan, tensors)`. Calls of one `kind` may differ only in addresses and values."""
        adopt = self._place.adopt
        blocks, offsets = zip(*[adopt(t) for t in tensors if t is not None], strict=True)
        key = kind, offsets, preferred(), self._device.chooser.revision
        try:
            recording = self._recordings[key]
        except KeyError:
            if len(self._recordings) >= MOST_RECORDINGS:
                self._recordings.clear()
            recording = self._recordings[key] = self._record(work, tensors)
        if recording is None:
            return work(self._plan, tensors)
        results: list[Tensor] = self._place.run(self._play, recording, blocks)
        return results

    def _play(self, recording: _Recording, given: Sequence[Block]) -> list[Tensor]:
        blocks: list[Any] = [None, *given, *recording.room]
        home, launch_each = self._place.home, self._device.launch_each
        for new, shader, launches, buffers, finished in recording.steps:
            for number, shape, strides in new:
                blocks[number] = new_block(shape, strides, home)
            launch_each(shader, launches, buffers(blocks))
            for number in finished:
                blocks[number] = None
        return [blocks[number].tensor for number in recording.results]

    def _record(self, work: Pass, tensors: Inputs) -> _Recording | None:
        recorder = Recorder(self._device, sum(tensor is not None for tensor in tensors))
        try:
            return _scheduled(recorder, rehearse(work, self._plan, tensors, recorder))
        except UnrecordableError:
            return None


def _scheduled(recorder: Recorder, results: Sequence[GpuArray]) -> _Recording:
    steps = [_Step([], *step[:2], itemgetter(*step.buffers), []) for step in recorder.steps]
    layouts = {array.buffer: array.layout for array in results}
    for number, nbytes in recorder.allocated.items():
        users = [steps[n] for n, step in enumerate(recorder.steps) if number in step.buffers]
        if number in layouts:
            users[0].new.append((number, layouts[number].shape, layouts[number].strides))
        elif users:
            users[0].new.append((number, (float_count(nbytes),), (1,)))
            users[-1].finished.append(number)
    return _Recording(steps, [None] * len(recorder.allocated), [array.buffer for array in results])
