"""The code of one pass of a traced cell, as plain values that any device can translate.

It runs for one row of the batch at one step, on these arrays, each seen from that row and step:

    steps     what was computed for all steps before the loop
    fixed     what holds for the whole call
    ends      1 if the state that this step leaves is reset, else 0
    y         the outputs; the backward pass reads `grad_y`
    saved     what the forward pass keeps for the backward pass
    grads     the gradients of `steps` and of the products
    state     the state that enters the step, or backward its gradient; `next` is what leaves it
    work      the row's own memory, which starts as zeros

`work` holds two copies of the state, which steps take in turn as `state` and `next`. Then come the
totals, which are the gradients of `fixed` so far, and then all that one stage leaves to another.
"""

from typing import NamedTuple

ALIGNMENT = 16  # of each place in `work`, in floats: a whole vector on any CPU


class Instruction(NamedTuple):
    op: str  # an elementwise one; "literal"; "read"; or "sum" or "max", which read a reduction
    args: tuple[int, ...]  # earlier instructions of the same loop
    varies: bool  # along the loop. If not, it can be computed before it
    text: str = ""  # a literal's repr, or the array that is read
    offset: int = 0


class Write(NamedTuple):
    how: str  # "set" or "add" for each element; "sum" or "max" of them all, into one place
    value: int  # an instruction
    array: str
    offset: int


class Loop(NamedTuple):
    """Elementwise work on `length` neighbouring columns."""

    length: int
    instructions: tuple[Instruction, ...]
    writes: tuple[Write, ...]


class Product(NamedTuple):
    """work[out:] = array[left:] @ matrix, where the matrix is (depth, width) as it is used."""

    matrix: int
    transposed: bool
    array: str  # "state" or "work". Zeros fill the left side up to a multiple of 4
    left: int
    out: int
    depth: int
    width: int


class Phase(NamedTuple):
    """Stages, and then a round of products. Loops read nothing that their own stage writes."""

    stages: tuple[tuple[Loop, ...], ...]
    products: tuple[Product, ...]  # none in the last phase


class Pass(NamedTuple):
    phases: tuple[Phase, ...]
    state: int  # these three are widths
    totals: int
    work: int

    @property
    def state_pitch(self) -> int:
        """From one copy of the state to the other."""
        return aligned(self.state)

    @property
    def products(self) -> list[Product]:
        return [product for phase in self.phases for product in phase.products]

    @property
    def stages(self) -> list[tuple[Loop, ...]]:
        return [stage for phase in self.phases for stage in phase.stages]

    @property
    def multiply_adds(self) -> int:
        """In the products of one step of one row."""
        return sum(product.depth * product.width for product in self.products)

    @property
    def operations(self) -> int:
        """The elementwise ones, likewise."""
        return sum(loop.length * len(loop.instructions) for stage in self.stages for loop in stage)

    def reach(self, array: str) -> int:
        """How many of an array's first columns it takes to hold all that the pass reads there."""
        ends = [
            read.offset + (loop.length if read.varies else 1)
            for stage in self.stages
            for loop in stage
            for read in loop.instructions
            if read.op == "read" and read.text == array
        ]
        return max(ends, default=0)


def aligned(width: int) -> int:
    return -(-width // ALIGNMENT) * ALIGNMENT
