"""A recurrent cell as a value: all that the planners, the drivers and the shaders know of one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

MAX_SLOTS = 16  # a unit's slots must fit in the narrowest tile of the GPU's time loops


@dataclass(frozen=True, eq=False, repr=False)
class Cell:
    """One step of a layer, after its two products: W_ih x + b_ih, and W_hh h + b_hh.

    Attributes:
        name: Unique. It is part of its kernels' names.
        gates: The rows that each weight has for a hidden unit.
        states: h, and any others. Those lie side by side in one array, which is called c.
        saved: The values for each hidden unit that its vector code keeps for the backward pass.
        shader: Metal text that defines what shaders/cells/cell.h asks for.
        equations: Gives its `refimpl.tuned.vector.cell.Equations`. Calling it may import Numba.
        split_gates: How many of the last gates use the two products apart, and not as their sum.
        reads_h: Whether a unit reads its own h, beside the product. If so there is no projection.
    """

    name: str
    gates: int
    states: int
    saved: int
    shader: str
    equations: Callable[[], Any]
    split_gates: int = 0
    reads_h: bool = False

    def __post_init__(self) -> None:
        if self.slots > MAX_SLOTS:
            raise ValueError(
                f"a cell's gates and split gates must add up to at most {MAX_SLOTS}, "
                f"got {self.gates} and {self.split_gates}"
            )

    def __repr__(self) -> str:
        return f"<Cell {self.name}>"

    @property
    def c_states(self) -> int:
        return self.states - 1

    @property
    def slots(self) -> int:
        """The floats that a shader has for a unit's gates: a power of two."""
        return 1 << (self.gates + self.split_gates - 1).bit_length()

    @property
    def header(self) -> str:
        """The shader's text, after the sizes that it needs."""
        return f"#define MR_SLOTS {self.slots}\n#define MR_C_STATES {self.c_states}\n{self.shader}"
