"""Runs a tensor program on the target and in NumPy, a step at a time."""

import functools
from typing import Any

import numpy as np

import metalrnn as mr
from metalrnn._tools.fuzz import compare
from metalrnn._tools.fuzz.arrays import Array
from metalrnn._tools.fuzz.case import Statement, TensorProgram
from metalrnn._tools.fuzz.compare import Wrong
from metalrnn._tools.fuzz.model import Interpreter, Value
from metalrnn._tools.fuzz.operations import OPERATIONS
from metalrnn._tools.fuzz.shapes import Bounded, Refusal
from metalrnn.backend.accuracy import TOLERANCE

_TOLERANCE = TOLERANCE | {np.dtype(np.float16): 2e-3}

MISSING_CHECK = "a missing check"  # its claim is the name of the exception


class _Placed:
    """metalrnn's namespace, with new tensors on one device."""

    def __init__(self, device: str) -> None:
        self.asarray = functools.partial(mr.asarray, device=device)
        self.full = functools.partial(mr.full, device=device)

    def __getattr__(self, name: str) -> Any:
        return getattr(mr, name)


def check_program(device: str, program: TensorProgram) -> None:
    xp, interpreter = _Placed(device), Interpreter()
    tensors: list[Any] = []
    for number, step in enumerate(program.steps):
        operation = OPERATIONS[step.op]
        run = functools.partial(
            operation.call, xp, *(tensors[n] for n in step.inputs), **step.options
        )
        try:
            want = interpreter.run(step)
        except Refusal as refusal:
            _check_refused(f"t{number}", run, refusal.expected, tensors[step.inputs[0]])
            return _check_unchanged(tensors, interpreter)
        tensors.append(run())
        if operation.effect == "write":
            written = step.inputs[0]
            value = interpreter.values[written]._replace(slack=want.slack)
            value.data[...] = _checked(f"t{written}", tensors[written], value, step)
            _check_unchanged(tensors, interpreter)
        elif step.op != "scalar":
            got = _checked(f"t{number}", tensors[number], want, step)
            if operation.effect == "new":
                # The model goes on from the target's rounding, so that errors do not add up.
                interpreter.values[number] = Value(np.array(got, order="C"), want.shape)


def _checked(name: str, tensor: Any, want: Value, step: Statement) -> Array:
    """The tensor's values, if they are right."""
    sizes = [str(size) for size in want.shape]
    if [str(size) for size in tensor.shape] != sizes:
        is_lost = any(isinstance(size, Bounded) for size in want.shape)
        detail = f"{step.op} gave shape {tensor.shape}, wanted ({', '.join(sizes)})"
        claim = f"[str(size) for size in {{raw}}.shape] == {sizes}"
        raise Wrong(name, detail, claim, "a bounded size was lost" if is_lost else "")
    got = np.asarray(tensor)
    # Where NumPy turns to float64, a GPU cannot.
    if got.dtype != want.data.dtype and not (
        got.dtype == "float32" and want.data.dtype == "float64"
    ):
        detail = f"{step.op} gave {got.dtype}, wanted {want.data.dtype}"
        raise Wrong(name, detail, f"{{got}}.dtype == '{want.data.dtype}'")

    wanted = want.data.astype(got.dtype)
    if np.any(want.slack) and got.shape == wanted.shape:
        excused = np.isinf(want.slack) | (
            np.abs(np.subtract(got, wanted, dtype=float)) <= want.slack
        )
        wanted = np.where(excused & (np.asarray(want.slack) > 0), got, wanted)
    if OPERATIONS[step.op].rounds and got.dtype.kind == "f":
        compare.require_close(name, got, wanted, _TOLERANCE[got.dtype])
    else:
        compare.require_equal(name, got, wanted)
    return got


def _check_unchanged(tensors: list[Any], interpreter: Interpreter) -> None:
    """After a write: its views must see it, and nothing else may."""
    for number, (tensor, value) in enumerate(zip(tensors, interpreter.values, strict=True)):
        if isinstance(value.data, np.ndarray):
            compare.require_equal(f"t{number}", np.asarray(tensor), value.data)


def _check_refused(name: str, run: Any, expected: type[Exception], operand: Any) -> None:
    """The error may wait for the next read."""
    try:
        run()
        np.asarray(operand)
    except expected:
        return
    detail = f"it was computed, where {expected.__name__} was wanted"
    raise Wrong(name, detail, expected.__name__, MISSING_CHECK)
