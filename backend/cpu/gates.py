"""`lstm_gates` and its backward on the CPU."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from metalrnn.backend import events
from metalrnn.refimpl.tuned.tensors import gates

KERNELS = ("lstm_gates", "lstm_gates_backward")


def forward(
    preactivation: NDArray[Any], c_prev: NDArray[Any], h: NDArray[Any], c: NDArray[Any]
) -> None:
    gates.lstm_gates(_plain(preactivation), _plain(c_prev), h, c)
    events.launched("cpu", "lstm_gates")


def backward(
    preactivation: NDArray[Any],
    c_prev: NDArray[Any],
    grad_h: NDArray[Any] | None,
    grad_c: NDArray[Any] | None,
    grad_preactivation: NDArray[Any],
    grad_c_prev: NDArray[Any],
) -> None:
    incoming = [np.zeros_like(grad_c_prev) if grad is None else grad for grad in (grad_h, grad_c)]
    z, c, dh, dc = map(_plain, (preactivation, c_prev, *incoming))
    gates.lstm_gates_backward(z, c, dh, dc, grad_preactivation, grad_c_prev)
    events.launched("cpu", "lstm_gates_backward")


def _plain(array: NDArray[Any]) -> NDArray[Any]:
    """Contiguous and read-only, so that Numba compiles one signature a type."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view
