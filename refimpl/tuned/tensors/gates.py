"""The LSTM's gates alone, for custom cells: rows of (4H,) and (H,), all contiguous."""

import math
from typing import Any

from numpy.typing import NDArray

from metalrnn.refimpl.tuned.jit import helper, kernel


@helper
def activated(z: NDArray[Any], j: int, H: int) -> tuple[float, float, float, float]:
    """Unit j's gates i, f, g and o."""
    i = 1 / (1 + math.exp(-z[j]))
    f = 1 / (1 + math.exp(-z[H + j]))
    o = 1 / (1 + math.exp(-z[3 * H + j]))
    return i, f, math.tanh(z[2 * H + j]), o


@kernel
def lstm_gates(z: NDArray[Any], c_prev: NDArray[Any], h: NDArray[Any], c: NDArray[Any]) -> None:
    N, H = c_prev.shape
    for n in range(N):
        for j in range(H):
            i, f, g, o = activated(z[n], j, H)
            c[n, j] = f * c_prev[n, j] + i * g
            h[n, j] = o * math.tanh(c[n, j])


@kernel
def lstm_gates_backward(
    z: NDArray[Any],
    c_prev: NDArray[Any],
    grad_h: NDArray[Any],
    grad_c: NDArray[Any],
    grad_z: NDArray[Any],
    grad_c_prev: NDArray[Any],
) -> None:
    N, H = c_prev.shape
    for n in range(N):
        for j in range(H):
            i, f, g, o = activated(z[n], j, H)
            squashed = math.tanh(f * c_prev[n, j] + i * g)
            total = grad_c[n, j] + grad_h[n, j] * o * (1 - squashed * squashed)
            grad_z[n, j] = total * g * i * (1 - i)
            grad_z[n, H + j] = total * c_prev[n, j] * f * (1 - f)
            grad_z[n, 2 * H + j] = total * i * (1 - g * g)
            grad_z[n, 3 * H + j] = grad_h[n, j] * squashed * o * (1 - o)
            grad_c_prev[n, j] = total * f
