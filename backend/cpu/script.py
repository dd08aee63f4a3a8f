"""A recorded pass as one native call. `refimpl/_script.py` has the format."""

import struct
from array import array
from collections.abc import Iterator, Sequence

from metalrnn.backend import events
from metalrnn.backend.cpu import choice, machine, memory, thread_pool, threads
from metalrnn.backend.cpu.plan import Space, field_offset, words_of
from metalrnn.backend.cpu.recording import NotedJob, Recorder
from metalrnn.backend.cpu.rnn import LONG_SECONDS
from metalrnn.backend.cpu.threads import HostTeam
from metalrnn.backend.errors import UnrecordableError
from metalrnn.backend.preference import preferred
from metalrnn.backend.protocol import Array, HostArrays
from metalrnn.backend.view import View
from metalrnn.refimpl.tuned.drivers.commands import (
    MOST_AXES,
    MOST_STAGES,
    TABLE_BYTES,
    Form,
    Header,
    Step,
)
from metalrnn.refimpl.tuned.drivers.job import JOB_BYTES
from metalrnn.refimpl.tuned.native import DATA_OFFSET, STRIDES_OFFSET

MOST_TEMPORARY_BYTES = 8 << 20  # of the arrays between layers, which all live to the pass's end

_SCRATCH = 0  # its number as a buffer
_ARRAY_BYTES = STRIDES_OFFSET + 8 + 8 * MOST_AXES  # what drivers read of an array, then its strides
_write_dispatcher = struct.Struct("3q").pack_into

# A buffer's number, and an offset in it.
_Address = tuple[int, int]


class Script:
    """Its buffers are the pass's arguments and then its results. Threads may share it.

    Args:
        recorder: One that has just noted a pass, under the team and preferences now in force.
        results: Views of whole new buffers, or None.
        given: Arrays that are laid out as its arguments must be, if those come as arrays.
    """

    def __init__(
        self, recorder: Recorder, results: Sequence[View | None], given: HostArrays = ()
    ) -> None:
        jobs, plans = recorder.jobs, [job.plan for job in recorder.jobs]
        if sum(plan.seconds for plan in plans) >= LONG_SECONDS:  # Ctrl-C would have to wait
            raise UnrecordableError
        buffers, space = recorder.arguments + len(results), Space()
        space.take(TABLE_BYTES + 8 * buffers)
        homes = _homes(recorder, results, space)
        words = [*words_of(Header(len(jobs), len(given), buffers, id(None)))]
        words += [word for argument in given for word in _form(argument)]
        self._scratch_bytes = 0
        for job in jobs:
            image = _Image(job, homes, space.size)
            words += image.step()
            self._scratch_bytes = max(self._scratch_bytes, image.end)

        self._words = array("q", words)
        self._address, self._play = self._words.buffer_info()[0], machine.script_player().ctypes
        self._in_use = jobs, [argument.dtype for argument in given if argument is not None]
        self._write_buffers = struct.Struct(f"{buffers}q").pack_into
        self._kernels = [plan.kernel for plan in plans]
        self._workers, self._oversubscribed = (
            max(plan.workers for plan in plans),
            plans[0].oversubscribed,
        )
        self._preferred = preferred()
        is_short = all(plan.is_short for plan in plans)
        self._conditions = None if is_short else _conditions(threads.host_team())

    def is_current(self, team: HostTeam | None) -> bool:
        """Whether the pass would still be planned as it was."""
        if self._conditions and self._conditions != _conditions(team):
            return False
        return preferred() == self._preferred

    def play(self, team: HostTeam | None, addresses: Sequence[int], arrays: int = 0) -> bool:
        """Run on the buffers at some `addresses`, or else on the tuple whose id is `arrays`.

        That holds NumPy arrays, and nothing runs unless its arguments are like those `given`.
        """
        scratch = memory.take_scratch(self._scratch_bytes)
        if addresses:
            self._write_buffers(scratch.bytes, TABLE_BYTES, *addresses)
        if self._workers > 1:
            dispatcher = thread_pool.dispatcher(team, self._workers, self._oversubscribed)
            _write_dispatcher(scratch.bytes, 0, *dispatcher[1:])
        played: bool = self._play(self._address, scratch.address, arrays)
        memory.return_scratch(scratch)
        if played and events.is_profiling():
            for kernel in self._kernels:
                events.launched("cpu", kernel)
        return played


def _conditions(team: HostTeam | None) -> tuple[object, ...]:
    return threads.count_for(team), threads.cores(), choice.tuned()


def _homes(recorder: Recorder, results: Sequence[View | None], space: Space) -> dict[int, _Address]:
    """Where each of the recorder's buffers lies. Those that are no result are in the scratch."""
    homes = {number: (number, 0) for number in range(1, 1 + recorder.arguments)}
    for number, result in enumerate(results, start=1 + recorder.arguments):
        if result is not None:
            homes[result.buffer] = number, 0
    for number, nbytes in recorder.allocated.items():
        if number not in homes:
            homes[number] = _SCRATCH, space.take(nbytes)
    if space.size > MOST_TEMPORARY_BYTES:
        raise UnrecordableError
    return homes


def _padded(words: Sequence[int], count: int) -> list[int]:
    return [*words, *[0] * (count - len(words))]


def _form(argument: Array) -> Iterator[int]:
    if argument is None:
        form, shape, strides = Form(id(type(None)), 0, 0, 0), (), ()
    else:
        form = Form(id(type(argument)), id(argument.dtype), argument.itemsize, argument.ndim)
        shape, strides = argument.shape, argument.strides
    yield from (*words_of(form), *_padded(shape, MOST_AXES), *_padded(strides, MOST_AXES))


class _Image:
    """Stand-ins for a job's array objects, and then the job, for a place in the scratch."""

    def __init__(self, job: NotedJob, homes: dict[int, _Address], start: int) -> None:
        self._plan, self._homes, self._start = job.plan, homes, start
        arrays = [(field_offset("order") + 8 * n, a) for n, a in enumerate(job.arrays)]
        arrays += [(JOB_BYTES + 8 * n, a) for n, a in enumerate(job.weights)]
        space = Space()
        space.take(len(arrays) * _ARRAY_BYTES)
        self._job = space.take(job.plan.scratch_bytes)
        self._words = array("q", bytes(self._job) + job.plan.image)
        self._links: list[int] = []
        self.end = start + space.size

        base, packed = start + self._job, self._job + field_offset("packed")
        self._set(self._job + field_offset("T"), job.T)
        self._link(self._job + field_offset("base"), (_SCRATCH, base))
        if job.packed:
            self._set(packed, job.packed.address)
        else:
            self._link(packed, (_SCRATCH, base + job.plan.packed))
        for index, (field, value) in enumerate(arrays):
            if isinstance(value, View):
                self._describe(value, index * _ARRAY_BYTES)
                self._link(self._job + field, (_SCRATCH, start + index * _ARRAY_BYTES))
            elif value is not None:
                self._set(self._job + field, id(value))

    def step(self) -> list[int]:
        plan = self._plan
        drivers = [stage.address for stage in plan.stages[plan.keeps_packed :]]
        sizes = 8 * len(self._words), len(self._links) // 2, len(drivers)
        step = Step(self._start, self._job, *sizes, plan.counters.stop - plan.counters.start)
        return [*words_of(step), *_padded(drivers, MOST_STAGES), *self._words, *self._links]

    def _describe(self, view: View, place: int) -> None:
        (buffer, offset), itemsize = self._homes[view.buffer], view.dtype.itemsize
        self._link(place + DATA_OFFSET, (buffer, offset + view.layout.offset * itemsize))
        strides = place + STRIDES_OFFSET + 8
        self._link(place + STRIDES_OFFSET, (_SCRATCH, self._start + strides))
        for axis, stride in enumerate(view.layout.strides):
            self._set(strides + 8 * axis, stride * itemsize)

    def _set(self, place: int, word: int) -> None:
        self._words[place // 8] = word

    def _link(self, place: int, address: _Address) -> None:
        self._set(place, address[1])
        self._links += place, address[0]
