"""The LSTM. Its gates are in the order i, f, g, o, and h leaves before any projection."""

import math

from metalrnn.refimpl.golden.cell import Cell, Floats, jit, sigmoid


@jit
def step(u: Floats, v: Floats, h: Floats, c: Floats, h_new: Floats, c_new: Floats) -> None:
    N, H = c.shape
    for n in range(N):
        for j in range(H):
            i = sigmoid(u[n, j] + v[n, j])
            f = sigmoid(u[n, H + j] + v[n, H + j])
            g = math.tanh(u[n, 2 * H + j] + v[n, 2 * H + j])
            o = sigmoid(u[n, 3 * H + j] + v[n, 3 * H + j])
            c_new[n, j] = f * c[n, j] + i * g
            h_new[n, j] = o * math.tanh(c_new[n, j])


@jit
def step_backward(
    u: Floats,
    v: Floats,
    h: Floats,
    c: Floats,
    dh_new: Floats,
    dc_new: Floats,
    du: Floats,
    dv: Floats,
    dh: Floats,
    dc: Floats,
) -> None:
    N, H = c.shape
    for n in range(N):
        for j in range(H):
            i = sigmoid(u[n, j] + v[n, j])
            f = sigmoid(u[n, H + j] + v[n, H + j])
            g = math.tanh(u[n, 2 * H + j] + v[n, 2 * H + j])
            o = sigmoid(u[n, 3 * H + j] + v[n, 3 * H + j])
            tanh_c = math.tanh(f * c[n, j] + i * g)
            s = dc_new[n, j] + dh_new[n, j] * o * (1 - tanh_c * tanh_c)
            du[n, j] = dv[n, j] = s * g * i * (1 - i)
            du[n, H + j] = dv[n, H + j] = s * c[n, j] * f * (1 - f)
            du[n, 2 * H + j] = dv[n, 2 * H + j] = s * i * (1 - g * g)
            du[n, 3 * H + j] = dv[n, 3 * H + j] = dh_new[n, j] * tanh_c * o * (1 - o)
            dc[n, j] = s * f


LSTM = Cell(4, ("h", "c"), step, step_backward, may_project=True)
