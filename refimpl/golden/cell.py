"""What a cell of the golden reference is, and what the cells' files share."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numba
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])


class Cell(NamedTuple):
    """The element-wise part of one time step, for N rows.

    Both passes start from u = W_ih x + b_ih and v = W_hh h + b_hh, each (N, gates * H), and from
    the entering states, each (N, H). They write to their last arguments, which arrive zeroed:

        step(u, v, *state, *new_state)
        step_backward(u, v, *state, *d_new_state, du, dv, *d_state)

    `d_state` gets only what the step's own use of the state gives, not the part through v.
    """

    gates: int
    states: tuple[str, ...]  # their names; the first is the output
    step: Callable[..., None]
    step_backward: Callable[..., None]
    may_project: bool = False  # whether W_hr may narrow h, which the step must then not read


def jit(function: Function) -> Function:
    return cast(Function, numba.njit(nogil=True, error_model="numpy")(function))


@jit
def sigmoid(x: float) -> float:
    one = type(x)(1)  # a bare 1.0 would lift a float32 run to float64
    return one / (one + math.exp(-x))
