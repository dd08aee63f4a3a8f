"""What our launcher uses of `torch.mps`, on the emulator, with CPU tensors standing for MPS ones.

It passes arguments as PyTorch's torch/csrc/mps/Module.cpp and OperationUtils.h do:

- A tensor is bound at its storage offset, and its strides are ignored.
- Python integers, alone or in a list, become int64 unless `arg_casts` narrows them.
- `threads` counts threads, and `group_size` may not pass the kernel's maximum.
- Nothing tells of a launch that failed, as before torch 2.15.
"""

import ctypes
import re

import numpy as np
import torch

from metalrnn.backend import emulator


class Mps:
    def __init__(self):
        self.device = emulator.Device()
        self.thread_limit = 1024
        self.drops = lambda name: False
        self.command_buffers = [0]  # the launches in each; the last one is open

    def recommended_max_memory(self):
        return 2**32

    def compile_shader(self, source):
        try:
            return Library(self, source)
        except emulator.error as error:
            raise SyntaxError(str(error)) from None

    def synchronize(self):
        self.record()

    def Event(self):
        return self

    def record(self):
        """Recording an event commits the command buffer."""
        self.command_buffers.append(0)


class Library:
    def __init__(self, mps, source):
        self._mps, self._compiled = mps, mps.device.kernel(source)
        self._threads = int(re.search(r"#define MR_THREADS (\d+)", source)[1])

    def __getattr__(self, name):
        return Kernel(self._mps, name, self._compiled.function(name), self._threads)


class Kernel:
    def __init__(self, mps, name, function, threads):
        self._mps, self._name, self._function = mps, name, function
        self.max_threads_per_threadgroup = min(threads, mps.thread_limit)

    def __call__(self, *args, threads=None, group_size=None, arg_casts=None):
        # Torch would run other sizes, and a partial last group. Our kernels cannot take either.
        assert group_size == self.max_threads_per_threadgroup and threads % group_size == 0
        casts = arg_casts if isinstance(arg_casts, dict) else dict.fromkeys(range(31), arg_casts)
        memory = [bound_bytes(arg, casts.get(index)) for index, arg in enumerate(args)]
        self._mps.command_buffers[-1] += 1
        if self._mps.drops(self._name):
            return
        buffers = [self._mps.device.buffer(data) for data in memory]
        before = [data.copy() for data in memory]
        self._function(threads, *buffers)
        self._mps.device.raise_failure()  # a fault is a failed test here, not a silent launch
        for data, old, new in zip(memory, before, buffers, strict=True):
            np.copyto(data, new, where=np.asarray(new) != old)


def bound_bytes(argument, cast):
    if isinstance(argument, torch.Tensor):
        storage, start = argument.untyped_storage(), argument.storage_offset() * argument.itemsize
        assert storage.nbytes(), "an empty tensor has no Metal buffer"
        assert start % 16 == 0, "shaders take every buffer for aligned"
        size = storage.nbytes() - start
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(argument.data_ptr()))
    values = list(argument) if isinstance(argument, list | tuple) else [argument]
    if not values or type(values[0]) not in (int, float):
        raise RuntimeError("Unsupported argument type")
    data = np.array(values, np.int64 if type(values[0]) is int else np.float32)
    assert data.nbytes <= 4096, "setBytes takes 4 KB at most"
    return data.astype(cast or data.dtype).view(np.uint8)
