"""The plain RNN cell, with tanh or ReLU. It has no local state, and saves the new h."""

from metalrnn.refimpl.tuned.vector.activations import flushed, tanh
from metalrnn.refimpl.tuned.vector.cell import CellGradients, Equations, Vectors
from metalrnn.refimpl.tuned.vector.code import Vector


def _activate_tanh(from_x: Vectors, from_h: Vectors, local: Vectors) -> Vectors:
    return [tanh(from_x[0] + from_h[0])]


def _activate_relu(from_x: Vectors, from_h: Vectors, local: Vectors) -> Vectors:
    a = from_x[0] + from_h[0]
    return [a.replaced(a.compare("<", 0), 0)]


def _advance(saved: Vectors) -> tuple[Vector, Vectors]:
    return flushed(saved[0]), []


def _differentiate_tanh(saved: Vectors, grad_h: Vector, grad_local: Vectors) -> CellGradients:
    (h,) = saved
    return CellGradients([grad_h * (1 - h * h)], [], [])


def _differentiate_relu(saved: Vectors, grad_h: Vector, grad_local: Vectors) -> CellGradients:
    (h,) = saved
    return CellGradients([grad_h.replaced(h.compare("<=", 0), 0)], [], [])


TANH = Equations(_activate_tanh, _advance, _differentiate_tanh)
RELU = Equations(_activate_relu, _advance, _differentiate_relu)
