"""What `LSTM` and `GRU` share: options, weights, and the way of a call to a device and back."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from numpy.typing import ArrayLike, DTypeLike, NDArray

from metalrnn import _checks, _operands, _placement, _weights
from metalrnn._network import Dropout, Network, Saved
from metalrnn._operands import Axes, HostOperands, Operand
from metalrnn.backend.parameters import layer_specs
from metalrnn.backend.protocol import Cell, Device, DType, LayerSpec, State, Steps

MAX_SIZE = 2**31 - 1
MAX_LAYERS = 4096

_STATE_AXES = {True: "(layers * directions, batch, size)", False: "(layers * directions, size)"}


@dataclass(frozen=True)
class Gradients:
    """What `backward` returns. `weights` has the names of `state_dict`. A GRU's `c0` is None."""

    x: Operand
    h0: Operand
    c0: Operand | None
    weights: dict[str, Operand]


class _Shapes(NamedTuple):
    """A call's arrays, as its caller sees them."""

    x: tuple[Any, ...]
    y: tuple[Any, ...]
    h: tuple[Any, ...]
    c: tuple[Any, ...]


@dataclass(frozen=True, repr=False, eq=False)
class Tape:
    """One `forward` call's own record, for `backward`. It holds memory until it is dropped."""

    _specs: list[LayerSpec]
    _network: Network
    _operands: HostOperands
    _axes: Axes
    _shapes: _Shapes
    _initial: State
    _steps: Steps
    _dropout: Dropout | None
    _saved: Saved

    def __repr__(self) -> str:
        return f"<Tape for x of shape {self._shapes.x} on {self._network.device.name!r}>"


class Recurrent:
    """A stack of recurrent layers. Its options are read-only."""

    _cell: ClassVar[Cell]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int,
        bias: bool,
        batch_first: bool,
        dropout: float,
        bidirectional: bool,
        proj_size: int,
        device: str,
        dtype: DTypeLike,
        seed: int | None,
    ) -> None:
        self._spec = LayerSpec(
            self._cell,
            _checks.integer("input_size", input_size, 1, MAX_SIZE),
            H := _checks.integer("hidden_size", hidden_size, 1, MAX_SIZE),
            _checks.integer("proj_size", proj_size, 0, H - 1),
            2 if _checks.flag("bidirectional", bidirectional) else 1,
            _checks.flag("bias", bias),
            _checks.float_dtype(dtype),
        )
        layers = _checks.integer("num_layers", num_layers, 1, MAX_LAYERS)
        self._specs = layer_specs(self._spec, layers)
        self._batch_first = _checks.flag("batch_first", batch_first)
        self._dropout = _checks.probability("dropout", dropout)
        self._asked_for = device
        self._home = _placement.home(device, self.dtype)
        if device != "auto":
            for spec in self._specs[:2]:
                self._home.check_size(spec, 1, 1, False)
        self._parameters = _weights.initial(self._specs, _checks.seed(seed))
        if dropout and layers == 1:
            message = f"dropout={dropout} does nothing with num_layers=1: it acts between layers"
            warnings.warn(message, stacklevel=3)

    @property
    def input_size(self) -> int:
        return self._spec.input_size

    @property
    def hidden_size(self) -> int:
        return self._spec.hidden_size

    @property
    def num_layers(self) -> int:
        return len(self._specs)

    @property
    def bias(self) -> bool:
        return self._spec.bias

    @property
    def batch_first(self) -> bool:
        return self._batch_first

    @property
    def dropout(self) -> float:
        return self._dropout

    @property
    def bidirectional(self) -> bool:
        return self._spec.directions == 2

    @property
    def dtype(self) -> DType:
        return self._spec.dtype

    @property
    def device(self) -> str:
        """The device's name. A module made with "auto" may still send a call to the CPU."""
        return self._home.name

    @classmethod
    def from_state_dict(
        cls,
        weights: Mapping[str, ArrayLike],
        prefix: str = "",
        batch_first: bool = False,
        device: str = "auto",
        *,
        dropout: float = 0.0,
        dtype: DTypeLike = "float32",
    ) -> Self:
        """A module with the weights whose names start with `prefix`, and the sizes they imply.

        The names are those of torch's module, or of its cell.
        """
        own = _weights.selected(weights, prefix)
        options = _weights.inferred_options(cls._cell, own)
        module = cls(
            batch_first=batch_first, dropout=dropout, device=device, dtype=dtype, **options
        )
        module.load_state_dict(own)
        return module

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """A copy of every parameter, under torch's names."""
        return {name: array.copy() for name, array in self._parameters.arrays.items()}

    def load_state_dict(self, weights: Mapping[str, ArrayLike]) -> None:
        """Replace every parameter with a copy from `weights`. After an error, none has changed."""
        self._parameters = _weights.loaded(self._specs, weights)

    def __repr__(self) -> str:
        usual = {"num_layers": 1, "bias": True}
        names = ["num_layers", "bias", "batch_first", "dropout", "bidirectional", "proj_size"]
        values = {name: getattr(self, name, 0) for name in names}
        options = "".join(f"{n}={v}, " for n, v in values.items() if v != usual.get(n, 0))
        return (
            f"{type(self).__name__}({self.input_size}, {self.hidden_size}, {options}"
            f"device={self._asked_for!r}, dtype='{self.dtype}')"
        )

    def __getstate__(self) -> dict[str, Any]:
        """Only names and arrays, so that a pickle does not depend on our private classes."""
        names = "input_size hidden_size num_layers bias batch_first dropout bidirectional proj_size"
        options = {name: getattr(self, name) for name in names.split() if hasattr(self, name)}
        options |= {"device": self._asked_for, "dtype": self.dtype.name}
        return {"options": options, "weights": self._parameters.arrays}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Recurrent.__init__(self, **{"proj_size": 0, "seed": 0} | state["options"])
        self.load_state_dict(state["weights"])

    def _new_dropout(self, training: Any, seed: Any) -> Dropout | None:
        training, seed = _checks.flag("training", training), _checks.seed(seed)
        return Dropout(self._dropout, seed) if training and self._dropout else None

    def _forward(
        self,
        x: Any,
        h0: Any,
        c0: Any,
        lengths: Any,
        resets: Any,
        dropout: Dropout | None,
        keep: bool,
    ) -> tuple[Operand, Operand, Operand, Any]:
        """y, h, c and, with `keep`, the tape."""
        x = _operands.floats("x", x)
        axes, shapes = self._layout(x.shape)
        h0 = _checked("h0", h0, shapes.h, _STATE_AXES[axes.batched])
        c0 = _checked("c0", c0, shapes.c, _STATE_AXES[axes.batched])
        given = {"x": x, "h0": h0, "c0": c0, "lengths": lengths, "resets": resets}
        resident = _operands.resident_device(given)
        device = self._place(resident, *map(_operands.bound, axes.sizes(x.shape)), training=keep)
        operands = _operands.operands_for(device, self.dtype, resident is not None)

        steps = operands.steps(lengths, resets, x, axes)
        x = operands.take(x, axes.sequence_in, keep)
        initial = State(
            operands.take(h0, axes.state_in, keep), operands.take(c0, axes.state_in, keep)
        )
        network = Network(device, self._specs, self._parameters.on(device))
        y, final, saved = network.forward(x, initial, steps, dropout, keep)
        tape = None
        if saved is not None:
            tape = Tape(
                self._specs, network, operands, axes, shapes, initial, steps, dropout, saved
            )
        return (
            operands.give(y, axes.sequence_out, shapes.y),
            operands.give(final.h, axes.state_out, shapes.h),
            operands.give(final.c, axes.state_out, shapes.c),
            tape,
        )

    def _backward(self, tape: Any, grad_y: Any, grad_h: Any, grad_c: Any) -> Gradients:
        if not isinstance(tape, Tape):
            raise TypeError(f"tape must be the Tape from forward(), got a {type(tape).__name__}")
        if tape._specs is not self._specs:
            raise ValueError("tape must come from this module's forward(), got another module's")
        operands, axes, shapes = tape._operands, tape._axes, tape._shapes
        grad_y = _checked("grad_y", grad_y, shapes.y, "the shape of y")
        grad_h = _checked("grad_h", grad_h, shapes.h, "the shape of h")
        grad_c = _checked("grad_c", grad_c, shapes.c, "the shape of c")
        resident = _operands.resident_device({"grad_y": grad_y, "grad_h": grad_h, "grad_c": grad_c})
        if resident is not None:
            _placement.resident(operands.device.name, self.dtype, resident)

        grads = tape._network.backward(
            tape._saved,
            tape._initial,
            tape._steps,
            tape._dropout,
            operands.take(grad_y, axes.sequence_in),
            State(operands.take(grad_h, axes.state_in), operands.take(grad_c, axes.state_in)),
        )
        return Gradients(
            operands.give(grads.x, axes.sequence_out, shapes.x),
            operands.give(grads.initial.h, axes.state_out, shapes.h),
            operands.give(grads.initial.c, axes.state_out, shapes.c),
            {name: operands.give_reshaped(g, g.shape) for name, g in grads.weights.items()},
        )

    def _layout(self, x: tuple[Any, ...]) -> tuple[Axes, _Shapes]:
        spec = self._spec
        if len(x) not in (2, 3) or x[-1] != spec.input_size:
            leading, size = "B, T" if self._batch_first else "T, B", spec.input_size
            raise ValueError(
                f"x must have shape ({leading}, {size}), or (T, {size}) unbatched, since "
                f"input_size is {size}; got {x}"
            )
        axes = Axes(len(x) == 3, self._batch_first)
        count, P = len(self._specs) * spec.directions, spec.output_size
        rows = (count, axes.sizes(x)[1]) if axes.batched else (count,)
        y = (*x[:-1], spec.directions * P)
        return axes, _Shapes(x, y, (*rows, P), (*rows, spec.hidden_size))

    def _place(self, resident: Device | None, T: int, B: int, training: bool) -> Device:
        if resident is not None:
            device = _placement.resident(self._asked_for, self.dtype, resident)
        elif self._asked_for == "auto":
            device = _placement.fastest(self._home, self._specs, T, B, training)
        else:
            device = self._home
        for spec in self._specs[:2]:  # the later layers are all alike
            device.check_size(spec, T, B, training)
        return device


def _checked(name: str, value: Any, shape: tuple[Any, ...], axes: str) -> Operand | None:
    if value is None:
        return None
    return _operands.shaped(name, _operands.floats(name, value), shape, axes)
