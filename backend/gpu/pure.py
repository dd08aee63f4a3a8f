"""Lowers a program to pure kernels, for MLX: each launch reads arrays, and makes new ones.

So a buffer is a variable, and a command that writes it gives it a new value. A spread loop would
allocate all of y in each step that way. It writes one step's rows instead, which are then stacked.
The shaders' half is ON_ENTRY in launch.h, and ONE_STEP in phases.h.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from metalrnn.backend.arrays import View
from metalrnn.backend.gpu.commands import NO_BUFFER
from metalrnn.backend.gpu.planner import GpuPlanner
from metalrnn.backend.gpu.pure_source import PureKernel, pure_kernel
from metalrnn.backend.gpu.rnn import sizes
from metalrnn.backend.launchers.base import Series
from metalrnn.backend.preference import PURE, preferred, preferring
from metalrnn.backend.program import Builder, Command
from metalrnn.backend.protocol import LayerInputs


class Stacking(NamedTuple):
    """How the arrays that a spread loop writes in its steps make up one buffer.

    A step's array has planes (B, D, width), one after another. The buffer has the same planes as
    (T, B, D, width). The second direction takes the times in the opposite order to the first.
    """

    B: int
    D: int
    widths: tuple[int, ...]
    launches: range  # those that write the first direction's times 0 to T - 1
    is_carried: bool = False  # whether a step reads the last step's array, and not the buffer


class Output(NamedTuple):
    buffer: int  # `NO_BUFFER` if the kernel leaves it unwritten
    floats: int  # from one launch
    stacking: Stacking | None = None


class PureCommand(NamedTuple):
    kernel: PureKernel
    launches: Iterable[tuple[int, bytes]]  # (groups, params)
    inputs: tuple[int, ...]  # the buffer for each of `kernel.inputs`
    outputs: tuple[Output, ...]


class PurePlanner(GpuPlanner):
    """Plans one layer without a projection. `Program.executable` is a list of `PureCommand`."""

    def forward(self, builder: Builder, layer: LayerInputs, *rest: Any, **named: Any) -> None:
        with preferring(*preferred(), PURE):
            super().forward(builder, layer, *rest, **named)
        spec, (T, B, _) = layer.spec, layer.sizes()
        D, H = spec.directions, spec.hidden_size
        saved = sizes.slots_pitch(spec), *(w // D for w in sizes.plane_widths(spec) if w)
        widths = {"slots": saved, "y": (H,), "every_c": (spec.cell.c_states * H,)}
        steps = range(1, T + 1)  # the first launch takes in the initial state
        _lower(builder, {name: Stacking(B, D, own, steps) for name, own in widths.items()})

    def backward(self, builder: Builder, layer: LayerInputs, *rest: Any, **named: Any) -> None:
        with preferring(*preferred(), PURE):
            super().backward(builder, layer, *rest, **named)
        spec, (T, B, _) = layer.spec, layer.sizes()
        steps = range(T)[::-1]  # one more launch completes the initial state's gradient
        widths = (sizes.slots_pitch(spec),)
        _lower(builder, {"grads": Stacking(B, spec.directions, widths, steps, is_carried=True)})

    def executable(self, builder: Builder, outputs: Sequence[View]) -> list[Any]:
        super().executable(builder, outputs)
        _lower(builder, {})
        return [command.work for command in builder.commands]


def _lower(builder: Builder, stackings: dict[str, Stacking]) -> None:
    """Replace the work of the new commands. `stackings` are by the names of a loop's arguments."""
    written: set[int] = set()
    for index, command in enumerate(builder.commands):
        if not isinstance(command.work, PureCommand):
            work = _pure_command(command, builder.sizes, stackings)
            if written.intersection(command.writes).difference(work.inputs):
                raise NotImplementedError(f"{command.kernel} would drop an earlier launch's work")
            builder.commands[index] = command._replace(work=work)
        written.update(command.writes)


def _pure_command(
    command: Command, nbytes: Sequence[int], stackings: dict[str, Stacking]
) -> PureCommand:
    launches, buffers = command.work
    kernel, is_series = pure_kernel(launches.shader), isinstance(launches.each, Series)
    assert is_series or len(launches.each) == 1
    outputs = []
    for name, place, _ in kernel.outputs:
        buffer = buffers[place]
        if buffer not in command.writes or not nbytes[buffer]:
            outputs.append(Output(NO_BUFFER, 1))
        elif is_series and (stacking := stackings.get(name)):
            outputs.append(Output(buffer, stacking.B * stacking.D * sum(stacking.widths), stacking))
        else:
            outputs.append(Output(buffer, nbytes[buffer] // 4))
    inputs = tuple(buffers[argument.place] for argument in kernel.inputs)
    return PureCommand(kernel, launches.each, inputs, tuple(outputs))
