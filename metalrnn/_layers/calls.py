"""A module's calls: the arguments are checked and carried to a device, and a program runs there."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from metalrnn import _placement
from metalrnn._layers import operands
from metalrnn._layers.operands import HostOperands, Operand, floats
from metalrnn._layers.weights import Parameters
from metalrnn._tensor import Tensor
from metalrnn._tensor.dim import bound
from metalrnn.backend import programs
from metalrnn.backend.arrays import Array
from metalrnn.backend.axes import state_shapes, steps_and_rows
from metalrnn.backend.program import Mode, Signature
from metalrnn.backend.protocol import Device
from metalrnn.backend.spec import NetworkSpec

_STATE_AXES = {True: "(layers * directions, batch, size)", False: "(layers * directions, size)"}


@dataclass(frozen=True)
class Gradients:
    """What `backward` returns. `weights` has the names of `state_dict`. Only an LSTM has `c0`."""

    __module__ = "metalrnn"

    x: Operand
    h0: Operand
    c0: Operand | None
    weights: dict[str, Operand]


class Dropout(NamedTuple):
    probability: float
    seed: int  # 0 <= seed < 2**64


class _Form(NamedTuple):
    """What follows from the shape of x and from where the arguments live."""

    operands: HostOperands
    axes: str
    x: tuple[Any, ...]  # shapes, as the caller sees them
    results: list[tuple[Any, ...]]  # y's, and then the state's


@dataclass(frozen=True, repr=False, eq=False)
class Tape:
    """One `forward` call's own record, for `backward`. It holds memory until it is dropped."""

    _caller: "Caller"
    _parameters: Parameters
    _form: _Form
    _dropout: float
    _inputs: list[Array | None]  # private copies, up to the seed
    _saved: list[Array]

    def __repr__(self) -> str:
        return f"<Tape for x of shape {self._form.x} on {self._form.operands.device.name!r}>"


class Caller:
    """Makes the calls of one module."""

    def __init__(self, network: NetworkSpec, batch_first: bool, device: str) -> None:
        self.network = network
        self.batch_first = batch_first
        self.asked_for = device
        self.dtype = network.first.dtype
        self.home = _placement.home(device, self.dtype)
        self._host_form = functools.lru_cache(64)(self._form)
        if device != "auto":
            self._device_for(None, 1, 1, training=False)  # refuses weights that are too large

    def forward(
        self,
        parameters: Parameters,
        given: tuple[Any, ...],
        dropout: Dropout | None = None,
        training: bool = False,
    ) -> list[Any]:
        """From x, h0, c0, lengths and resets: y, the final state and, in training, the tape."""
        x, h0, c0, lengths, resets = given
        x = floats("x", x)
        if Tensor in map(type, given):
            names = "x", "h0", "c0", "lengths", "resets"
            resident = operands.resident_device(dict(zip(names, given, strict=True)))
            form = self._form(x.shape, training, resident)
        else:
            form = self._host_form(x.shape, training)
        carrier, axes, _, shapes = form
        meaning = _STATE_AXES["B" in axes]
        h0 = None if h0 is None else operands.shaped("h0", floats("h0", h0), shapes[1], meaning)
        c0 = None if c0 is None else operands.shaped("c0", floats("c0", c0), shapes[2], meaning)
        bounds = carrier.boundaries(lengths, resets, x, axes)

        take, device = carrier.take, carrier.device
        inputs = [take(x, training), take(h0, training), take(c0, training), *bounds, None]
        probability = 0.0
        if dropout:
            probability, seed = dropout.probability, np.array([dropout.seed], np.uint64)
            inputs[-1] = device.borrow(seed.view(np.int64), np.dtype(np.int64))

        weights = parameters.on(device)
        layouts, bindings = device.bind(inputs)
        mode: Mode = "training" if training else "inference"
        signature = Signature(self.network, mode, axes, (*layouts, *weights.layouts), probability)
        program = programs.program_for(device, signature)
        outputs, more = device.new_outputs(program)
        device.run(program, bindings + weights.bindings + more, (inputs, weights, outputs))

        results = carrier.give(outputs, shapes, axes)
        if training:
            results.append(
                Tape(self, parameters, form, probability, inputs, outputs[len(shapes) :])
            )
        return results

    def backward(self, tape: Any, incoming: Sequence[Any]) -> Gradients:
        """From the gradients of y and of the final state."""
        if not isinstance(tape, Tape):
            raise TypeError(f"tape must be the Tape from forward(), got a {type(tape).__name__}")
        if tape._caller is not self:
            raise ValueError("tape must come from this module's forward(), got another module's")
        carrier, axes, x_shape, shapes = tape._form
        grads = {
            f"grad_{of}": _gradient(of, grad, shape)
            for of, grad, shape in zip("yhc", incoming, shapes, strict=False)
        }
        if resident := operands.resident_device(grads):
            _placement.resident(carrier.device.name, self.dtype, resident)

        weights = tape._parameters.on(carrier.device).weights
        inputs = [*tape._inputs, *weights, *tape._saved, *map(carrier.take, grads.values())]
        wanted = True, True, len(shapes) == 3, False, False, False, *[True] * len(weights)
        found = programs.run(
            carrier.device, self.network, "backward", axes, inputs, tape._dropout, wanted
        )
        weight_shapes = [array.shape for array in tape._parameters.arrays.values()]
        x, *rest = carrier.give(found, [x_shape, *shapes[1:], *weight_shapes], axes)
        h0, c0 = [*rest[: -len(weights)], None][:2]
        named = zip(tape._parameters.arrays, rest[-len(weights) :], strict=True)
        return Gradients(x, h0, c0, dict(named))

    def _form(self, x: tuple[Any, ...], training: bool, resident: Device | None = None) -> _Form:
        spec = self.network.first
        if len(x) not in (2, 3) or x[-1] != spec.input_size:
            leading, size = "B, T" if self.batch_first else "T, B", spec.input_size
            raise ValueError(
                f"x must have shape ({leading}, {size}), or (T, {size}) unbatched, since "
                f"input_size is {size}; got {x}"
            )
        axes = "TF" if len(x) == 2 else "BTF" if self.batch_first else "TBF"
        T, B = steps_and_rows(axes, x)
        device = self._device_for(resident, bound(T), bound(B), training)
        y = *x[:-1], spec.directions * spec.output_size
        carrier = operands.operands_for(device, self.dtype, resident is not None)
        return _Form(carrier, axes, x, [y, *state_shapes(self.network, axes, B)])

    def _device_for(self, resident: Device | None, T: int, B: int, training: bool) -> Device:
        specs = self.network.layers()
        if resident is not None:
            device = _placement.resident(self.asked_for, self.dtype, resident)
        elif self.asked_for == "auto":
            device = _placement.fastest(self.home, specs, T, B, training)
        else:
            device = self.home
        for spec in specs[:2]:  # the later layers are all alike
            device.check_size(spec, T, B, training)
        return device


def _gradient(of: str, value: Any, shape: tuple[Any, ...]) -> Operand | None:
    if value is None:
        return None
    return operands.shaped(f"grad_{of}", floats(f"grad_{of}", value), shape, f"the shape of {of}")
