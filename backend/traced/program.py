"""Plans a call of a traced cell, once for all devices.

Mode          Takes                                  Gives
"inference"   the first five of `ScanArrays`,        y and the final state
              two absent ones, and the matrices
"training"    the same                               y, the final state and `saved`
"backward"    all seven, and the matrices            `grads`, and the initial state's gradient
                                                     beside the totals
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from metalrnn.backend.arrays import DType, View
from metalrnn.backend.layout import Layout
from metalrnn.backend.program import Builder, Mode, Program
from metalrnn.backend.protocol import Device, Scan, ScanArrays
from metalrnn.backend.traced.cell import TracedCell

_ARRAYS = len(ScanArrays._fields)


class ScanSpec(NamedTuple):
    """It takes a `NetworkSpec`'s place in a signature."""

    cell: TracedCell
    reverse: bool
    dtype: DType


def plan(device: Device, spec: ScanSpec, mode: Mode, layouts: Sequence[Any]) -> Program:
    cell, dtype, is_backward = spec.cell, spec.dtype, mode == "backward"
    inputs = [
        layout and View(number, np.dtype(np.int32) if number == 0 else dtype, Layout(*layout))
        for number, layout in enumerate(layouts)
    ]
    builder, given = Builder(inputs), ScanArrays(*inputs[:_ARRAYS])
    assert given.ends
    code, (T, B, _) = cell.code(is_backward), given.ends.shape
    device.check_array((T, B, max(cell.y, cell.saved, cell.grads)), dtype, "what the loop writes")
    result = builder.output((T, B, cell.grads if is_backward else cell.y), dtype)
    outputs = [result, builder.output((B, code.state + code.totals), dtype)]
    if mode == "training":
        outputs.append(builder.output((T, B, cell.saved), dtype))
        given = given._replace(saved=outputs[-1])
    runs_back = spec.reverse != is_backward
    matrices = [matrix for matrix in inputs[_ARRAYS:] if matrix]
    scan = Scan(cell, is_backward, runs_back, given, matrices, outputs[0], outputs[1])
    device.planner.scan(builder, scan)
    executable = device.planner.executable(builder, outputs)
    commands = tuple(builder.commands)
    return Program(tuple(builder.sizes), tuple(outputs), commands, builder.settings, executable)
