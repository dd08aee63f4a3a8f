"""Compiles Metal source for the host, and runs it under the checker."""

import ctypes
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from metalrnn.backend.emulator.compiler import Compiler, error
from metalrnn.backend.emulator.memory import Buffer
from metalrnn.backend.launchers import translate
from metalrnn.backend.resources import locks

_FINISHED, _PAUSED, _FAULT, _OUT_OF_MEMORY = range(4)  # as in fibers.h

_RUNTIME_FILES = ("interface.h", "fibers.h", "races.h", "checker.h", "runtime.cpp")
_KERNEL_FLAGS = (
    "-O1",
    "-fsanitize=thread,bounds,integer-divide-by-zero",
    "-fno-sanitize-recover=bounds,integer-divide-by-zero",
)
_UNROLL = re.compile(r'#[ \t]*pragma[ \t]+(unroll|clang loop)\b.*|_Pragma\("[^"]*unroll[^"]*"\)')

_launching = locks.awaited()  # the runtime's state is global: one launch at a time
_loading = locks.renewed()
_runtime: ctypes.CDLL | None = None


class Library:
    """The compiled kernels of one source."""

    def __init__(self, source: str, compiler: Compiler) -> None:
        self.names = [kernel.name for kernel in translate.kernels(source)]
        self._runtime = _load_runtime(compiler)
        header = _text("interface.h", "msl_host.h")
        # Unrolling would only make the compile slower.
        code = _UNROLL.sub("", translate.translate(source, header, _entry_point))
        path = compiler.library(", ".join(self.names), code, _KERNEL_FLAGS)
        self._library = _load(path, ctypes.RTLD_LOCAL)
        self._bytes = path.stat().st_size

    def address(self, name: str) -> int:
        """The address of a kernel's description, the `Kernel` of interface.h, which `run` takes."""
        return ctypes.addressof(ctypes.c_char.in_dll(self._library, f"emu_kernel_{name}"))

    def max_threads(self, name: str) -> int:
        """The size of a kernel's threadgroups, from the second field of its description."""
        limit = ctypes.c_uint.from_address(self.address(name) + ctypes.sizeof(ctypes.c_void_p))
        return limit.value // 32 * 32

    def run(self, kernel: int, threads: int, buffers: Sequence[Buffer], seconds: float) -> None:
        """Run a launch to its end, its first fault, or `seconds` of processor time.

        Between its slices Python handles signals, so Ctrl-C stops it too.
        """
        handles = (ctypes.c_void_p * len(buffers))(*[buffer.handle for buffer in buffers])
        with _launching:
            deadline = time.thread_time() + seconds
            self._runtime.emu_prepare(kernel, self._bytes, threads, handles, len(buffers))
            while (status := self._runtime.emu_resume()) == _PAUSED:
                if time.thread_time() > deadline:
                    raise error(f"stopped by the watchdog after {seconds:g} seconds")
            if status == _FAULT:
                raise error(self._runtime.emu_report().decode())
            if status == _OUT_OF_MEMORY:
                raise MemoryError("the emulator has no memory left to track a launch's accesses")


class Counts(NamedTuple):
    """What kernels have done. A value that several threads load counts once for each of them."""

    device_bytes: int  # loaded from buffers
    threadgroup_bytes: int  # loaded from threadgroup memory
    barriers: int  # one for each threadgroup that passes one


def counts() -> Counts:
    """The totals of this process."""
    totals = (ctypes.c_uint64 * len(Counts._fields))()
    if _runtime is not None:
        _runtime.emu_count(totals)
    return Counts(*totals)


def runtime_source() -> str:
    return _text(*_RUNTIME_FILES)


def _load_runtime(compiler: Compiler) -> ctypes.CDLL:
    global _runtime
    with _loading:
        if _runtime is None:
            path = compiler.library("the runtime", runtime_source(), ["-O2"])
            runtime = _load(path, ctypes.RTLD_GLOBAL)  # global, for the kernels to find
            pointer, size = ctypes.c_void_p, ctypes.c_size_t
            runtime.emu_prepare.argtypes = [pointer, size, size, pointer, ctypes.c_uint]
            runtime.emu_report.restype = ctypes.c_char_p
            _runtime = runtime
        return _runtime


def _load(path: Path, mode: int) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path), mode)
    except OSError as problem:
        raise error(f"cannot load the compiled code: {problem}") from None


def _text(*filenames: str) -> str:
    return "\n".join(translate.read_text(__package__, filename) for filename in filenames)


def _entry_point(kernel: translate.Kernel) -> str:
    """The kernel's `Kernel`, as in interface.h."""
    name = kernel.name
    call = kernel.arguments(lambda b: b.from_pointer(f"buffers[{b.slot}]"))
    descriptions = kernel.arguments(
        lambda b: f'{{{b.slot}, "{b.name}", emu_is_writable(({b.type}*)0)}}', other="{-1}"
    )
    return f"""
static_assert(({kernel.threads}) >= 32 && ({kernel.threads}) <= 1024,
              "a threadgroup has 32 to 1024 threads");
__attribute__((no_sanitize("thread")))
static void run_{name}(char* const* buffers, uint thread_index, uint group_index, uint group_size,
                       uint group_count) {{
    shader::{name}({call});
}}
static const ::Argument arguments_{name}[] = {{{descriptions}}};
extern "C" __attribute__((visibility("default"))) const ::Kernel emu_kernel_{name} = {{
    run_{name}, {kernel.threads}, arguments_{name}, sizeof arguments_{name} / sizeof(::Argument)
}};
"""
