"""The GRU, with `torch.nn.GRU`'s formula. Its gates are in the order r, z, n."""

import math

from metalrnn.refimpl.golden.cell import Cell, Floats, jit, sigmoid


@jit
def step(u: Floats, v: Floats, h: Floats, h_new: Floats) -> None:
    N, H = h.shape
    for b in range(N):
        for j in range(H):
            r = sigmoid(u[b, j] + v[b, j])
            z = sigmoid(u[b, H + j] + v[b, H + j])
            n = math.tanh(u[b, 2 * H + j] + r * v[b, 2 * H + j])
            h_new[b, j] = (1 - z) * n + z * h[b, j]


@jit
def step_backward(
    u: Floats, v: Floats, h: Floats, dh_new: Floats, du: Floats, dv: Floats, dh: Floats
) -> None:
    N, H = h.shape
    for b in range(N):
        for j in range(H):
            r = sigmoid(u[b, j] + v[b, j])
            z = sigmoid(u[b, H + j] + v[b, H + j])
            n = math.tanh(u[b, 2 * H + j] + r * v[b, 2 * H + j])
            du_n = dh_new[b, j] * (1 - z) * (1 - n * n)
            du[b, j] = dv[b, j] = du_n * v[b, 2 * H + j] * r * (1 - r)
            du[b, H + j] = dv[b, H + j] = dh_new[b, j] * (h[b, j] - n) * z * (1 - z)
            du[b, 2 * H + j], dv[b, 2 * H + j] = du_n, du_n * r
            dh[b, j] = dh_new[b, j] * z


GRU = Cell(3, ("h",), step, step_backward)
