"""The built-in cells."""

import importlib
from collections.abc import Callable
from typing import Any

from metalrnn.backend.cell import Cell


def _equations(module: str, name: str) -> Callable[[], Any]:
    """Imported when first needed, since `import metalrnn` does not load Numba."""
    return lambda: getattr(importlib.import_module(f"metalrnn.refimpl.tuned.cells.{module}"), name)


LSTM = Cell(
    "lstm",
    gates=4,
    states=2,
    saved=5,
    shader='#include "cells/lstm.h"',
    equations=_equations("lstm", "LSTM"),
)
GRU = Cell(
    "gru",
    gates=3,
    states=1,
    saved=5,
    shader='#include "cells/gru.h"',
    equations=_equations("gru", "GRU"),
    split_gates=1,
    reads_h=True,
)
RNN_TANH = Cell(
    "rnn_tanh",
    gates=1,
    states=1,
    saved=1,
    shader='#include "cells/rnn.h"',
    equations=_equations("rnn", "TANH"),
)
RNN_RELU = Cell(
    "rnn_relu",
    gates=1,
    states=1,
    saved=1,
    shader='#define MR_RELU\n#include "cells/rnn.h"',
    equations=_equations("rnn", "RELU"),
)

BY_NAME = {cell.name: cell for cell in (LSTM, GRU, RNN_TANH, RNN_RELU)}
RNN_BY_NONLINEARITY = {"tanh": RNN_TANH, "relu": RNN_RELU}
