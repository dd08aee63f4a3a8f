"""The arguments that a call stands for. Like the case file's fields, these never change."""

import math
from typing import NamedTuple, TypeAlias

import numpy as np

from metalrnn._tools.fuzz.arrays import Array, as_view, uniform
from metalrnn._tools.fuzz.case import Gates, Recurrent, View

Index: TypeAlias = tuple[int | slice, ...]


class ArraySpec(NamedTuple):
    """How one array of floats is made. `script` spells the same steps."""

    key: str
    shape: tuple[int, ...]
    scale: float
    dtype: str
    view: View | None
    replaced: tuple[tuple[Index, float], ...] = ()  # places that get a NaN or an outlier

    def build(self) -> Array:
        data = uniform(self.key, self.shape, self.scale, self.dtype)
        for index, value in self.replaced:
            data[index] = value
        return as_view(data, *self.view) if self.view else data


def build(specs: dict[str, ArraySpec]) -> dict[str, Array]:
    return {name: spec.build() for name, spec in specs.items()}


def weights(call: Recurrent) -> dict[str, ArraySpec]:
    """The state dict, in torch's order. Its names are spelled here, apart from the product's."""
    H, P = call.hidden_size, call.output_size
    rows = call.cell.gates * H
    specs = {}
    for layer in range(call.num_layers):
        width = call.directions * P if layer else call.input_size
        shapes: dict[str, tuple[int, ...]] = {"weight_ih": (rows, width), "weight_hh": (rows, P)}
        if call.bias:
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
        if call.proj_size:
            shapes["weight_hr"] = (P, H)
        for suffix in ("", "_reverse")[: call.directions]:
            for field, shape in shapes.items():
                name = f"{field}_l{layer}{suffix}"
                if len(shape) == 2:
                    scale = call.scales.get("weights", 1.0) / math.sqrt(shape[1])
                else:
                    scale = call.scales.get("biases", 1.0)
                view = call.views.get("weights")
                specs[name] = ArraySpec(
                    f"{call.weight_seed}/{name}", shape, scale, call.dtype, view
                )
    if call.nan_weight:
        name = f"weight_hh_l{call.num_layers - 1}"
        specs[name] = specs[name]._replace(view=None, replaced=(((0, 0), math.nan),))
    return specs


def inputs(call: Recurrent) -> dict[str, ArraySpec]:
    """x, and whichever states and incoming gradients the call has."""
    rows = () if call.unbatched else (call.batch,)
    sequence = in_call_order(call, call.steps, call.batch)
    results = {"y": (*sequence, call.directions * call.output_size)}
    for state in call.cell.states:  # a projection narrows only the first
        width = call.output_size if state == call.cell.states[0] else call.hidden_size
        results[state] = (call.num_layers * call.directions, *rows, width)
    shapes = {"x": (*sequence, call.input_size)}
    if call.state:
        shapes |= {f"{state}0": results[state] for state in call.cell.states}
    shapes |= {name: results[name.removeprefix("grad_")] for name in call.gradients}
    return {
        name: spec._replace(replaced=_replaced(call, name, spec.shape))
        for name, spec in _specs(call, shapes).items()
    }


def gate_inputs(call: Gates) -> dict[str, ArraySpec]:
    shapes = {"preactivation": (*call.shape[:-1], 4 * call.shape[-1]), "c_prev": call.shape}
    return _specs(call, shapes | dict.fromkeys(call.gradients, call.shape))


def step_controls(call: Recurrent) -> dict[str, Array]:
    """`lengths` and `resets`, if the call has them."""
    controls = {}
    if call.lengths is not None:
        controls["lengths"] = np.array(call.lengths, np.int64)
    if call.resets is not None:
        controls["resets"] = np.zeros(in_call_order(call, call.steps, call.batch), bool)
        for t, b in call.resets:
            controls["resets"][in_call_order(call, t, b)] = True
    return {
        name: as_view(data, *call.views[name]) if name in call.views else data
        for name, data in controls.items()
    }


def in_call_order(call: Recurrent, t: int, b: int) -> tuple[int, ...]:
    """A step and a row, as the leading axes of x have them."""
    return (t,) if call.unbatched else (b, t) if call.batch_first else (t, b)


def bounded_axis(call: Recurrent, name: str) -> int | None:
    """The axis of an argument or a result that has the call's bounded size."""
    has_steps = name in ("x", "y", "grad_y", "grad_x", "resets")
    if call.container == "bounded time" and has_steps:
        return int(call.batch_first)
    if call.container == "bounded batch" and not name.startswith(("grad_weight", "grad_bias")):
        return int(not call.batch_first) if has_steps else int(name != "lengths")
    return None


def _specs(call: Recurrent | Gates, shapes: dict[str, tuple[int, ...]]) -> dict[str, ArraySpec]:
    specs = {}
    for name, shape in shapes.items():
        scale, view = call.scales.get(name, 1), call.views.get(name)
        if name in call.gradients and call.gradient_exponent:
            scale *= 2.0**call.gradient_exponent
        specs[name] = ArraySpec(f"{call.seed}/{name}", shape, scale, call.dtype, view)
    return specs


def _replaced(
    call: Recurrent, name: str, shape: tuple[int, ...]
) -> tuple[tuple[Index, float], ...]:
    if call.views.get(name, ("", 0))[0] == "broadcast":  # the view would repeat or drop them
        return ()
    replaced: list[tuple[Index, float]] = []
    if name in call.outliers and (size := math.prod(shape)):
        position, value = call.outliers[name]
        replaced.append((tuple(map(int, np.unravel_index(position % size, shape))), value))
    if name in ("x", "grad_y"):
        replaced += [(index, math.nan) for index in _nans(call, name)]
    return tuple(replaced)


def _nans(call: Recurrent, name: str) -> tuple[Index, ...]:
    nans: list[Index] = []
    if name == "x" and call.nan_at is not None:
        nans.append((*in_call_order(call, *call.nan_at), 0))
    if call.nan_padding and call.lengths is not None:
        for b, length in enumerate(step_controls(call)["lengths"].tolist()):
            if length < call.steps:
                nans.append(
                    (b, slice(length, None)) if call.batch_first else (slice(length, None), b)
                )
    return tuple(nans)
