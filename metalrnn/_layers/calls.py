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
from metalrnn.backend.program import LENGTHS, RESETS, SEED
from metalrnn.backend.protocol import Device
from metalrnn.backend.recompute import check_size
from metalrnn.backend.spec import NetworkSpec

_NAMES = ("x", "h0", "c0", "lengths", "resets")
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
    results: list[tuple[Any, ...]]  # the shape of y, and then those of the state


@dataclass(frozen=True, repr=False, eq=False)
class Tape:
    """What one `forward` call keeps for `backward`. It holds memory until it is dropped."""

    _caller: "Caller"
    _parameters: Parameters
    _form: _Form
    _dropout: float
    _recompute: bool
    _inputs: list[Array | None]  # private copies of x, h0, c0, lengths, resets and the seed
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
        recompute: bool = False,
    ) -> list[Any]:
        """From x, h0, c0, lengths and resets: y, the final state and, in training, the tape."""
        if type(given[0]) is not np.ndarray:
            given = floats("x", given[0]), *given[1:]
        if Tensor in map(type, given):
            resident = operands.resident_device(dict(zip(_NAMES, given, strict=True)))
            form = self._form(given[0].shape, training, recompute, resident)
        else:
            form = self._host_form(given[0].shape, training, recompute)
        carrier, axes, x_shape, shapes = form
        device, probability = carrier.device, 0.0

        # Most calls give the CPU arrays that need neither a copy nor more checks.
        inputs, dtype = [*given, None], self.dtype if carrier.borrows and not training else None
        for index, shape in (0, x_shape), (1, shapes[1]), (2, shapes[-1]):
            array = inputs[index]
            if array is not None and not (
                type(array) is np.ndarray
                and array.dtype is dtype
                and array.shape == shape
                and array.flags.aligned
            ):
                inputs[:3] = _taken(form, given, training)
                break
        inputs[LENGTHS:SEED] = carrier.boundaries(given[LENGTHS], given[RESETS], x_shape, axes)
        if dropout:
            probability, seed = dropout.probability, np.array([dropout.seed], np.uint64)
            inputs[SEED] = device.borrow(seed.view(np.int64), np.dtype(np.int64))

        weights = parameters.on(device)
        layouts, bindings = device.bind(inputs)
        mode = "training" if training else "inference"
        every = *layouts, *weights.layouts
        program = programs.program_for(
            device, self.network, mode, axes, every, probability, (), recompute
        )
        outputs, more = device.new_outputs(program)
        device.run(program, bindings + weights.bindings + more, (inputs, weights, outputs))

        results = carrier.give(outputs, shapes, axes)
        if training:
            saved = outputs[len(shapes) :]
            results.append(Tape(self, parameters, form, probability, recompute, inputs, saved))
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
        options = tape._dropout, wanted, tape._recompute
        found = programs.run(carrier.device, self.network, "backward", axes, inputs, *options)
        weight_shapes = [array.shape for array in tape._parameters.arrays.values()]
        x, *rest = carrier.give(found, [x_shape, *shapes[1:], *weight_shapes], axes)
        h0, c0 = [*rest[: -len(weights)], None][:2]
        named = zip(tape._parameters.arrays, rest[-len(weights) :], strict=True)
        return Gradients(x, h0, c0, dict(named))

    def _form(
        self, x: tuple[Any, ...], training: bool, recompute: bool, resident: Device | None = None
    ) -> _Form:
        spec = self.network.first
        if len(x) not in (2, 3) or x[-1] != spec.input_size:
            leading, size = "B, T" if self.batch_first else "T, B", spec.input_size
            raise ValueError(
                f"x must have shape ({leading}, {size}), or (T, {size}) unbatched, since "
                f"input_size is {size}; got {x}"
            )
        axes = "TF" if len(x) == 2 else "BTF" if self.batch_first else "TBF"
        T, B = steps_and_rows(axes, x)
        device = self._device_for(resident, bound(T), bound(B), training, recompute)
        y = *x[:-1], spec.directions * spec.output_size
        carrier = operands.operands_for(device, self.dtype, resident is not None)
        return _Form(carrier, axes, x, [y, *state_shapes(self.network, axes, B)])

    def _device_for(
        self, resident: Device | None, T: int, B: int, training: bool, recompute: bool = False
    ) -> Device:
        specs = self.network.layers()
        if resident is not None:
            device = _placement.resident(self.asked_for, self.dtype, resident)
        elif self.asked_for == "auto":
            device = _placement.fastest(self.home, specs, T, B, training, recompute)
        else:
            device = self.home
        for spec in specs[:2]:  # the later layers are all alike
            check_size(device, spec, T, B, training, recompute)
        return device


def _taken(form: _Form, given: tuple[Any, ...], keep: bool) -> list[Array | None]:
    """x, h0 and c0, checked and on the device."""
    carrier, axes, _, (_, *shapes) = form
    arrays = [floats("x", given[0]), None, None]
    for index, shape in enumerate(shapes, start=1):
        if given[index] is not None:
            name, meaning = _NAMES[index], _STATE_AXES["B" in axes]
            arrays[index] = operands.shaped(name, floats(name, given[index]), shape, meaning)
    return [carrier.take(array, keep) for array in arrays]


def _gradient(of: str, value: Any, shape: tuple[Any, ...]) -> Operand | None:
    if value is None:
        return None
    return operands.shaped(f"grad_{of}", floats(f"grad_{of}", value), shape, f"the shape of {of}")
