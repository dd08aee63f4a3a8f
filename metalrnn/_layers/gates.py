"""The LSTM's gates alone, for custom cells."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from metalrnn import _placement
from metalrnn._layers.operands import (
    HostOperands,
    Operand,
    floats,
    operands_for,
    resident_device,
    shaped,
)
from metalrnn._tensor.dim import bound


def lstm_gates(
    preactivation: Operand, c_prev: Operand, *, device: str = "auto"
) -> tuple[Operand, Operand]:
    """One cell update: return `h, c` from (..., 4H) in the order i, f, g, o, and (..., H).

    Tensors are computed where they are. NumPy arrays go to `device`, and "auto" leaves them on the
    CPU. The results are float64 if an argument is and the device has it, and otherwise float32.
    """
    operands, given = _checked(device, preactivation=preactivation, c_prev=c_prev)
    return _run(operands, operands.device.lstm_gates, given, like=(given[1], given[1]))


def lstm_gates_backward(
    preactivation: Operand,
    c_prev: Operand,
    grad_h: Operand | None = None,
    grad_c: Operand | None = None,
    *,
    device: str = "auto",
) -> tuple[Operand, Operand]:
    """The gradients of `lstm_gates`' two arguments. An incoming one that is None is zero."""
    operands, given = _checked(
        device, preactivation=preactivation, c_prev=c_prev, grad_h=grad_h, grad_c=grad_c
    )
    return _run(operands, operands.device.lstm_gates_backward, given, like=(given[0], given[1]))


def _checked(device: str, **arguments: Any) -> tuple[HostOperands, list[Operand]]:
    given = {
        name: floats(name, value)
        for name, value in arguments.items()
        if value is not None or not name.startswith("grad")
    }
    shape = given["preactivation"].shape
    if not shape or not isinstance(shape[-1], int) or shape[-1] % 4:
        raise ValueError(f"preactivation must have shape (..., 4 * H); got {shape}")
    for name in list(given)[1:]:
        axes = "preactivation's with a quarter of its last axis"
        given[name] = shaped(name, given[name], (*shape[:-1], shape[-1] // 4), axes)

    dtype = np.dtype(np.float32)
    resident = resident_device(given)
    if resident is None:
        target = _placement.home("cpu" if device == "auto" else device, dtype)
    else:
        target = _placement.resident(device, dtype, resident)
    wide = any(value.dtype.itemsize > 4 for value in given.values())
    operands = operands_for(
        target,
        np.dtype(np.float64) if wide and np.dtype(np.float64) in target.dtypes else dtype,
        resident is not None,
    )
    return operands, [given.get(name) for name in arguments]


def _run(
    operands: HostOperands,
    kernel: Callable[..., None],
    inputs: list[Operand],
    like: tuple[Operand, Operand],
) -> tuple[Operand, Operand]:
    """Run a kernel over rows, into two results with the shapes of `like`."""
    rows = math.prod(map(bound, like[0].shape[:-1]))
    first, second = (operands.device.empty((rows, a.shape[-1]), operands.dtype) for a in like)
    if 0 not in first.shape:
        kernel(*map(operands.take_rows, inputs), first, second)
    return operands.give_reshaped(first, like[0].shape), operands.give_reshaped(
        second, like[1].shape
    )
