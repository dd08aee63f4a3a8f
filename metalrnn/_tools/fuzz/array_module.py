"""Modules with metalrnn's NumPy interface, as targets."""

from collections.abc import Callable
from typing import Any

import numpy as np

from metalrnn._tools.fuzz import arguments, arrays
from metalrnn._tools.fuzz.arrays import Array
from metalrnn._tools.fuzz.case import Recurrent
from metalrnn._tools.fuzz.compare import Wrong
from metalrnn._tools.fuzz.protocol import Interface, Results


class ArrayModule:
    """A module with the interface of `metalrnn.LSTM`, `GRU` or `RNN`."""

    interface = Interface(uses_torch=False)

    def __init__(self, module: Any, device: str | None) -> None:
        self._module, self._device = module, device

    def load(self, weights: dict[str, Array]) -> None:
        self._module.load_state_dict(weights)

    def rounded(
        self, weights: dict[str, Array], inputs: dict[str, Array]
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        return self._module.state_dict(), inputs

    def run(
        self, call: Recurrent, inputs: dict[str, Array], seed: int | None
    ) -> tuple[Results, Callable[[], Results]]:
        given, size = self._contain(call, inputs)
        cell = call.cell
        state = cell.joined([given[name] for name in cell.initial_states]) if call.state else None
        controls = {name: given[name] for name in ("lengths", "resets") if name in given}
        if call.mode == "inference":
            (y, final), tape = self._module(given["x"], state, **controls), None
        else:
            options = controls | {"training": call.mode == "training", "seed": seed}
            if call.recompute and self._device:
                options["recompute"] = True
            y, final, tape = self._module.forward(given["x"], state, **options)

        def backward() -> Results:
            g = self._module.backward(tape, **{name: given[name] for name in call.gradients})
            states = {name: getattr(g, name, None) for name in cell.initial_states}
            found = {"x": g.x, **states, **g.weights}
            return _read(call, {f"grad_{name}": value for name, value in found.items()}, size)

        return _read(call, {"y": y, **cell.split(final)}, size), backward

    def _contain(self, call: Recurrent, inputs: dict[str, Array]) -> tuple[dict[str, Any], Any]:
        """The arguments in the call's container, and their bounded size if they have one."""
        if call.container == "array" or self._device is None:
            return inputs, None
        given = {name: arrays.as_tensor(data, self._device) for name, data in inputs.items()}
        if call.container == "tensor":
            return given, None
        size = call.batch if call.container == "bounded batch" else call.steps
        rows = arrays.bounded_rows(size, self._device)
        for name, data in inputs.items():
            if (axis := arguments.bounded_axis(call, name)) is not None:
                given[name] = arrays.bounded(data, axis, rows)
        return given, rows.shape[0]


def _read(call: Recurrent, results: dict[str, Any], size: Any) -> Results:
    results = {name: value for name, value in results.items() if value is not None}
    for name, value in results.items():
        axis = None if size is None else arguments.bounded_axis(call, name)
        if axis is not None and str(value.shape[axis]) != str(size):
            detail = f"axis {axis} has size {value.shape[axis]}, wanted {size}"
            claim = f"str({{raw}}.shape[{axis}]) == '{size}'"
            raise Wrong(name, detail, claim, "a bounded size was lost")
    return {name: np.asarray(value) for name, value in results.items()}
