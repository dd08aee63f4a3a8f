"""What a recurrent call should give, and how close to it a target must come."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator

import numpy as np

from metalrnn._tools.fuzz import compare
from metalrnn._tools.fuzz.arrays import Array, uniform
from metalrnn._tools.fuzz.case import Recurrent
from metalrnn._tools.fuzz.protocol import Results
from metalrnn.backend.accuracy import TOLERANCE
from metalrnn.refimpl.golden.functions import CELLS
from metalrnn.refimpl.golden.network import Run

# On an ill-conditioned case a target may be this many times as far off as a plain float32 run.
_SLACK = 16
# One run can be lucky in its rounding, so it is repeated with the weights moved by these shares.
_NUDGES = (0.0, *(2.0**-bits for bits in range(13, 6, -1)))
# With a huge value those would move a half-saturated gate out of the range where it is hard.
_FINE_NUDGES = tuple(2.0**-bits for bits in range(23, 13, -1))
_HUGE = 1e3
# Rounding can carry a sum across a kink that is this close, as a share of the sum's terms.
_KINK_DISTANCE = 2.0**-20
_KINK_PROBES = 4
# A result may overflow if a plain run overflows on values this many times as large.
_HEADROOM = 16

_WITH_ROWS = ("x", "y", "h", "c", "h0", "c0", "resets")


class Reference:
    def __init__(
        self,
        call: Recurrent,
        weights: dict[str, Array],
        inputs: dict[str, Array],
        last_rounding: float = 0.0,  # the error of rounding a result to a narrower type
    ) -> None:
        self._last_rounding = last_rounding
        self._call, self._weights, self._inputs = call, weights, inputs
        self._plain: dict[float, dict[str, float]] = {}
        self.want = self._run(weights, inputs, "float64")

    def judge(self, got: Results, expected: list[str]) -> None:
        """Raise `Wrong` for the first result that is off, or missing from the expected ones."""
        for name, want in self.want.items():
            if name in got:
                self._judge(name, got[name], want)
            elif name in expected:
                raise compare.missing(name)

    def may_overflow(self, name: str) -> bool:
        """Whether the result is so near the end of its type's range that no value can be asked."""
        return bool(self._overflowing & {name, "y", *self._call.cell.states})

    def _judge(self, name: str, got: Array, want: Array) -> None:
        if self._call.has_nan and name.startswith("grad_") and got.shape == want.shape:
            got = np.where(np.isnan(want), want, got)  # skipped work need not spread a NaN
        error = self._error(name, got, want)
        limit = TOLERANCE[np.dtype(self._call.dtype)] + self._last_rounding
        if error <= limit:
            return
        for allowance in self._allowances(name) if np.isfinite(error) else ():
            limit = max(limit, allowance + self._last_rounding)
            if error <= limit:
                return
        if got.shape != want.shape or not self.may_overflow(name):
            unit = compare.unit_of(name, self._call.gradient_exponent)
            compare.require_close(name, got, want, limit, lambda: self._known_faults(name), unit)

    def _error(self, name: str, got: Array, want: Array) -> float:
        return compare.error(got, want, compare.unit_of(name, self._call.gradient_exponent))

    def _allowances(self, name: str) -> Iterator[float]:
        """Errors that rounding alone can cause on this case. Each costs more runs."""
        call = self._call
        precision = float(np.finfo(call.dtype).eps / np.finfo(np.float32).eps)
        sizes = [*call.scales.values(), *(abs(value) for _, value in call.outliers.values())]
        for nudge in _NUDGES + _FINE_NUDGES * (max(sizes, default=0) >= _HUGE):
            yield _SLACK * precision * self._plain_errors(nudge)[name]
        if call.cell.is_piecewise_linear and name.startswith("grad_"):
            for probe, sign in itertools.product(range(_KINK_PROBES), (1, -1)):
                weights = self._moved(f"kink {probe}", sign * precision * _KINK_DISTANCE)
                beyond = self._run(weights, self._inputs, "float64")[name]
                if np.isfinite(change := self._error(name, beyond, self.want[name])):
                    yield 2 * change

    def _plain_errors(self, nudge: float) -> dict[str, float]:
        """What a plain float32 run loses on the case, with its weights moved by this share."""
        if nudge not in self._plain:
            weights = {n: w.astype("float32") for n, w in self._moved(str(nudge), nudge).items()}
            plain, exact = (self._run(weights, self._inputs, d) for d in ("float32", "float64"))
            errors = {name: self._error(name, plain[name], exact[name]) for name in exact}
            self._plain[nudge] = {name: e if np.isfinite(e) else 0 for name, e in errors.items()}
        return self._plain[nudge]

    def _moved(self, key: str, share: float) -> dict[str, Array]:
        return {
            name: data * (1 + uniform(f"{key}/{name}", data.shape, share, "float64"))
            for name, data in self._weights.items()
        }

    @functools.cached_property
    def _overflowing(self) -> set[str]:
        """The results that overflow in a plain run on larger inputs, biases and gradients."""
        dtype = self._call.dtype

        def larger(name: str, data: Array) -> Array:
            if data.dtype.kind != "f" or name.startswith("weight"):
                return data
            largest = float(np.finfo(dtype).max)
            clipped: Array = np.clip(data.astype(np.float64) * _HEADROOM, -largest, largest)
            return clipped

        weights, inputs = (
            {name: larger(name, data) for name, data in arrays.items()}
            for arrays in (self._weights, self._inputs)
        )
        return {
            name
            for name, result in self._run(weights, inputs, dtype).items()
            if (~np.isfinite(result) & ~(np.isnan(self.want[name]) & self._call.has_nan)).any()
        }

    def _known_faults(self, name: str) -> dict[str, Array]:
        """What some well-known faults would give for a result."""
        call, want = self._call, self.want[name]
        if layer := re.search(r"_l(\d+)", name):
            mirrored = name.replace(layer[0], f"_l{call.num_layers - 1 - int(layer[1])}")
            other = name.removesuffix("_reverse") if "_reverse" in name else f"{name}_reverse"
            names = {"layers reversed": mirrored, "directions swapped": other}
            return {fault: self.want[n] for fault, n in names.items() if n in self.want}
        if name in ("y", "grad_x"):
            return {"time reversed": np.flip(want, int(call.batch_first and not call.unbatched))}
        layers = want.reshape(call.num_layers, call.directions, *want.shape[1:])
        return {
            "layers reversed": layers[::-1].reshape(want.shape),
            "directions swapped": layers[:, ::-1].reshape(want.shape),
        }

    def _run(self, weights: dict[str, Array], inputs: dict[str, Array], dtype: str) -> Results:
        call, cell = self._call, self._call.cell
        given = self._rows(inputs, lambda data: data[:, None])
        run = Run(
            CELLS[call.kind],
            weights,
            given["x"],
            [given.get(name) for name in cell.initial_states],
            given.get("lengths"),
            given.get("resets"),
            batch_first=call.batch_first and not call.unbatched,
            dropout=call.dropout if call.drops else 0.0,
            seed=call.dropout_seed,
            dtype=dtype,
        )
        results = {"y": run.y, **dict(zip(cell.states, run.final, strict=True))}
        if call.mode != "inference":
            grad_y, *grad_state = map(given.get, cell.gradients)
            dx, d_state, dw = run.backward(grad_y, grad_state)
            found = {"x": dx, **dict(zip(cell.initial_states, d_state, strict=True)), **dw}
            results |= {f"grad_{name}": value for name, value in found.items()}
        return self._rows(results, lambda data: data[:, 0])

    def _rows(self, arrays: Results, change: Callable[[Array], Array]) -> Results:
        """Add or remove the axis of rows, which the reference needs and an unbatched call lacks."""
        if not self._call.unbatched:
            return arrays
        return {
            name: change(data) if name.removeprefix("grad_") in _WITH_ROWS else data
            for name, data in arrays.items()
        }
