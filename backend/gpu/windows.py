"""The commands that carry a window of steps out of a sequence and back: see `protocol.Window`."""

from typing import get_args

from metalrnn.backend.arrays import View
from metalrnn.backend.gpu.commands import add
from metalrnn.backend.gpu.elements import Grid
from metalrnn.backend.gpu.rnn.params import offsets, view
from metalrnn.backend.gpu.runtime import ceil_div, pack
from metalrnn.backend.program import Builder
from metalrnn.backend.protocol import Boundaries, Window, WindowCopy
from metalrnn.shaders import Shader, variant

_THREADS = 256
_COPY = variant("window_copy", _THREADS)
_BOUNDARIES = variant("window_boundaries", _THREADS)


def variants() -> list[Shader]:
    return [_COPY, _BOUNDARIES]


def copy(builder: Builder, how: WindowCopy, window: Window, own: View, sequence: View) -> None:
    if size := own.layout.size:
        lengths, _, starts = window.bounds
        params = pack(size, own.shape[2], get_args(WindowCopy).index(how)) + _struct(window)
        params += offsets(starts, own) + view(sequence)
        destination, source = (own, sequence) if how == "read" else (sequence, own)
        launches = Grid(_COPY, ceil_div(size, _THREADS), _THREADS, params).launches()
        add(builder, launches, [destination, source, lengths, starts], [destination])


def boundaries(builder: Builder, window: Window, own: Boundaries) -> None:
    lengths, resets = window.bounds.lengths, own.resets and window.bounds.resets
    size = window.rows * (window.steps if resets else 1)
    params = pack(size) + _struct(window) + view(resets, axes=2)
    launches = Grid(_BOUNDARIES, ceil_div(size, _THREADS), _THREADS, params).launches()
    add(builder, launches, [own.lengths, own.resets, lengths, resets], own)


def _struct(window: Window) -> bytes:
    fields = pack(window.T, window.first, window.rows, window.reverse)
    return fields + offsets(window.bounds.lengths)
