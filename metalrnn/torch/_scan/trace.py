"""From one run of a cell to all that later calls need: what to hoist, and the loop's code."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from metalrnn.backend.traced.cell import Gradients, Step, TracedCell, build
from metalrnn.backend.traced.graph import TooLarge
from metalrnn.torch._equations import inside_a_cell
from metalrnn.torch._scan import side_effects
from metalrnn.torch._scan.hoisting import Replay
from metalrnn.torch._scan.lowering import Lowering
from metalrnn.torch._scan.recorder import Recorder
from metalrnn.torch._scan.refusals import Line, first_line, refusal
from metalrnn.torch._scan.rows import Operand
from metalrnn.torch._scan.survey import Survey
from metalrnn.torch._scan.values import Level, Value, leaves, replaced


class Tensors(NamedTuple):
    """A call's tensors, or what stands for each. x is time-major."""

    x: list[Any]
    state: list[Any]
    constants: list[Any]
    parameters: list[Any]  # and buffers

    def flat(self) -> list[Any]:
        return [item for group in self for item in group]


class Forms(NamedTuple):
    """The user's functions and arguments. The arguments give the tuples that tensors go into."""

    cell: Callable[..., Any]
    output: Callable[..., Any] | None
    x: Any
    state: Any
    constants: Sequence[Any]

    def survey(self) -> Survey:
        return Survey(self.cell, self.output, replaced(self.constants, Tensor, lambda _: ...))

    def step(self, x: list[Tensor], state: Any, constants: list[Tensor]) -> tuple[Any, Any]:
        """One step of the loop that `Scan` stands for: its output, and the new state."""
        with inside_a_cell():
            new = self.cell(nested(self.x, x), state, *nested(self.constants, constants))
        _check_new_state(new, state)
        return self.output(new) if self.output else next(leaves(new, Tensor)), new


@dataclass(eq=False)
class Trace:
    inputs: Tensors  # of values
    y: Any  # the output's tuples, with a value for each tensor
    state: Any  # likewise
    hoisted: Replay
    steps: list[Operand]
    fixed: list[Operand]
    matrices: list[list[Value]]  # for each product
    cell: TracedCell
    gradients: Gradients | None
    dtype: torch.dtype  # of the loop
    zero: Tensor


def nested(form: Any, tensors: Sequence[Any], kind: type = Tensor) -> Any:
    """The tensors, in the same tuples as the leaves of `form`."""
    remaining = iter(tensors)
    return replaced(form, kind, lambda _: next(remaining))


def loop_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def trace(forms: Forms, tensors: Tensors, training: bool) -> Trace:
    """`tensors.x` has at least one step and one row."""
    line = first_line(forms.cell)
    try:
        return _trace(forms, tensors, training, line)
    except TooLarge as problem:
        why = f"{problem}. Make the step smaller, or split it over several layers"
        raise refusal("a cell this large", why, line) from None


def _trace(forms: Forms, tensors: Tensors, training: bool, line: Line) -> Trace:
    inputs, y, state = record(forms, tensors, training)
    first = tensors.state[0]
    lowering = Lowering(len(first), first.device, first.dtype)
    for value in inputs.state:
        lowering.add_state(value)
    new_state, outputs = ([lowering.result(v, line) for v in leaves(n, Value)] for n in (state, y))
    steps, fixed = lowering.operands[Level.STEP], lowering.operands[Level.FIXED]
    step = Step(lowering.state, steps.values(), fixed.values(), new_state, outputs)
    cell, gradients = build(lowering.graph, step, training)
    matrices = [[matrix.handle for matrix in own] for own in lowering.graph.matrices]
    hoisted = Replay([*(operand.value for operand in steps | fixed), *leaves(matrices, Value)])
    zero = first.new_zeros((), dtype=loop_dtype(first.dtype))
    operands = list(steps), list(fixed), matrices
    return Trace(inputs, y, state, hoisted, *operands, cell, gradients, zero.dtype, zero)


def record(forms: Forms, given: Tensors, training: bool) -> tuple[Tensors, Any, Any]:
    """The values of the inputs, of the output and of the new state."""
    line = first_line(forms.cell)
    x = [_stand_in(tensor[0], tensor.requires_grad) for tensor in given.x]
    state = [_stand_in(tensor, training) for tensor in given.state]
    constants = [_stand_in(tensor, tensor.requires_grad) for tensor in given.constants]
    recorder, levels = Recorder(), (Level.STEP, Level.STATE, Level.FIXED, Level.FIXED)
    groups = zip((x, state, constants, given.parameters), levels, strict=True)
    inputs = Tensors(*([recorder.add_input(t, level) for t in group] for group, level in groups))
    with side_effects.refused(forms.survey, line, recorder.origin):
        with recorder.recording():
            results = forms.step(x, nested(forms.state, state), constants)
        _check_output(results[0], len(state[0]))
        y, new = replaced(results, Tensor, lambda t: recorder.value(t, "this result", line))
        recorder.record_backwards()
    return inputs, y, new


def _stand_in(tensor: Tensor, requires_grad: bool) -> Tensor:
    """A copy that is no leaf of autograd's graph, as a state is none after the first step."""
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    return copy.requires_grad_(requires_grad).clone()


def is_nest(item: Any) -> bool:
    """Whether it is a tensor, or tuples of tensors."""
    if isinstance(item, tuple | list):
        return bool(item) and all(map(is_nest, item))
    return isinstance(item, Tensor)


def described(item: Any) -> str:
    if isinstance(item, tuple | list):
        return f"({', '.join(map(described, item))})"
    return f"{item.dtype} {list(item.shape)}" if isinstance(item, Tensor) else type(item).__name__


def _check_new_state(new: Any, old: Any) -> None:
    if described(new) != described(old):
        error = ValueError if is_nest(new) else TypeError
        raise error(
            f"the cell must return a state like the one it was given, {described(old)}; "
            f"got {described(new)}. For any other result, use Scan's `output`"
        )


def _check_output(y: Any, B: int) -> None:
    if not is_nest(y):
        raise TypeError(f"output must return a tensor or a tuple of them, got {described(y)}")
    if any(tensor.shape[:1] != (B,) or 0 in tensor.shape[1:] for tensor in leaves(y, Tensor)):
        raise ValueError(f"output must return tensors of shape ({B}, N), got {described(y)}")
