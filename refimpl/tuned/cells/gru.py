"""The GRU cell, with torch's formula. Its local state is a copy of h."""

from metalrnn.refimpl.tuned.vector.activations import flushed, sigmoid, tanh
from metalrnn.refimpl.tuned.vector.cell import CellGradients, Equations, Vectors
from metalrnn.refimpl.tuned.vector.code import Vector


def _activate(from_x: Vectors, from_h: Vectors, local: Vectors) -> Vectors:
    (h_prev,) = local
    (x_r, x_z, x_n), (h_r, h_z, h_n) = from_x, from_h
    r, z = sigmoid(x_r + h_r), sigmoid(x_z + h_z)
    return [r, z, x_n + r * h_n, h_n, h_prev]


def _advance(saved: Vectors) -> tuple[Vector, Vectors]:
    _, z, before_n, _, h_prev = saved
    h = flushed((1 - z) * tanh(before_n) + z * h_prev)
    return h, [h]


def _differentiate(saved: Vectors, grad_h: Vector, grad_local: Vectors) -> CellGradients:
    r, z, before_n, h_n, h_prev = saved
    n = tanh(before_n)
    grad_h = grad_h + grad_local[0]
    grad_n = grad_h * (1 - z) * (1 - n * n)
    grad_r = grad_n * r * (1 - r) * h_n
    grad_z = grad_h * z * (1 - z) * (h_prev - n)
    return CellGradients([grad_r, grad_z, grad_n], [grad_r, grad_z, grad_n * r], [grad_h * z])


GRU = Equations(_activate, _advance, _differentiate)
