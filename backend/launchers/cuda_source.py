"""A shader as CUDA C++, with its entry point.

That takes `Params` by value, and then a pointer for each slot from 2 on. In a shader that is
launched in series it takes `Arguments` instead: cuda_series.py says why.
"""

from metalrnn.backend.launchers import translate
from metalrnn.backend.launchers.base import MAX_BUFFERS
from metalrnn.shaders import Shader

# Where, in `Arguments`, the mailbox's number starts, and `Params`.
POSTING_START, PARAMS_START = 8 * MAX_BUFFERS, 256
MAILBOXES = 64
OVERLAPPING = 90  # the first architecture that can start a launch before the last has ended


def is_for_series(shader: Shader) -> bool:
    return "#define MR_IN_SERIES" in shader.source()


def cuda_source(shader: Shader) -> str:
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
    params.range.first += own.trips;
    params.range.last += own.trips;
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
