"""Compiles Metal source for NVIDIA GPUs. This needs NVRTC, but neither a GPU nor its driver."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

from metalrnn.backend.errors import DeviceError
from metalrnn.backend.launchers import translate
from metalrnn.backend.launchers.base import MAX_BUFFERS
from metalrnn.backend.launchers.cache import cached
from metalrnn.shaders import Shader

INSTALL = "On Linux with an NVIDIA GPU, run: pip install 'metalrnn[cuda]'"

# The bytes of `Arguments`, the one argument of a kernel that is launched in series.
POSTING_START, PARAMS_START = 8 * MAX_BUFFERS, 256
MAILBOXES = 64
OVERLAPPING = 90  # the first architecture that can start a launch before the last has ended

# Warnings are off because every Metal attribute is unknown here. NVRTC's own cache would start
# the driver, and a hit in it would leave the assembler's report empty.
_OPTIONS = ("-std=c++17", "-default-device", "-lineinfo", "-w", "--no-cache")


@functools.cache
def bindings() -> Any:
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        nvrtc.nvrtcVersion()  # loads the library
    except (ImportError, RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise DeviceError(f"NVRTC cannot be loaded ({reason}). {INSTALL}") from None
    return nvrtc


def cubin(shader: Shader, architecture: int) -> bytes:
    """The shader's machine code for a compute capability such as 90, from the cache if it is there.

    Its entry point takes `Params` by value, and then a pointer for each slot from 2 on. That of a
    shader for series takes `Arguments`.
    """
    code, options = _cuda_source(shader), _options(architecture)
    inputs = [str(bindings().nvrtcVersion()[1:]), *options, code]
    return cached("cuda", shader.name, inputs, lambda: _run(shader, code, options)[0]).read_bytes()


def is_for_series(shader: Shader) -> bool:
    return "#define MR_IN_SERIES" in shader.source()


def resource_report(shader: Shader, architecture: int = 90) -> str:
    """The assembler's account of a shader's registers, spills and threadgroup memory."""
    options = [*_options(architecture), "--ptxas-options=-v"]
    return _run(shader, _cuda_source(shader), options)[1]


def _options(architecture: int) -> list[str]:
    return [f"-arch=sm_{architecture}", *_OPTIONS]


def _cuda_source(shader: Shader) -> str:
    source = shader.source().replace("device uint* stamps", "DroppedStamps stamps")
    entry_point = _series_entry_points if is_for_series(shader) else _entry_point
    return translate.translate(source, translate.read_text(__package__, "msl_cuda.h"), entry_point)


def _entry_point(kernel: translate.Kernel) -> str:
    pointers = "".join(f", void* __restrict__ slot{slot}" for slot in _slots(kernel))
    # __grid_constant__ lets the kernel index Params in place, not in a copy for each thread.
    return _wrapped(kernel, f"__grid_constant__ {kernel.buffers()[0].type} params{pointers}")


def _series_entry_points(kernel: translate.Kernel) -> str:
    """One entry point serves with a mailbox and without, so that both give the same bits."""
    mailboxes = f"""
struct Arguments {{
    void* slots[{MAX_BUFFERS}];
    uint mailbox, trips;  // if the first is not 0, take the rest from there, that many trips later
    char unused[{PARAMS_START - POSTING_START - 8}];
    Params params;
}};
static_assert(sizeof(Arguments) - sizeof(Params) - {PARAMS_START} < 8, "the host's layout");
__device__ Arguments posted[{MAILBOXES}];
extern "C" __global__ void post(__grid_constant__ const Arguments own) {{
    posted[own.mailbox - 1] = own;
}}
"""
    unpacking = """
    const Arguments& given = own.mailbox ? posted[own.mailbox - 1] : own;
    Params params = given.params;
    params.cut.first += own.trips;
    params.cut.last += own.trips;
"""
    # With __cvta_global_to_generic in place of the assumption, NVRTC 13.0 may never finish.
    for slot in _slots(kernel):
        unpacking += f"    void* __restrict__ slot{slot} = given.slots[{slot - 2}];\n"
        unpacking += f"    __builtin_assume(__isGlobal(slot{slot}));\n"
    # In a chain, a launch gets this far while the one before it is still running.
    unpacking += f"""#if __CUDA_ARCH__ >= {10 * OVERLAPPING}
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif"""
    return mailboxes + _wrapped(kernel, "__grid_constant__ const Arguments own", unpacking)


def _slots(kernel: translate.Kernel) -> range:
    return range(2, 1 + max(buffer.slot for buffer in kernel.buffers()))


def _wrapped(kernel: translate.Kernel, signature: str, unpacking: str = "") -> str:
    """An entry point. `signature` and `unpacking` between them name `params` and each slot."""

    def argument(buffer: translate.BufferArgument) -> str:
        fixed = {0: "params", 1: "DroppedStamps()"}
        return fixed.get(buffer.slot) or buffer.from_pointer(f"slot{buffer.slot}")

    return f"""
#ifndef MR_SIDE_BY_SIDE  // the groups that the shader wants to share a core's registers
#define MR_SIDE_BY_SIDE 1
#endif
extern "C" __global__ void __launch_bounds__({kernel.threads}, MR_SIDE_BY_SIDE)
metal_{kernel.name}({signature}) {{{unpacking}
    const uint thread_index = threadIdx.x, group_index = blockIdx.x;
    const uint group_size = {kernel.threads}, group_count = gridDim.x;
    shader::{kernel.name}({kernel.arguments(argument)});
}}
"""


def _run(shader: Shader, code: str, options: Sequence[str]) -> tuple[bytes, str]:
    """The machine code and the compiler's log."""
    nvrtc = bindings()
    status, program = nvrtc.nvrtcCreateProgram(code.encode(), b"shader.cu", 0, [], [])
    if status:
        raise DeviceError(f"device 'cuda' cannot compile kernel {shader.name}: {status!r}")
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        text = log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise DeviceError(f"device 'cuda' cannot compile kernel {shader.name}:\n{text}")
        binary = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, binary)
        return bytes(binary), text
    finally:
        nvrtc.nvrtcDestroyProgram(program)
