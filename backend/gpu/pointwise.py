"""The shaders that take one thread an element of a layer: dropout and the LSTM's gates."""

from metalrnn import shaders
from metalrnn.backend.dropout import mask_arguments
from metalrnn.backend.gpu.array import GpuArray
from metalrnn.backend.gpu.runtime import Runtime, ceil_div, pack
from metalrnn.shaders import Shader

_THREADS = 128
_DROPOUT = shaders.variant("dropout", _THREADS)
_GATES = shaders.variant("lstm_gates", _THREADS)
_GATES_BACKWARD = shaders.variant("lstm_gates_backward", _THREADS)


def variants() -> list[Shader]:
    return [_DROPOUT, _GATES, _GATES_BACKWARD]


def dropout(runtime: Runtime, x: GpuArray, probability: float, seed: int, layer: int) -> None:
    size, (_, B, F) = x.layout.size, x.shape
    params = pack(x.layout.offset, size, B, F, *mask_arguments(probability, seed, layer))
    runtime.launch(_DROPOUT, ceil_div(size, _THREADS), params, [x])


def lstm_gates(
    runtime: Runtime, preactivation: GpuArray, c_prev: GpuArray, h: GpuArray, c: GpuArray
) -> None:
    _launch_gates(runtime, _GATES, [preactivation, c_prev, h, c], c_prev.shape)


def lstm_gates_backward(
    runtime: Runtime,
    preactivation: GpuArray,
    c_prev: GpuArray,
    grad_h: GpuArray | None,
    grad_c: GpuArray | None,
    grad_preactivation: GpuArray,
    grad_c_prev: GpuArray,
) -> None:
    arrays = [preactivation, c_prev, grad_h, grad_c, grad_preactivation, grad_c_prev]
    given = int(grad_h is not None), int(grad_c is not None)
    _launch_gates(runtime, _GATES_BACKWARD, arrays, c_prev.shape, *given)


def _launch_gates(
    runtime: Runtime,
    shader: Shader,
    arrays: list[GpuArray | None],
    shape: tuple[int, ...],
    *flags: int,
) -> None:
    """`Params` is N, H, the flags, and a `View2` for each array."""
    N, H = shape
    fields = [N, H, *flags]
    for array in arrays:
        fields += (0, 0, 0) if array is None else (array.layout.offset, *array.layout.strides)
    runtime.launch(shader, ceil_div(N * H, _THREADS), pack(*fields), arrays)
