"""Binds tensors to a program's buffers, and runs it: in their own memory, or on copies."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol
from warnings import warn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from metalrnn.backend import programs, registry
from metalrnn.backend.arrays import DType, View
from metalrnn.backend.cpu.memory import POOLED_BYTES, result_bytes
from metalrnn.backend.cpu.threads import HostTeam
from metalrnn.backend.gpu.device import GpuDevice
from metalrnn.backend.gpu.runtime import MAX_ELEMENTS
from metalrnn.backend.launchers.mps import MpsLauncher
from metalrnn.backend.launchers.torch_memory import ALIGNMENT, TensorBuffer, TensorLauncher
from metalrnn.backend.layout import Layout
from metalrnn.backend.program import Mode, Program
from metalrnn.backend.protocol import Device
from metalrnn.backend.resources import locks
from metalrnn.backend.spec import NetworkSpec
from metalrnn.backend.traced.program import ScanSpec
from metalrnn.torch import _internals
from metalrnn.torch._storages import check_room, checked, hold

CPU = torch.device("cpu")
FLOATS: dict[torch.dtype, DType] = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}


class Pass(NamedTuple):
    """A signature without its layouts, and the outputs that the caller will see."""

    network: NetworkSpec | ScanSpec
    mode: Mode
    axes: str
    dropout: float
    wanted: tuple[bool, ...]
    dtype: torch.dtype
    visible: int  # how many of the outputs, at most. The rest are saved for the backward pass
    recompute: bool = False

    def program(self, device: Device, layouts: Sequence[Any]) -> Program:
        network, mode, axes, dropout, wanted, _, _, recompute = self
        return programs.program_for(
            device, network, mode, axes, tuple(layouts), dropout, wanted, recompute
        )


class Binder(Protocol):
    device: Device
    tables: torch.device  # where it wants lengths, resets and the seed

    def run(self, work: Pass, tensors: Sequence[Tensor | None]) -> list[Tensor]: ...


class OnCpu:
    """The CPU kernels on CPU tensors, in place."""

    tables = CPU

    def __init__(self) -> None:
        self.device = _cpu_device()

    def run(self, work: Pass, tensors: Sequence[Tensor | None]) -> list[Tensor]:
        storages, layouts, addresses, room = hold(tensors)
        program = work.program(self.device, layouts)
        check_room(program.sizes, room)
        outputs: list[Tensor] = []
        dtype, visible = work.dtype, work.visible
        for view in program.outputs:
            shape, strides, _ = view.layout
            # Saved activations are up to five times y's size, and torch's allocator keeps no pages.
            if len(outputs) >= visible and (nbytes := program.sizes[view.buffer]) >= POOLED_BYTES:
                outputs.append(
                    torch.from_numpy(np.ndarray(shape, view.dtype, result_bytes(nbytes)))
                )
            else:
                outputs.append(_internals.empty_on_cpu(shape, strides, dtype))
        addresses += map(Tensor.data_ptr, outputs)
        self.device.run(program, addresses, (storages, outputs))
        return outputs


class OnGpu:
    """The shaders on tensors that live on a GPU, in place."""

    def __init__(self, launcher: TensorLauncher, home: torch.device) -> None:
        self.device: Device = GpuDevice(launcher)
        self.tables, self._launcher = home, launcher

    def run(self, work: Pass, tensors: Sequence[Tensor | None]) -> list[Tensor]:
        storages, layouts, addresses, room = hold(tensors)
        if max(room) >= MAX_ELEMENTS - ALIGNMENT:
            storages, layouts, addresses, room = hold([*map(_addressable, tensors)])
        adopt = self._launcher.adopt
        buffers: list[Any] = [None] * len(tensors)
        for index, tensor in enumerate(tensors):
            if tensor is not None:
                buffers[index], skew = adopt(storages[index], addresses[index])
                if skew:
                    layouts[index] = *layouts[index][:2], skew // tensor.itemsize
                    room[index] += skew
        program = work.program(self.device, layouts)
        check_room(program.sizes, room)
        outputs = [_new(view, work.dtype, self.tables) for view in program.outputs]
        buffers += [TensorBuffer(output, output.data_ptr()) for output in outputs]
        try:
            self.device.run(program, buffers, storages)
        except BaseException:
            self._launcher.abandon_pass()
            raise
        results = outputs[: work.visible]
        self._launcher.end_pass(work.mode, storages, results, outputs[len(results) :])
        return outputs


def _addressable(tensor: Tensor | None) -> Tensor | None:
    """A small view of a huge tensor can reach past the shaders' 32-bit addresses."""
    if tensor is None:
        return None
    tensor = checked(tensor)
    reach = Layout(tensor.shape, tensor.stride(), 0).span()[1]
    return tensor if reach < MAX_ELEMENTS - ALIGNMENT else tensor.contiguous()


class OnCopies:
    """Any device, on copies of the tensors that travel through the host."""

    tables = CPU

    def __init__(self, device: Device, home: torch.device) -> None:
        self.device, self._home = device, home

    def run(self, work: Pass, tensors: Sequence[Tensor | None]) -> list[Tensor]:
        device = self.device
        host = [None if tensor is None else _on_host(tensor) for tensor in tensors]
        arrays = [None if a is None else device.borrow(a, a.dtype) for a in host]
        layouts, bindings = device.bind(arrays)
        program = work.program(device, layouts)
        outputs, more = device.new_outputs(program)
        device.run(program, bindings + more, (arrays, outputs))
        return [
            _new(view, work.dtype, self._home).copy_(torch.from_numpy(device.download(output)))
            for view, output in zip(program.outputs, outputs, strict=True)
        ]


def _on_host(tensor: Tensor) -> NDArray[Any]:
    """`Tensor.numpy` would forbid the owner ever to resize the tensor again."""
    tensor = checked(tensor).cpu()
    return np.from_dlpack(tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor)


def _new(view: View, dtype: torch.dtype, home: torch.device) -> Tensor:
    return torch.empty_strided(view.layout.shape, view.layout.strides, dtype=dtype, device=home)


def check_float_type(device: Device, dtype: torch.dtype) -> None:
    if dtype not in FLOATS or FLOATS[dtype] not in device.dtypes:
        raise TypeError(
            f"device {device.name!r} does not compute in {dtype}: use torch.float32, "
            f"or torch.float64 with backend='cpu'"
        )


def check_backend(backend: str | None) -> None:
    """Refuse a backend that is not a device, or that cannot be used here."""
    if backend is None:
        return
    if backend not in registry.NAMES:
        error = ValueError if isinstance(backend, str) else TypeError
        raise error(f"backend must be None or one of {registry.NAMES}, got {backend!r}")
    registry.get(backend)


@functools.cache
def find(backend: str | None, home: torch.device) -> Binder:
    """The binder for tensors that live on `home`."""
    check_backend(backend)
    if home.type in ("cpu", "meta") and backend in (None, "cpu"):
        return OnCpu()
    if home.type == "cuda" and backend in (None, "cuda"):
        with locks.importing:
            from metalrnn.backend.launchers.torch_cuda import TorchCudaLauncher
        return OnGpu(TorchCudaLauncher(home, _internals.current_stream), home)
    if home.type == "mps" and backend is None:
        return on_mps(home, torch.mps)
    if backend is None:
        raise RuntimeError(
            f"there are no kernels for tensors on {home}: name a backend to copy them to, "
            f"one of {registry.available()}"
        )
    return OnCopies(_cpu_device() if backend == "cpu" else registry.get(backend), home)


def on_mps(home: torch.device, mps: Any) -> Binder:
    """The GPU once it has passed the self-check. Else the CPU, with a warning."""
    with locks.importing:
        from metalrnn.backend import selfcheck

    def open_and_check() -> tuple[Binder, str | None]:
        binder = OnGpu(MpsLauncher(home, mps, _internals.chip_name()), home)
        return binder, selfcheck.failure(binder.device)

    # The first call may come from a tracer with fake tensors, whose modes hold for one thread.
    with ThreadPoolExecutor(1) as thread:
        binder, cause = thread.submit(open_and_check).result()
    if cause is None:
        return binder
    message = f"device 'mps' failed its self-check, so its tensors will go to the CPU: {cause}"
    warn(message, RuntimeWarning, stacklevel=2)
    return OnCopies(_cpu_device(), home)


@functools.cache
def _cpu_device() -> Device:
    """The CPU kernels on torch's threads."""
    return registry.open_cpu(HostTeam(torch.get_num_threads, _internals.LIBRARY))
