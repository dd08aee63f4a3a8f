"""The LSTM cell. Its memory is c."""

from collections.abc import Sequence

from metalrnn.refimpl.tuned.vector.activations import flushed, sigmoid, tanh
from metalrnn.refimpl.tuned.vector.cell import Cell, CellGradients
from metalrnn.refimpl.tuned.vector.code import Vector


def _activate(from_x: Sequence[Vector], from_h: Sequence[Vector], c_prev: Vector) -> list[Vector]:
    i, f, g, o = (a + b for a, b in zip(from_x, from_h, strict=True))
    return [sigmoid(i), sigmoid(f), tanh(g), sigmoid(o), c_prev]


def _advance(saved: Sequence[Vector]) -> tuple[Vector, Vector]:
    i, f, g, o, c_prev = saved
    c = f * c_prev + i * g
    return o * tanh(c), flushed(c)


def _differentiate(saved: Sequence[Vector], grad_h: Vector, grad_c: Vector) -> CellGradients:
    i, f, g, o, c_prev = saved
    tanh_c = tanh(f * c_prev + i * g)
    grad_c = grad_c + grad_h * o * (1 - tanh_c * tanh_c)
    gates = [
        grad_c * i * (1 - i) * g,
        grad_c * f * (1 - f) * c_prev,
        grad_c * i * (1 - g * g),
        grad_h * o * (1 - o) * tanh_c,
    ]
    return CellGradients(gates, [], grad_c * f)


LSTM = Cell(4, _activate, _advance, _differentiate)
