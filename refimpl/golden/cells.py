"""The golden reference's cells: one step of one row, written as the equations are.

A step reads x and the entering state (h, c), and returns the leaving state. Its backward takes the
leaving state's gradient (dh, dc), adds to the weights' gradients `dw`, and returns the gradients of
x and of the entering state. `w` and `dw` are (W_ih, W_hh, b_ih, b_hh, W_hr).
Without a projection W_hr has no rows, and a GRU's c has no elements.
"""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from metalrnn.refimpl.tuned.jit import helper, kernel

Floats: TypeAlias = NDArray[Any]
Parameters: TypeAlias = tuple[Floats, Floats, Floats, Floats, Floats]


@helper
def sigmoid(x: float) -> float:
    one = type(x)(1)  # a bare 1.0 would lift a float32 run to float64
    return one / (one + math.exp(-x))


@helper
def add_product(y: Floats, W: Floats, x: Floats) -> None:
    """y += W x"""
    for r in range(W.shape[0]):
        total = y[r]
        for k in range(W.shape[1]):
            total += W[r, k] * x[k]
        y[r] = total


@helper
def add_product_backward(dy: Floats, W: Floats, x: Floats, dW: Floats, dx: Floats) -> None:
    """dW += dy x^T and dx += W^T dy"""
    for r in range(W.shape[0]):
        for k in range(W.shape[1]):
            dW[r, k] += dy[r] * x[k]
            dx[k] += W[r, k] * dy[r]


@helper
def add(y: Floats, x: Floats) -> None:
    for k in range(len(y)):
        y[k] += x[k]


@helper
def zeros_like(x: Floats) -> Floats:
    return np.zeros(len(x), x.dtype)


@kernel
def gates(z: Floats, c: Floats) -> tuple[Floats, Floats]:
    H = len(c)
    h_new, c_new = zeros_like(c), zeros_like(c)
    for j in range(H):
        i, f, o = sigmoid(z[j]), sigmoid(z[H + j]), sigmoid(z[3 * H + j])
        g = math.tanh(z[2 * H + j])
        c_new[j] = f * c[j] + i * g
        h_new[j] = o * math.tanh(c_new[j])
    return h_new, c_new


@kernel
def gates_backward(z: Floats, c: Floats, dh: Floats, dc: Floats) -> tuple[Floats, Floats]:
    H = len(c)
    dz, dc_old = zeros_like(z), zeros_like(c)
    for j in range(H):
        i, f, o = sigmoid(z[j]), sigmoid(z[H + j]), sigmoid(z[3 * H + j])
        g = math.tanh(z[2 * H + j])
        tanh_c = math.tanh(f * c[j] + i * g)
        dc_new = dc[j] + dh[j] * o * (1 - tanh_c * tanh_c)
        dz[j] = dc_new * g * i * (1 - i)
        dz[H + j] = dc_new * c[j] * f * (1 - f)
        dz[2 * H + j] = dc_new * i * (1 - g * g)
        dz[3 * H + j] = dh[j] * tanh_c * o * (1 - o)
        dc_old[j] = dc_new * f
    return dz, dc_old


@helper
def affine(w: Parameters, x: Floats, h: Floats) -> tuple[Floats, Floats]:
    """W_ih x + b_ih and W_hh h + b_hh"""
    W_ih, W_hh, b_ih, b_hh, _ = w
    zx, zh = b_ih.copy(), b_hh.copy()
    add_product(zx, W_ih, x)
    add_product(zh, W_hh, h)
    return zx, zh


@helper
def affine_backward(
    w: Parameters, dw: Parameters, x: Floats, h: Floats, dzx: Floats, dzh: Floats
) -> tuple[Floats, Floats]:
    dx, dh = zeros_like(x), zeros_like(h)
    add_product_backward(dzx, w[0], x, dw[0], dx)
    add_product_backward(dzh, w[1], h, dw[1], dh)
    add(dw[2], dzx)
    add(dw[3], dzh)
    return dx, dh


@helper
def lstm_step(w: Parameters, x: Floats, h: Floats, c: Floats) -> tuple[Floats, Floats]:
    z, zh = affine(w, x, h)
    add(z, zh)
    m, c_new = gates(z, c)
    if len(w[4]) == 0:
        return m, c_new
    h_new = zeros_like(h)
    add_product(h_new, w[4], m)
    return h_new, c_new


@helper
def lstm_step_backward(
    w: Parameters, dw: Parameters, x: Floats, h: Floats, c: Floats, dh: Floats, dc: Floats
) -> tuple[Floats, Floats, Floats]:
    z, zh = affine(w, x, h)
    add(z, zh)
    dm = dh
    if len(w[4]) > 0:
        dm = zeros_like(c)
        add_product_backward(dh, w[4], gates(z, c)[0], dw[4], dm)
    dz, dc_old = gates_backward(z, c, dm, dc)
    dx, dh_old = affine_backward(w, dw, x, h, dz, dz)
    return dx, dh_old, dc_old


@helper
def gru_step(w: Parameters, x: Floats, h: Floats, c: Floats) -> tuple[Floats, Floats]:
    H = len(h)
    zx, zh = affine(w, x, h)
    h_new = zeros_like(h)
    for j in range(H):
        r, z = sigmoid(zx[j] + zh[j]), sigmoid(zx[H + j] + zh[H + j])
        n = math.tanh(zx[2 * H + j] + r * zh[2 * H + j])
        h_new[j] = (1 - z) * n + z * h[j]
    return h_new, c


@helper
def gru_step_backward(
    w: Parameters, dw: Parameters, x: Floats, h: Floats, c: Floats, dh: Floats, dc: Floats
) -> tuple[Floats, Floats, Floats]:
    H = len(h)
    zx, zh = affine(w, x, h)
    dzx, dzh, dh_direct = zeros_like(zx), zeros_like(zh), zeros_like(h)
    for j in range(H):
        r, z = sigmoid(zx[j] + zh[j]), sigmoid(zx[H + j] + zh[H + j])
        n = math.tanh(zx[2 * H + j] + r * zh[2 * H + j])
        dzx[2 * H + j] = dh[j] * (1 - z) * (1 - n * n)
        dzh[2 * H + j] = dzx[2 * H + j] * r
        dzx[j] = dzh[j] = dzx[2 * H + j] * zh[2 * H + j] * r * (1 - r)
        dzx[H + j] = dzh[H + j] = dh[j] * (h[j] - n) * z * (1 - z)
        dh_direct[j] = dh[j] * z
    dx, dh_old = affine_backward(w, dw, x, h, dzx, dzh)
    add(dh_old, dh_direct)
    return dx, dh_old, dc
