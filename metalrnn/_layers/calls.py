"""The way of a module's call: checked, placed on a device, run, and handed back."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from metalrnn._layers import operands as _operands
from metalrnn._layers import placement
from metalrnn._layers.operands import Axes, HostOperands, Operand
from metalrnn._layers.weights import Parameters
from metalrnn._network import Dropout, Network, Saved
from metalrnn._repeats import Given, converted
from metalrnn.backend.protocol import Device, LayerSpec, State, Steps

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


class Caller:
    """Makes the calls of one module."""

    def __init__(self, specs: list[LayerSpec], batch_first: bool, device: str) -> None:
        self.specs = specs
        self.batch_first = batch_first
        self.asked_for = device
        self.dtype = specs[0].dtype
        self.home = placement.home(device, self.dtype)
        if device != "auto":
            self._place(None, 1, 1, training=False)  # refuses weights that are too large

    def infer(self, parameters: Parameters, given: Given, lengths: Any) -> Any:
        """y, h and c."""
        if lengths is not None:
            return self._infer_afresh(parameters, given, lengths)
        repeats = parameters.repeats
        if results := repeats.latest(given):
            return results
        given = converted(given, self.dtype)
        if results := repeats.search(given):
            return results
        results = self._infer_afresh(parameters, given, None)
        if repeats.is_due(given, self.dtype):
            axes, _ = self._layout(given[0].shape)
            device = self._place(None, *axes.sizes(given[0].shape), training=False)
            repeats.record(parameters.on(device), axes, given)
        return results

    def _infer_afresh(self, parameters: Parameters, given: Given, lengths: Any) -> Any:
        x, h0, c0, resets = given
        return self.forward(parameters, x, h0, c0, lengths, resets, None, keep=False)[:3]

    def forward(
        self,
        parameters: Parameters,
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
        T, B = map(_operands.bound, axes.sizes(x.shape))
        device = self._place(resident, T, B, training=keep)
        operands = _operands.operands_for(device, self.dtype, resident is not None)

        steps = operands.steps(lengths, resets, x, axes)
        inputs = operands.take(x, axes.sequence_in, keep)
        initial = State(*(operands.take(part, axes.state_in, keep) for part in (h0, c0)))
        network = parameters.on(device)
        y, final, saved = network.forward(inputs, initial, steps, dropout, keep)
        return (
            operands.give(y, axes.sequence_out, shapes.y),
            operands.give(final.h, axes.state_out, shapes.h),
            operands.give(final.c, axes.state_out, shapes.c),
            saved and Tape(network, operands, axes, shapes, initial, steps, dropout, saved),
        )

    def backward(self, tape: Any, grad_y: Any, grad_h: Any, grad_c: Any) -> Gradients:
        if not isinstance(tape, Tape):
            raise TypeError(f"tape must be the Tape from forward(), got a {type(tape).__name__}")
        if tape._network.specs is not self.specs:
            raise ValueError("tape must come from this module's forward(), got another module's")
        operands, axes, shapes = tape._operands, tape._axes, tape._shapes
        grad_y = _checked("grad_y", grad_y, shapes.y, "the shape of y")
        grad_h = _checked("grad_h", grad_h, shapes.h, "the shape of h")
        grad_c = _checked("grad_c", grad_c, shapes.c, "the shape of c")
        resident = _operands.resident_device({"grad_y": grad_y, "grad_h": grad_h, "grad_c": grad_c})
        if resident is not None:
            placement.resident(operands.device.name, self.dtype, resident)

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
        spec = self.specs[0]
        if len(x) not in (2, 3) or x[-1] != spec.input_size:
            leading, size = "B, T" if self.batch_first else "T, B", spec.input_size
            raise ValueError(
                f"x must have shape ({leading}, {size}), or (T, {size}) unbatched, since "
                f"input_size is {size}; got {x}"
            )
        axes = Axes(len(x) == 3, self.batch_first)
        count, P = len(self.specs) * spec.directions, spec.output_size
        rows = (count, axes.sizes(x)[1]) if axes.batched else (count,)
        y = (*x[:-1], spec.directions * P)
        return axes, _Shapes(x, y, (*rows, P), (*rows, spec.hidden_size))

    def _place(self, resident: Device | None, T: int, B: int, training: bool) -> Device:
        if resident is not None:
            device = placement.resident(self.asked_for, self.dtype, resident)
        elif self.asked_for == "auto":
            device = placement.fastest(self.home, self.specs, T, B, training)
        else:
            device = self.home
        for spec in self.specs[:2]:  # the later layers are all alike
            device.check_size(spec, T, B, training)
        return device


def _checked(name: str, value: Any, shape: tuple[Any, ...], axes: str) -> Operand | None:
    if value is None:
        return None
    return _operands.shaped(name, _operands.floats(name, value), shape, axes)
