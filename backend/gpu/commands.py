"""A program's commands on a GPU: launches of one shader, on numbered buffers."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from metalrnn.backend.arrays import View
from metalrnn.backend.gpu.dispatch import Launches
from metalrnn.backend.program import Builder

NO_BUFFER = -1  # for an argument that the kernel will not touch


class Work(NamedTuple):
    launches: Launches
    buffers: tuple[int, ...]  # in the order of the kernel's arguments, from the third on


def add(
    builder: Builder,
    launches: Launches,
    arrays: Sequence[View | None],
    writes: Iterable[View | None],
) -> None:
    buffers = tuple(NO_BUFFER if array is None else array.buffer for array in arrays)
    builder.add(launches.shader.name, arrays, writes, Work(launches, buffers))
