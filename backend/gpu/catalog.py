"""Every shader variant that the product can compile for its own cells."""

from typing import get_args

from metalrnn.backend import cells
from metalrnn.backend.gpu import gemm, ops, pointwise, windows
from metalrnn.backend.gpu.rnn import gradients, loops, planner, step
from metalrnn.shaders import Shader


def recurrent_variants() -> list[Shader]:
    products = [k.shader for entry in ("rnn_inputs", "rnn_gradients") for k in gemm.kernels(entry)]
    time_loops = [
        shader
        for which in get_args(loops.Pass)
        for cell in cells.BY_NAME.values()
        for shader in loops.shaders(which, cell)
    ]
    time_loops += map(step.shader, cells.BY_NAME.values())
    return [*products, *time_loops, planner.PACK_BACKWARD, gradients.SUM_SPLITS]


def pure_variants() -> list[Shader]:
    """Those that MLX can be given. The kernel for a single step is never planned for it."""
    return [shader for shader in recurrent_variants() if shader.entry != "forward_step"]


def variants() -> list[Shader]:
    others = [*pointwise.variants(), *ops.variants(), *windows.variants()]
    return list(dict.fromkeys([*gemm.variants(), *recurrent_variants(), *others]))
