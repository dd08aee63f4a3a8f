"""What a case is: calls that one process makes, in order. Data only.

The fields are those of a case file, a released format: a field's meaning and default never change.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from metalrnn._tools.fuzz import cells

# How an argument lies in memory: one of `arrays.VIEWS`, and the axis that it applies to.
View: TypeAlias = tuple[str, int]
# One element's value, and its position in C order, which wraps round at the argument's size.
Outlier: TypeAlias = tuple[int, float]

TORCH_MODES = (
    *("dispatch mode", "function mode", "saved-tensor hooks"),
    *("make_fx", "make_fx pre_dispatch", "jit.trace"),
    *("install", "batched gradients", "higher derivatives"),
)


@dataclass(frozen=True)
class Recurrent:
    """One call of a recurrent module."""

    kind: str = cells.DEFAULT  # a key of `cells.CELLS`
    steps: int = 1
    batch: int = 1
    input_size: int = 1
    hidden_size: int = 1
    num_layers: int = 1
    bias: bool = True
    batch_first: bool = False
    dropout: float = 0.0
    bidirectional: bool = False
    proj_size: int = 0
    dtype: str = "float32"
    mode: str = "inference"  # or "training", or "eval": a backward pass without dropout
    unbatched: bool = False
    state: bool = False
    gradients: tuple[str, ...] = ()  # of "grad_y", "grad_h" and "grad_c"
    lengths: tuple[int, ...] | None = None
    resets: tuple[tuple[int, int], ...] | None = None  # the (t, b) that are true
    nan_padding: bool = False
    nan_at: tuple[int, int] | None = None  # a (t, b) where x has a NaN
    nan_weight: bool = False  # the last layer's weight_hh starts with a NaN
    late_backward: bool = False  # the backward pass waits for the next call's forward pass
    container: str = "array"  # or "tensor", "bounded batch", "bounded time"
    seed: int = 0
    weight_seed: int = 0
    dropout_seed: int = 0
    scales: dict[str, float] = field(default_factory=dict)
    views: dict[str, View] = field(default_factory=dict)
    prefer: tuple[str, ...] = ()
    outliers: dict[str, Outlier] = field(default_factory=dict)
    gradient_exponent: int = 0  # the incoming gradients are scaled by 2 to this power
    recompute: bool = False  # other people's modules ignore it
    weight_dtype: str = ""  # "float16", "bfloat16" or "int8": see `Abilities.weight_dtypes`
    # Targets that are not torch modules ignore the last three.
    packed: bool = False  # lengths go in as a PackedSequence, even if the module has the keyword
    torch_mode: str = ""  # one of `TORCH_MODES`, or none
    warm: bool = False  # two calls on other values of the same shapes come first

    @property
    def cell(self) -> cells.CellFacts:
        return cells.CELLS[self.kind]

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def output_size(self) -> int:
        return self.proj_size or self.hidden_size

    @property
    def drops(self) -> bool:
        return self.mode == "training" and self.num_layers > 1 and self.dropout > 0

    @property
    def has_nan(self) -> bool:
        return self.nan_at is not None or self.nan_weight

    @property
    def fits_narrow_types(self) -> bool:
        return not self.nan_weight and self.scales.get("weights", 1.0) <= 65504

    @property
    def work(self) -> int:
        """Roughly the multiplications of a forward pass, or the weights if there are no steps."""
        widest = max(self.input_size, self.directions * self.output_size)
        weights = self.num_layers * self.directions * 4 * self.hidden_size
        return max(self.steps, 1) * max(self.batch, 1) * weights * (widest + self.hidden_size)

    def constructor(self) -> dict[str, Any]:
        """The arguments of the cell's class in `torch.nn`, after the two sizes."""
        names = ["num_layers", "bias", "batch_first", "dropout", "bidirectional"]
        if self.cell.may_project:
            names.append("proj_size")
        return {name: getattr(self, name) for name in names} | dict(self.cell.options)

    def changed_options(self) -> dict[str, Any]:
        """The arguments of `constructor` that are not at their defaults."""
        return {k: v for k, v in self.constructor().items() if v != getattr(Recurrent, k, None)}


@dataclass(frozen=True)
class Gates:
    """One call of `lstm_gates`, and one of its backward."""

    kind: Literal["gates"] = "gates"
    shape: tuple[int, ...] = (1,)  # of c
    dtype: str = "float32"
    gradients: tuple[str, ...] = ()  # of "grad_h" and "grad_c"
    container: str = "array"  # or "tensor"
    seed: int = 0
    scales: dict[str, float] = field(default_factory=dict)
    views: dict[str, View] = field(default_factory=dict)
    prefer: tuple[str, ...] = ()
    gradient_exponent: int = 0


@dataclass(frozen=True)
class Statement:
    """One step of a tensor program. Later steps name its result by the step's number."""

    op: str  # a key of `operations.OPERATIONS`
    inputs: tuple[int, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class TensorProgram:
    """Operations on tensors."""

    kind: Literal["program"] = "program"
    steps: tuple[Statement, ...] = ()
    prefer: tuple[str, ...] = ()


@dataclass(frozen=True)
class RandomCell:
    """One call of `metalrnn.torch.Scan`, on a cell that is made of steps.

    The cell's values are numbered: x, the state, the constants, and then each step's result. Any
    number is valid, since it wraps round, and so is any width: see `cell_source.py`.
    """

    kind: Literal["cell"] = "cell"
    steps: int = 1
    batch: int = 1
    x: tuple[int, ...] = (1,)  # these three are the widths of the tensors
    state: tuple[int, ...] = (1,)
    constants: tuple[int, ...] = ()
    body: tuple[Statement, ...] = ()  # their `op` is a key of `cell_source.OPERATIONS`
    new_state: tuple[int, ...] = ()  # a value for each part; any other takes the last value
    output: str = ""  # a key of `cell_source.OUTPUTS`
    dtype: str = "float32"
    training: bool = False
    reverse: bool = False
    batch_first: bool = False
    lengths: tuple[int, ...] | None = None  # x is NaN in the padding
    resets: tuple[tuple[int, int], ...] | None = None
    seed: int = 0
    prefer: tuple[str, ...] = ()


Call: TypeAlias = Recurrent | Gates | TensorProgram | RandomCell
Case: TypeAlias = tuple[Call, ...]


def in_float32(case: Case) -> Case:
    """The case for a device without float64."""

    def narrowed(step: Statement) -> Statement:
        is_wide = step.options.get("dtype") == "float64"
        return replace(step, options=step.options | {"dtype": "float32"}) if is_wide else step

    return tuple(
        replace(call, steps=tuple(map(narrowed, call.steps)))
        if isinstance(call, TensorProgram)
        else replace(call, dtype="float32")
        for call in case
    )
