"""Where a call's kernels run, and how MLX's arrays reach them."""

import functools
import warnings
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import mlx.core as mx
import numpy as np

from metalrnn.backend import programs, registry
from metalrnn.backend.errors import DeviceError
from metalrnn.backend.layout import contiguous
from metalrnn.backend.program import Mode
from metalrnn.backend.resources import locks
from metalrnn.backend.spec import NetworkSpec
from metalrnn.mlx._tracing import on_host

BACKENDS = ("cpu", "gpu", "emulator")

# A program's input: an array, and the shape in which the program reads its elements.
Operand: TypeAlias = tuple[mx.array, tuple[int, ...]] | None


class Route(Hashable, Protocol):
    @property
    def needs_values(self) -> bool:
        """Whether the kernels run at once, and so cannot be traced."""

    def run(
        self, network: NetworkSpec, mode: Mode, inputs: Sequence[Operand], wanted: tuple[bool, ...]
    ) -> list[Any]:
        """The outputs of a batch-first program, as arrays of MLX or of NumPy."""


class OnCpu:
    """The Numba kernels read MLX's memory in place."""

    needs_values = True

    def run(
        self, network: NetworkSpec, mode: Mode, inputs: Sequence[Operand], wanted: tuple[bool, ...]
    ) -> list[Any]:
        given = iter(on_host([operand[0] for operand in inputs if operand]))
        views = [operand and next(given).reshape(operand[1]) for operand in inputs]
        # Kernels take half-precision weights only in row-major order.
        views = [np.ascontiguousarray(v) if v is not None and v.itemsize == 2 else v for v in views]
        return programs.run(registry.get("cpu"), network, mode, "BTF", views, 0.0, wanted)


class OnGpu(NamedTuple):
    device: Any  # an `MlxDevice`, whose module is imported only when a GPU is asked for
    needs_values: bool

    def run(
        self, network: NetworkSpec, mode: Mode, inputs: Sequence[Operand], wanted: tuple[bool, ...]
    ) -> list[Any]:
        if network.first.dtype != np.float32:
            raise ValueError("float64 needs backend 'cpu': Metal has no such type")
        layouts = tuple(operand and contiguous(operand[1]) for operand in inputs)
        program = programs.program_for(self.device, network, mode, "BTF", layouts, 0.0, wanted)
        buffers = self.device.results(program, [operand and operand[0] for operand in inputs])
        return [
            mx.as_strided(buffer, *view.layout)
            for buffer, view in zip(buffers, program.outputs, strict=True)
        ]


CPU = OnCpu()


def check_backend(backend: object) -> None:
    """Refuse a name that is wrong, or a device that is missing."""
    if backend is not None and not isinstance(backend, str):
        raise TypeError(f"backend must be None or one of {BACKENDS}, got {type(backend).__name__}")
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"backend must be None or one of {BACKENDS}, got {backend!r}")
    if backend in ("gpu", "emulator"):
        gpu_route(backend)


def find(backend: str | None) -> Route | None:
    """None if MLX's default device is a GPU on which the kernels cannot be used."""
    if backend is None:
        return CPU if mx.default_device() == mx.cpu else _default_gpu()
    check_backend(backend)
    if backend == "gpu" and (cause := gpu_failure()):
        raise DeviceError(f"backend 'gpu' cannot be used: {cause}")
    return CPU if backend == "cpu" else gpu_route(backend)


@functools.cache
def gpu_route(backend: str) -> OnGpu:
    with locks.importing:
        from metalrnn.mlx import _emulator, _gpu
    if backend == "emulator":
        return OnGpu(_emulator.open_emulator(), needs_values=True)
    return OnGpu(_gpu.open_gpu(), needs_values=False)


@functools.cache
def _default_gpu() -> OnGpu | None:
    if cause := gpu_failure():
        message = f"metalrnn.mlx will use MLX's own operations in place of its kernels: {cause}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None
    return gpu_route("gpu")


@functools.cache
def gpu_failure() -> str | None:
    """Why MLX's real GPU cannot be used, or None."""
    with locks.importing:
        from metalrnn.backend import selfcheck
    try:
        cause = selfcheck.failure(gpu_route("gpu").device)
    except DeviceError as error:
        return str(error)
    return cause and f"MLX's GPU failed the self-check: {cause}"
