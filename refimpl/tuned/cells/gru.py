"""The GRU cell, with torch's formula. Its memory is a copy of h."""

from collections.abc import Sequence

from metalrnn.refimpl.tuned.vector.activations import flushed, sigmoid, tanh
from metalrnn.refimpl.tuned.vector.cell import Cell, CellGradients
from metalrnn.refimpl.tuned.vector.code import Vector


def _activate(from_x: Sequence[Vector], from_h: Sequence[Vector], h_prev: Vector) -> list[Vector]:
    (x_r, x_z, x_n), (h_r, h_z, h_n) = from_x, from_h
    r, z = sigmoid(x_r + h_r), sigmoid(x_z + h_z)
    return [r, z, x_n + r * h_n, h_n, h_prev]


def _advance(saved: Sequence[Vector]) -> tuple[Vector, Vector]:
    _, z, before_n, _, h_prev = saved
    h = flushed((1 - z) * tanh(before_n) + z * h_prev)
    return h, h


def _differentiate(saved: Sequence[Vector], grad_h: Vector, grad_memory: Vector) -> CellGradients:
    r, z, before_n, h_n, h_prev = saved
    n = tanh(before_n)
    grad_h = grad_h + grad_memory
    grad_n = grad_h * (1 - z) * (1 - n * n)
    grad_r = grad_n * r * (1 - r) * h_n
    grad_z = grad_h * z * (1 - z) * (h_prev - n)
    return CellGradients([grad_r, grad_z, grad_n], [grad_r, grad_z, grad_n * r], grad_h * z)


GRU = Cell(3, _activate, _advance, _differentiate)
