"""One layer's call after its arguments have been checked, as every route takes it."""

from typing import NamedTuple, TypeAlias

import mlx.core as mx

from metalrnn.backend.cell import Cell

# A call's arrays by name. One that was not given has no entry. `batch` is any number of axes.
#
#   "x"                          (*batch, T, I)
#   "hidden", "cell"             (*batch, H); with two directions, (2, *batch, H)
#   "lengths", "resets"          (*batch) int32, and (*batch, T) bool
#   "Wx", "Wh", "b", "bhn"       as MLX's GRU has them; other cells lack "bhn"
#   the same and "_reverse"      the second direction's
#
# x and the states are float32, or else float64. The weights are floats of any width.
# The results are every h, (*batch, T, D * H), and then every c if the call asks for it.
Inputs: TypeAlias = dict[str, mx.array]

STATES = ("hidden", "cell")
BOUNDARIES = ("lengths", "resets")
BY_ROW = ("x", *STATES, *BOUNDARIES)  # the inputs that have the batch axes
WEIGHTS = ("Wx", "Wh", "b", "bhn")
SUFFIXES = ("", "_reverse")


class Call(NamedTuple):
    cell: Cell
    directions: int
    every_c: bool
    training: bool  # whether the forward pass keeps its activations. If not, a gradient redoes it

    @property
    def suffixes(self) -> tuple[str, ...]:
        return SUFFIXES[: self.directions]
