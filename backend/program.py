"""A call's signature, and the program that is planned from it. Neither holds any data."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from metalrnn.backend.arrays import DType, View
from metalrnn.backend.layout import Layout, contiguous
from metalrnn.backend.spec import NetworkSpec

# What a program takes after the weights, and what it gives:
#
#   "pack"       nothing                                  each layer's packed weights, if any
#   "inference"  what "pack" gave, or nothing             y, h, c
#   "training"   the same                                 y, h, c, and the saved arrays
#   "backward"   the saved arrays, and the gradients      the gradients that are wanted
#                of y, h and c
#
# y is left out where there is no time axis, and c where the cell has no state but h. With
# `NetworkSpec.every_c`, each step's c follows c, and its gradient follows that of c.
Mode: TypeAlias = Literal["pack", "inference", "training", "backward"]

# The inputs of every program, in order. Any but x may be absent. The weights follow them.
X, H0, C0, LENGTHS, RESETS, SEED, FIRST_WEIGHT = range(7)
STARTS = RESETS  # packed input has no resets, and gives this in their place


class Signature(NamedTuple):
    """Everything about a call but its values and their addresses."""

    network: NetworkSpec
    mode: Mode
    # Of x and y: Time, Batch, Features. "TBF", "BTF" or "TF"; for a single step, "BF" or "F";
    # for packed input, "(TB)F".
    axes: str
    layouts: tuple[Layout | None, ...]  # of the inputs; None for one that is absent
    dropout: float = 0.0  # the probability. It applies if the seed is given
    wanted: tuple[bool, ...] = ()  # for each input up to the last weight: is its gradient wanted?
    recompute: bool = False  # whether training saves checkpoints in place of the activations


class Command(NamedTuple):
    """One kernel's work, on buffers that are given by their numbers."""

    kernel: str  # as `profile` reports it; empty for bookkeeping, which it does not count
    reads: tuple[int, ...]  # and leaves as they are
    writes: tuple[int, ...]  # wholly or in part, and may read as well
    work: Any  # what the device needs to run it


class Program(NamedTuple):
    """Buffers are numbered from 0: the inputs, then the outputs, then scratch."""

    sizes: tuple[int, ...]  # the bytes that each buffer needs, from its start
    outputs: tuple[View, ...]  # each spans its whole buffer, and has the caller's axes
    commands: tuple[Command, ...]
    settings: Hashable  # the `Device.settings()` that it holds for; None if it holds for all
    executable: Any  # the commands in the form that the device runs


class Builder:
    """Collects the buffers and the commands of one program."""

    def __init__(self, inputs: Sequence[View | None]) -> None:
        self.sizes = [0 if v is None else v.layout.span()[1] * v.dtype.itemsize for v in inputs]
        self.first_scratch = len(inputs)
        self.commands: list[Command] = []
        self.settings: Hashable = None

    def output(self, shape: tuple[int, ...], dtype: DType) -> View:
        """A new contiguous result. All are declared before any scratch."""
        assert self.first_scratch == len(self.sizes)
        self.first_scratch += 1
        return self.scratch(shape, dtype)

    def scratch(self, shape: tuple[int, ...], dtype: DType) -> View:
        """A new contiguous array that holds garbage, and lives from its first use to its last."""
        self.sizes.append(math.prod(shape) * dtype.itemsize)
        return View(len(self.sizes) - 1, dtype, contiguous(shape))

    def add(
        self, kernel: str, arrays: Iterable[View | None], writes: Iterable[View | None], work: Any
    ) -> None:
        """Append a command that touches `arrays`, and of those changes only `writes`."""
        written = {array.buffer: None for array in writes if array}
        read = {array.buffer: None for array in arrays if array and array.buffer not in written}
        self.commands.append(Command(kernel, tuple(read), tuple(written), work))

    def lifetimes(self) -> list[tuple[list[int], list[int]]]:
        """For each command, the scratch buffers that it is the first to use, and the last."""
        first: dict[int, int] = {}
        last: dict[int, int] = {}
        for index, command in enumerate(self.commands):
            for buffer in command.reads + command.writes:
                if buffer >= self.first_scratch:
                    first.setdefault(buffer, index)
                    last[buffer] = index
        events: list[tuple[list[int], list[int]]] = [([], []) for _ in self.commands]
        for buffer, index in first.items():
            events[index][0].append(buffer)
            events[last[buffer]][1].append(buffer)
        return events
