"""Repeats work on NumPy arrays from a script. Checking them in Python would double a short call."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import call
from types import NoneType
from typing import Any, cast

import numpy as np

from metalrnn.backend.cpu.recording import Recorder
from metalrnn.backend.cpu.results import ALIGNED_BYTES, result_bytes
from metalrnn.backend.cpu.rnn import CpuLayer
from metalrnn.backend.cpu.script import Script
from metalrnn.backend.cpu.threads import host_team
from metalrnn.backend.errors import UnrecordableError
from metalrnn.backend.layout import Layout
from metalrnn.backend.protocol import Array, Device, HostArrays, Layer, Replay, Work
from metalrnn.backend.view import View


def recorded(work: Work, layers: Sequence[Layer], given: HostArrays) -> Replay | None:
    """See `Device.recorded`."""
    recorder = Recorder(len(given))
    twins = [recorder.twin(cast(CpuLayer, layer)) for layer in layers]
    views = [_view(number, array) for number, array in enumerate(given, start=1)]
    try:
        results = work(cast(Device, recorder), twins, views)
        script = Script(recorder, results, given)
    except UnrecordableError:
        return None
    makers, is_current, play = [*map(maker, results)], script.is_current, script.play

    def replay(arguments: tuple[Any, ...]) -> HostArrays | None:
        if not is_current(team := host_team()):
            return None
        made = tuple(map(call, makers))
        arrays = arguments + made
        return made if play(team, (), id(arrays)) else None

    return replay


def maker(view: View | None) -> Callable[[], Array]:
    """Makes new arrays that are laid out as a view of a whole buffer."""
    if view is None:
        return NoneType
    shape, dtype, nbytes = view.shape, view.dtype, view.layout.size * view.dtype.itemsize
    strides = tuple(stride * dtype.itemsize for stride in view.layout.strides)
    if nbytes >= ALIGNED_BYTES:
        return lambda: np.ndarray(shape, dtype, result_bytes(nbytes), 0, strides)
    if view.layout.is_contiguous:
        return partial(np.empty, shape, dtype)
    return lambda: np.ndarray(shape, dtype, None, 0, strides)


def _view(number: int, array: Array) -> View | None:
    if array is None:
        return None
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return View(number, array.dtype, Layout(array.shape, strides, 0))
