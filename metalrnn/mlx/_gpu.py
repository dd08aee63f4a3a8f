"""MLX's GPU as a device. Running a program adds its pure kernels to MLX's graph."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from metalrnn.backend import events
from metalrnn.backend.arrays import DType
from metalrnn.backend.errors import DeviceError
from metalrnn.backend.gpu.commands import NO_BUFFER
from metalrnn.backend.gpu.device import GpuDevice
from metalrnn.backend.gpu.gemm import FLOAT32
from metalrnn.backend.gpu.pure import PureCommand, PurePlanner, Stacking
from metalrnn.backend.gpu.pure_source import SHORTEST_INPUT, pure_kernel
from metalrnn.backend.gpu.rnn import choice, sizes
from metalrnn.backend.launchers import apple
from metalrnn.backend.launchers.base import Launcher, Series
from metalrnn.backend.program import Program
from metalrnn.backend.resources import macos
from metalrnn.backend.spec import LayerSpec
from metalrnn.shaders import Shader

# Calls a kernel of `mx.fast.metal_kernel`, the first argument, with the keywords that follow it.
Launch = Callable[..., list[mx.array]]


@dataclass
class _Held:
    """The buffer of the device's own arrays, which only our checks use."""

    array: mx.array


@dataclass
class _Launcher:
    """The part of `Launcher` that planning and our checks need. MLX allocates and launches."""

    name: str
    description: str
    max_buffer_bytes: int
    cores: int
    is_apple = True
    launch_seconds = series_seconds = 20e-6  # a guess. It decides no choice of pure kernels

    def upload(self, data: NDArray[Any], dtype: DType) -> _Held:
        return _Held(mx.array(np.ascontiguousarray(data, dtype)))

    def read(self, buffer: _Held, start: int, nbytes: int) -> NDArray[np.uint8]:
        with _as_device_error(self.name):
            mx.eval(buffer.array)
        return np.array(buffer.array).reshape(-1).view(np.uint8)[start : start + nbytes]


class MlxDevice(GpuDevice):
    def __init__(
        self, name: str, hardware: str, max_buffer_bytes: int, launch: Launch = operator.call
    ) -> None:
        description = f"{hardware}, through MLX {mx.__version__}"
        cores = macos.gpu_cores() or apple.FEWEST_CORES
        super().__init__(cast(Launcher, _Launcher(name, description, max_buffer_bytes, cores)))
        self.planner = PurePlanner(choice.Kernels(self, self._variant_failure))
        self._launch = launch

    def check_size(self, spec: LayerSpec, T: int, B: int, training: bool) -> None:
        super().check_size(spec, T, B, training)
        self.check_array((T, B, sizes.slots_width(spec)), FLOAT32, "the gates")  # of all steps

    def run(self, program: Program, bindings: Sequence[_Held | None], owners: object) -> None:
        first = len(bindings) - len(program.outputs)
        with _as_device_error(self.name):
            results = self.results(program, [held and held.array for held in bindings[:first]])
        for held, result in zip(bindings[first:], results, strict=True):
            assert held
            held.array = result

    def results(self, program: Program, inputs: Sequence[mx.array | None]) -> list[mx.array]:
        """The program's output buffers, unevaluated. It reads each input in row-major order."""
        # One more None stands at the end, where the index `NO_BUFFER` finds it.
        values = [*inputs, *[None] * (len(program.sizes) - len(inputs) + 1)]
        for command in program.executable:
            self._add(command, values)
        return [values[view.buffer] for view in program.outputs]

    def _add(self, command: PureCommand, values: list[mx.array | None]) -> None:
        kernel, launches, inputs, outputs = command
        shader = kernel.shader
        if isinstance(launches, Series):  # or else MLX would copy a strided input in every step
            for number in inputs:
                if values[number] is not None:
                    values[number] = _long_enough(mx.contiguous(values[number]))
        steps = []
        for groups, params in launches:
            arrays = [mx.array(np.frombuffer(params.ljust(4 * SHORTEST_INPUT, b"\0"), np.uint32))]
            for argument, number in zip(kernel.inputs, inputs, strict=True):
                value = values[number]
                arrays.append(absent(argument.element) if value is None else _long_enough(value))
            steps.append(
                self._launch(
                    metal_kernel(shader),
                    inputs=arrays,
                    output_shapes=[(output.floats,) for output in outputs],
                    output_dtypes=[mx.float32] * len(outputs),
                    grid=(groups * shader.threads, 1, 1),
                    threadgroup=(shader.threads, 1, 1),
                )
            )
            events.launched(self.name, shader.name)
            for (buffer, _, stacking), result in zip(outputs, steps[-1], strict=True):
                if buffer != NO_BUFFER and (stacking is None or stacking.is_carried):
                    values[buffer] = result
        for index, (buffer, _, stacking) in enumerate(outputs):
            if stacking:
                values[buffer] = _stacked(stacking, [steps[n][index] for n in stacking.launches])


def open_gpu() -> MlxDevice:
    if not mx.metal.is_available():
        raise DeviceError(f"MLX {mx.__version__} finds no Metal GPU here")
    facts = mx.device_info(mx.gpu)
    hardware, limit = facts["device_name"], facts["max_buffer_length"]
    return MlxDevice("mlx", hardware, limit)


@functools.cache
def metal_kernel(shader: Shader) -> Any:
    kernel = pure_kernel(shader)
    events.compiled()
    return mx.fast.metal_kernel(
        shader.entry, kernel.input_names(), kernel.output_names(), kernel.body, kernel.header
    )


@functools.cache
def absent(element: str) -> mx.array:
    """Stands for an input that a kernel will not read. With the same type, the text is the same."""
    value = {"int": np.int32(0), "uchar": np.False_}.get(element, np.float32(np.nan))
    return mx.array(np.full(SHORTEST_INPUT, value))


def _long_enough(array: mx.array) -> mx.array:
    missing = SHORTEST_INPUT - array.size
    return mx.pad(array.reshape(-1), (0, missing)) if missing > 0 else array


def _stacked(stacking: Stacking, steps: list[mx.array]) -> mx.array:
    B, D, widths, *_ = stacking
    T, planes, start = len(steps), [], 0
    by_step = mx.concatenate(steps).reshape(T, -1)
    for width in widths:
        plane = by_step[:, start : start + B * D * width].reshape(T, B, D, width)
        if D == 2:
            plane = mx.concatenate([plane[:, :, :1], plane[::-1, :, 1:]], 2)
        planes.append(plane.reshape(-1))
        start += B * D * width
    return mx.concatenate(planes)


@contextlib.contextmanager
def _as_device_error(name: str) -> Iterator[None]:
    """MLX reports a kernel that does not compile, or that has too many threads, as one of these."""
    try:
        yield
    except DeviceError:
        raise
    except (RuntimeError, ValueError) as error:
        raise DeviceError(f"a kernel failed on device {name!r}: {error}") from None
