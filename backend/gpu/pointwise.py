"""The shaders that take one thread an element of a layer: dropout and the LSTM's gates."""

from metalrnn import shaders
from metalrnn.backend.arrays import View
from metalrnn.backend.cells import LSTM
from metalrnn.backend.dropout import threshold_and_scale
from metalrnn.backend.gpu.commands import add
from metalrnn.backend.gpu.dispatch import single
from metalrnn.backend.gpu.runtime import Runtime, ceil_div, pack
from metalrnn.backend.program import Builder
from metalrnn.shaders import Shader

_THREADS = 128
_DROPOUT = shaders.variant("dropout", _THREADS)
_GATES = shaders.variant("lstm_gates", _THREADS, LSTM.header)
_GATES_BACKWARD = shaders.variant("lstm_gates_backward", _THREADS, LSTM.header)


def variants() -> list[Shader]:
    return [_DROPOUT, _GATES, _GATES_BACKWARD]


def dropout(
    builder: Builder, x: View, probability: float, seed: View, layer: int, steps: range
) -> None:
    _, B, F = x.shape
    params = pack(x.layout.offset, B, F, steps.start * B * F, steps.stop * B * F)
    params += pack(2 * seed.layout.offset, layer, *threshold_and_scale(probability))
    add(builder, single(_DROPOUT, ceil_div(len(steps) * B * F, _THREADS), params), [x, seed], [x])


def lstm_gates(runtime: Runtime, preactivation: View, c_prev: View, h: View, c: View) -> None:
    _launch_gates(runtime, _GATES, [preactivation, c_prev, h, c], c_prev.shape)


def lstm_gates_backward(
    runtime: Runtime,
    preactivation: View,
    c_prev: View,
    grad_h: View | None,
    grad_c: View | None,
    grad_preactivation: View,
    grad_c_prev: View,
) -> None:
    arrays = [preactivation, c_prev, grad_h, grad_c, grad_preactivation, grad_c_prev]
    given = int(grad_h is not None), int(grad_c is not None)
    _launch_gates(runtime, _GATES_BACKWARD, arrays, c_prev.shape, *given)


def _launch_gates(
    runtime: Runtime,
    shader: Shader,
    arrays: list[View | None],
    shape: tuple[int, ...],
    *flags: int,
) -> None:
    """`Params` is N, H, the flags, and a `View2` for each array."""
    N, H = shape
    fields = [N, H, *flags]
    for array in arrays:
        fields += (0, 0, 0) if array is None else (array.layout.offset, *array.layout.strides)
    runtime.launch(shader, ceil_div(N * H, _THREADS), pack(*fields), arrays)
