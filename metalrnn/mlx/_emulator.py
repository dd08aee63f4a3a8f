"""Stands in for MLX's GPU: MLX builds each kernel's text, and the emulator runs it at once."""

import functools
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from metalrnn.backend import emulator
from metalrnn.backend.emulator.machine import Library
from metalrnn.backend.emulator.memory import Buffer
from metalrnn.backend.errors import DeviceError
from metalrnn.backend.gpu.pure_source import SHORTEST_INPUT, pure_kernel
from metalrnn.mlx._gpu import MlxDevice, absent, metal_kernel
from metalrnn.mlx._tracing import on_host
from metalrnn.shaders import Shader

_MAX_BUFFER_BYTES = 2**31

# The types that MLX's signatures name and our shaders do not. The emulator's grids have one axis.
_PRELUDE = """
struct uint3 { uint x; uint3(uint x) : x(x) {} };
typedef half float16_t;
struct bfloat16_t { ushort bits; };
"""


def open_emulator() -> MlxDevice:
    try:
        (gpu,) = emulator.get_devices()
    except emulator.error as error:
        raise DeviceError(str(error)) from None
    return MlxDevice("mlx-emulator", gpu.deviceName, _MAX_BUFFER_BYTES, launch)


def built_text(kernel: Any, inputs: Sequence[mx.array], **call: Any) -> str:
    """What MLX would compile after its own prelude. Exporting a call needs no Metal."""
    nodes: list[dict[str, Any]] = []
    mx.export_function(nodes.append, lambda *arrays: kernel(inputs=list(arrays), **call), *inputs)
    (node,) = (node for node in nodes if node.get("name") == "CustomKernel")
    return next(
        text for text in node["arguments"] if isinstance(text, str) and "[[kernel]]" in text
    )


def text_of(shader: Shader) -> str:
    """`built_text` for a shader on float32 weights. It does not depend on the sizes."""
    kernel = pure_kernel(shader)
    params = mx.zeros(SHORTEST_INPUT, mx.uint32)
    return built_text(
        metal_kernel(shader),
        [params, *(absent(argument.element) for argument in kernel.inputs)],
        output_shapes=[(1,)] * len(kernel.outputs),
        output_dtypes=[mx.float32] * len(kernel.outputs),
        grid=(shader.threads, 1, 1),
        threadgroup=(shader.threads, 1, 1),
    )


def launch(kernel: Any, inputs: Sequence[mx.array], **call: Any) -> list[mx.array]:
    """As in MLX the inputs are read-only, and each output is new. What is left unwritten is NaN."""
    text = built_text(kernel, inputs, **call)
    if "const constant" in text:  # the emulator has no address spaces, but Metal would refuse it
        raise DeviceError("an input is so short that MLX puts it in the constant address space")
    outputs = [Buffer(4 * floats) for (floats,) in call["output_shapes"]]
    for buffer in outputs:
        buffer.reset(len(buffer), filled=False)
    try:
        library = _library(text)
        (name,) = library.names
        buffers = [*map(_copied, on_host(inputs)), *outputs]
        library.run(library.address(name), call["grid"][0], buffers, emulator.WATCHDOG_SECONDS)
    except emulator.error as error:
        raise DeviceError(f"a kernel failed on MLX's emulated GPU: {error}") from None
    for buffer in outputs:
        buffer.poison_unwritten(buffer, 0)
    return [mx.array(np.frombuffer(buffer, np.float32)) for buffer in outputs]


@functools.cache
def _library(text: str) -> Library:
    source = _PRELUDE + text.replace("[[kernel]]", "kernel")
    return Library(source, emulator.find_compiler())


def _copied(array: NDArray[Any]) -> Buffer:
    buffer = Buffer(array.nbytes)
    buffer[:] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return buffer
