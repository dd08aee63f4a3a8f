"""The plain RNN: h' = tanh(u + v), or relu(u + v)."""

import math

from metalrnn.refimpl.golden.cell import Cell, Floats, jit


@jit
def tanh_step(u: Floats, v: Floats, h: Floats, h_new: Floats) -> None:
    N, H = h.shape
    for n in range(N):
        for j in range(H):
            h_new[n, j] = math.tanh(u[n, j] + v[n, j])


@jit
def tanh_step_backward(
    u: Floats, v: Floats, h: Floats, dh_new: Floats, du: Floats, dv: Floats, dh: Floats
) -> None:
    N, H = h.shape
    for n in range(N):
        for j in range(H):
            h_new = math.tanh(u[n, j] + v[n, j])
            du[n, j] = dv[n, j] = dh_new[n, j] * (1 - h_new * h_new)


@jit
def relu_step(u: Floats, v: Floats, h: Floats, h_new: Floats) -> None:
    N, H = h.shape
    for n in range(N):
        for j in range(H):
            a = u[n, j] + v[n, j]
            h_new[n, j] = 0 if a <= 0 else a  # a NaN fails the test, and so stays


@jit
def relu_step_backward(
    u: Floats, v: Floats, h: Floats, dh_new: Floats, du: Floats, dv: Floats, dh: Floats
) -> None:
    N, H = h.shape
    for n in range(N):
        for j in range(H):
            du[n, j] = dv[n, j] = 0 if u[n, j] + v[n, j] <= 0 else dh_new[n, j]


RNN_TANH = Cell(1, ("h",), tanh_step, tanh_step_backward)
RNN_RELU = Cell(1, ("h",), relu_step, relu_step_backward)
