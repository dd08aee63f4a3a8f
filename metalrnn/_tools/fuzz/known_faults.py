"""Inputs on which other libraries have failed, as cases. `metalrnn doctor` runs them."""

from dataclasses import replace
from typing import Any

from metalrnn._tools.fuzz.case import Case, Gates, Recurrent, Statement, TensorProgram

_ALL = ("grad_y", "grad_h", "grad_c")
_TRAINED = Recurrent("lstm", 4, 2, 3, 5, mode="training", state=True, gradients=_ALL)


def _lstm(**changes: Any) -> Case:
    return (replace(_TRAINED, **changes),)


def _step(op: str, *inputs: int, **options: Any) -> Statement:
    return Statement(op, inputs, options)


def _program(*steps: Statement) -> Case:
    return (TensorProgram(steps=steps),)


def _rows(source: int, start: int, stop: int) -> Statement:
    return _step("index", source, key=((start, stop, 1),))


def _mask(seed: int) -> Statement:
    return _step("array", shape=(80,), dtype="bool", whole=(0, 79), seed=seed)


_79_OF_80 = (
    _mask(0),
    _step("nonzero", 0, axis=0),
    _step("array", shape=(80, 3)),
    _step("take", 2, 1, axis=0),
)

CASES: dict[str, Case] = {
    "batch_first output": _lstm(batch_first=True, input_size=64, hidden_size=128),
    "batch_first backward": _lstm(
        batch_first=True, steps=10, batch=64, input_size=128, hidden_size=32
    ),
    "bidirectional with dropout": _lstm(
        batch=1, input_size=5, num_layers=2, dropout=0.5, bidirectional=True, batch_first=True
    ),
    "batch_first gradients": _lstm(batch_first=True) + _lstm(batch_first=True, batch=4),
    "order of the layers' gradients": _lstm(num_layers=3, input_size=5),
    "each layer's initial state": _lstm(num_layers=3, bidirectional=True),
    "gradients of states and biases": _lstm() + _lstm(kind="gru", gradients=_ALL[:2]),
    "gradients left out": _lstm(gradients=_ALL[:1]) + _lstm(gradients=_ALL[1:]),
    "a slice that is unsqueezed": _program(
        _step("array", shape=(4,)),
        _rows(0, 0, 2),
        _rows(0, 2, 4),
        _step("expand_dims", 2, axis=1),
        _step("stack", 1, 2, axis=1),
    ),
    "a contiguous view with an offset": _program(
        _step("array", shape=(16,)),
        _step("as_strided", 0, shape=(1, 1, 1, 1), strides=(1, 1, 1, 1), offset=12),
        _step("permute_dims", 1, axes=(3, 2, 1, 0)),
        _step("copy", 2),
        _rows(0, 5, 9),
        _step("scalar", value=0.25),
        _step("lt", 4, 5),
        _step("assign", 4, 5),
    ),
    "a sum over nothing": _program(
        _step("array", shape=(0, 5)), _step("sum", 0), _step("sum", 0, axis=0)
    ),
    "uint8 through a view": _program(
        _step("array", shape=(8, 6), dtype="uint8", whole=(128, 255)),
        _step("index", 0, key=((1, None, 2), (None, None, -1))),
        _step("copy", 1),
    ),
    "a bounded size through sigmoid's backward": _program(
        *_79_OF_80,
        _step("array", shape=(3, 1)),
        _step("matmul", 3, 4),
        _step("sigmoid", 5),
        _step("array", shape=(80, 1), whole=(0, 1)),
        _step("take", 7, 1, axis=0),
        _step("binary_cross_entropy", 6, 8),
        _step("binary_cross_entropy_backward", 6, 8),
        _step("sigmoid_backward", 10, 6),
    ),
    "bounded sizes that print alike": _program(
        *_79_OF_80,
        _step("array", shape=(1, 3)),
        _step("add", 3, 4),
        _step("permute_dims", 5, axes=(1, 0)),
        _mask(3),
        _step("nonzero", 7, axis=0),
        _step("add", 1, 8),
    ),
    "dropout's gradient and fresh masks": _lstm(num_layers=2, dropout=0.5, hidden_size=8),
    "no dropout after training": _lstm(num_layers=2, dropout=0.25)
    + _lstm(num_layers=2, dropout=0.25, mode="inference", gradients=()),
    "tanh of large values": (
        *_lstm(scales={"biases": 120.0, "c0": 120.0}),
        Gates(shape=(3, 8), gradients=_ALL[1:], scales={"preactivation": 120.0, "c_prev": 120.0}),
    ),
    "a saturated gate is exactly zero": _lstm(outliers={"x": (7, 1e20)})
    + _lstm(outliers={"x": (7, 9.97e36)}),
    "tiny gradients": _lstm(gradient_exponent=-40),
    "a NaN stays in its row": _lstm(nan_at=(1, 0), lengths=(4, 2), nan_padding=True),
}
