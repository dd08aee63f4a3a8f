"""Why a cell cannot be fused, where in the user's code, and what to do instead."""

import inspect
import linecache
import os
from typing import Any, NamedTuple

import torch

from metalrnn.torch import _internals

_LIBRARY_CODE = tuple(
    os.path.dirname(module.__file__ or "") + os.sep for module in (torch, _internals)
)

MIXES_ROWS = (
    "it mixes the rows of the batch, and each row must run by itself. Keep the batch on an axis of "
    "its own, or apply the operation to the whole sequence before or after the layer"
)
READS_DATA = (
    "it reads a tensor's values into Python, or gives a shape that depends on them, so the traced "
    "step would hold for these values only. Use torch.where in place of a branch or a mask"
)
IS_RANDOM = (
    "it draws random numbers. Draw them outside the cell: pass a mask for each step as one more "
    "tensor of x, or one mask for all steps as a constant"
)
CHANGES_INPUT = (
    "it changes a buffer, a parameter or an argument in place. Return what changes as a part of "
    "the state, and use operations that make a new tensor"
)
CHANGES_UNSEEN = (
    "it changes a tensor in place without autograd seeing it. Use operations that make a new tensor"
)
CHANGES_ATTRIBUTE = (
    "it changes a buffer or an attribute of a module, and its Python does not run in every step. "
    "Return what changes as a part of the state"
)
HOOK = (
    "it would not run in every step. Remove it: put its work in the cell, use a custom "
    "autograd.Function for a gradient, or torch.nn.utils.parametrize for a weight"
)
FOREIGN = (
    "it uses a tensor that is not an argument, a parameter or a buffer, and a change to that could "
    "go unseen. Pass the tensor as a constant, as in layer(x, state, tensor), or make it a buffer"
)
UNKNOWN = (
    "no kernel can do that to a value that depends on the state. Write it with the operations that "
    "docs/cells.md lists, or apply it outside the loop"
)


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.number).strip()
        return f'File "{self.file}", line {self.number}' + (f"\n    {text}" if text else "")


def users_line() -> Line:
    """The innermost line that is running, outside torch and this package."""
    frame = inspect.currentframe()
    assert frame
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARY_CODE):
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno)


def first_line(function: Any) -> Line:
    """Where a function, or a module's `forward`, is defined."""
    code = getattr(getattr(function, "forward", function), "__code__", None)
    return Line(code.co_filename, code.co_firstlineno) if code else users_line()


def refusal(what: str, why: str, line: Line | None = None) -> NotImplementedError:
    return NotImplementedError(f"Scan cannot fuse {what}: {why}.\n  {line or users_line()}")
