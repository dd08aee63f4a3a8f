"""The LSTM cell. Its local state is c."""

from metalrnn.refimpl.tuned.vector.activations import flushed, sigmoid, tanh
from metalrnn.refimpl.tuned.vector.cell import CellGradients, Equations, Vectors
from metalrnn.refimpl.tuned.vector.code import Vector


def _activate(from_x: Vectors, from_h: Vectors, local: Vectors) -> Vectors:
    (c_prev,) = local
    i, f, g, o = (a + b for a, b in zip(from_x, from_h, strict=True))
    return [sigmoid(i), sigmoid(f), tanh(g), sigmoid(o), c_prev]


def _advance(saved: Vectors) -> tuple[Vector, Vectors]:
    i, f, g, o, c_prev = saved
    c = f * c_prev + i * g
    return o * tanh(c), [flushed(c)]


def _differentiate(saved: Vectors, grad_h: Vector, grad_local: Vectors) -> CellGradients:
    i, f, g, o, c_prev = saved
    tanh_c = tanh(f * c_prev + i * g)
    grad_c = grad_local[0] + grad_h * o * (1 - tanh_c * tanh_c)
    gates = [
        grad_c * i * (1 - i) * g,
        grad_c * f * (1 - f) * c_prev,
        grad_c * i * (1 - g * g),
        grad_h * o * (1 - o) * tanh_c,
    ]
    return CellGradients(gates, [], [grad_c * f])


LSTM = Equations(_activate, _advance, _differentiate)
