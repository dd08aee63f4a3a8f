"""What one call of a module consists of, and the shapes that its tensors must have.

The wording of the errors is torch.nn's, since users' code and tests match on it.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.func import debug_unwrap

from metalrnn.backend import cells
from metalrnn.backend.axes import PACKED, of_sequence, of_state, state_leading, steps_and_rows
from metalrnn.backend.program import FIRST_WEIGHT, LENGTHS
from metalrnn.backend.weight_types import WeightType

# (x, h, c, lengths, resets, seed, *weights): flat, as autograd wants them. Those from h to seed
# may be None. `seed` is a CPU scalar, given when there is dropout. Weights are in torch's order.
# Packed input always has lengths: see `_packed.py`.
Inputs: TypeAlias = Sequence[Any]

# Kernels read weights of these types as they are, beside an input and a state in float32.
HALVES = {torch.float16: WeightType.FLOAT16, torch.bfloat16: WeightType.BFLOAT16}


class Options(NamedTuple):
    """Everything about a call that is not a tensor."""

    cell: str  # its name, since an operator takes only plain values
    input_size: int
    hidden_size: int
    proj_size: int
    num_layers: int
    directions: int
    bias: bool
    axes: str  # as in `Signature`
    dropout: float
    backend: str | None
    recompute: bool = False


def has_c(options: Options) -> bool:
    """Whether the state is a pair (h, c)."""
    return cells.BY_NAME[options.cell].states > 1


def title(options: Options) -> str:
    """The name of torch's class."""
    return options.cell.partition("_")[0].upper() + ("" if "T" in options.axes else "Cell")


def result_count(options: Options) -> int:
    """How many of y, h and c a call returns. A single step has no y."""
    return (2 if has_c(options) else 1) + (1 if "T" in options.axes else 0)


def state_shapes(options: Options, B: int) -> list[tuple[int, ...]]:
    """The shapes of h and of any c. The sizes may be a tracer's symbols."""
    leading = state_leading(options.axes, options.num_layers * options.directions, B)
    h = (*leading, options.proj_size or options.hidden_size)
    return [h, (*leading, options.hidden_size)] if has_c(options) else [h]


def transposed_counts(counts: Tensor) -> Tensor:
    """A packed batch's lengths from its batch sizes, or its batch sizes from its lengths.

    Row b takes the steps that have more than b rows, and step t has the rows that are longer than
    t. `counts` is on the CPU, and never rises.
    """
    return torch.searchsorted(-counts, -torch.arange(int(counts[0]), device="cpu"))


def weight_fields(bias: bool, projects: bool) -> tuple[str, ...]:
    """The weights of one direction, in torch's order."""
    biases = ("bias_ih", "bias_hh") if bias else ()
    return "weight_ih", "weight_hh", *biases, *(("weight_hr",) if projects else ())


def weights_by_layer(options: Options, inputs: Inputs) -> list[list[dict[str, Any]]]:
    """For each layer and each of its directions, the weights by field."""
    fields = weight_fields(options.bias, options.proj_size > 0)
    remaining = iter(inputs[FIRST_WEIGHT:])
    return [
        [{field: next(remaining) for field in fields} for _ in range(options.directions)]
        for _ in range(options.num_layers)
    ]


def time_major(axes: str, tensor: Tensor) -> Tensor:
    """A view of a tensor with these axes as (T, B, F). Packed input becomes (tokens, 1, F)."""
    if axes == "BTF":
        return tensor.transpose(0, 1)
    tensor = tensor if "T" in axes else tensor.unsqueeze(0)
    return tensor if "B" in of_sequence(axes) else tensor.unsqueeze(1)


def _as_given(axes: str, tensor: Tensor) -> Tensor:
    """The reverse of `time_major`."""
    if axes == "BTF":
        return tensor.transpose(0, 1)
    tensor = tensor if "B" in of_sequence(axes) else tensor.select(1, 0)
    return tensor if "T" in axes else tensor.select(0, 0)


def initial_state(options: Options, inputs: Inputs) -> list[Tensor]:
    """h and any c as (layers * directions, B, size), zeros if absent."""
    x, h, c = inputs[:LENGTHS]
    shapes = state_shapes(options._replace(axes="TBF"), batch_size(options, inputs))
    return [
        x.new_zeros(shape) if part is None else time_major(of_state(options.axes), part)
        for part, shape in zip((h, c), shapes, strict=False)
    ]


def results_as_given(options: Options, y: Tensor, final: Sequence[Tensor]) -> list[Tensor]:
    """A call's results, from a time-major y and a state that is shaped like `initial_state`."""
    state = [_as_given(of_state(options.axes), part) for part in final]
    return [_as_given(options.axes, y), *state] if "T" in options.axes else state


def is_transformed(tensors: Iterable[Tensor | None]) -> bool:
    """Whether a transform of `torch.func` has wrapped any of them."""
    return any(t is not None and debug_unwrap(t, recurse=False) is not t for t in tensors)


def batch_size(options: Options, inputs: Inputs) -> Any:
    if options.axes == PACKED:
        return inputs[LENGTHS].shape[0]
    return steps_and_rows(options.axes, inputs[0].shape)[1]


def are_halves(weights: Inputs) -> bool:
    """Whether they all have the same one of the `HALVES`."""
    dtype = weights[0].dtype
    return dtype in HALVES and all(w is not None and w.dtype is dtype for w in weights)


def widened(inputs: Inputs) -> Inputs:
    """The inputs with any half-precision weights in float32."""
    if inputs[FIRST_WEIGHT].dtype not in HALVES:
        return inputs
    return *inputs[:FIRST_WEIGHT], *[w.to(inputs[0].dtype) for w in inputs[FIRST_WEIGHT:]]


def check_alike(inputs: Inputs, dtype: torch.dtype, home: torch.device) -> None:
    """The state and the weights must have the type and the device of x, which are given.

    Beside float32, the weights may all have one of the `HALVES` instead.
    """
    weights = inputs[FIRST_WEIGHT:]
    if weights[0].dtype is not dtype and dtype is torch.float32 and are_halves(weights):
        weights = [weight for weight in weights if weight.device != home]
    for tensor in *inputs[:LENGTHS], *weights:
        if tensor is None or (tensor.dtype is dtype and tensor.device == home):
            continue
        name = "hidden" if any(tensor is part for part in inputs[:LENGTHS]) else "parameter"
        if tensor.device != home:
            raise RuntimeError(
                f"Input and {name} tensors are not at the same device, found input tensor at "
                f"{home} and {name} tensor at {tensor.device}"
            )
        raise RuntimeError(
            f"Input and {name} tensors are not the same dtype, found input tensor with "
            f"{dtype} and {name} tensor with {tensor.dtype}"
        )


def check_shapes(options: Options, inputs: Inputs) -> None:
    """Those of x, h and c."""
    x, h, c = inputs[:LENGTHS]
    if x.dim() != (rank := len(of_sequence(options.axes))):
        raise RuntimeError(f"input must have {rank} dimensions, got {x.dim()}")
    got, expected = x.shape[-1], options.input_size
    is_cell = "T" not in options.axes
    if got != expected:
        raise RuntimeError(
            f"input has inconsistent input_size: got {got} expected {expected}"
            if is_cell
            else f"input.size(-1) must be equal to input_size. Expected {expected}, got {got}"
        )
    B = batch_size(options, inputs)
    explain = _cell_state_error if is_cell else _state_error
    for index, (part, shape) in enumerate(zip((h, c), state_shapes(options, B), strict=False)):
        if part is not None and part.shape != shape:
            raise explain(options, index, list(part.shape), shape, (h, c))


def _state_error(
    options: Options, index: int, got: list[int], expected: tuple[int, ...], state: Inputs
) -> Exception:
    rank = len(expected)
    if len(got) == rank:
        name = f"hidden[{index}]" if has_c(options) else "hidden"
        return RuntimeError(f"Expected {name} size {expected}, got {got}")
    given = "batched 3-D" if rank == 3 else "unbatched 2-D"
    ranks = ", ".join(f"{part.dim()}-D" for part in state if part is not None)
    if has_c(options):
        problem = f"hx and cx should also be {rank}-D but got ({ranks}) tensors"
    else:
        problem = f"hx should also be {rank}-D but got {ranks} tensor"
    return RuntimeError(f"For {given} input, {problem}")


def _cell_state_error(
    options: Options, index: int, got: list[int], expected: tuple[int, ...], state: Inputs
) -> Exception:
    if len(got) not in (1, 2):
        name = f"{title(options)}: Expected {f'hx[{index}]' if has_c(options) else 'hidden'}"
        return ValueError(f"{name} to be 1D or 2D, got {len(got)}D instead")
    if len(got) != len(expected):
        return RuntimeError(f"Expected hidden{index} size {expected} for this input, got {got}")
    if got[0] != expected[0] and len(got) == 2:
        return RuntimeError(
            f"Input batch size {expected[0]} doesn't match hidden{index} batch size {got[0]}"
        )
    return RuntimeError(
        f"hidden{index} has inconsistent hidden_size: got {got[-1]}, expected {expected[-1]}"
    )
