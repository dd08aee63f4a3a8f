"""What a recurrent call should give, and how close to it a target must come."""

import re
from collections.abc import Callable

import numpy as np

from metalrnn import refimpl
from metalrnn._tools.fuzz import compare
from metalrnn._tools.fuzz.arrays import Array, uniform
from metalrnn._tools.fuzz.case import Recurrent
from metalrnn._tools.fuzz.targets import Results
from metalrnn.backend.accuracy import TOLERANCE

# On an ill-conditioned case a target may be this many times as far off as a plain float32 run.
_SLACK = 16
# One run can be lucky in its rounding, so it is repeated with the weights moved a little.
_NUDGES = (0.0, *(2.0**-bits for bits in range(13, 6, -1)))

_WITH_ROWS = ("x", "y", "h", "c", "h0", "c0", "resets")


class Reference:
    def __init__(
        self, call: Recurrent, weights: dict[str, Array], inputs: dict[str, Array]
    ) -> None:
        self._call, self._weights, self._inputs = call, weights, inputs
        self._plain: dict[float, dict[str, float]] = {}
        self.want = self._run(weights, "float64")

    def judge(self, got: Results, expected: list[str]) -> None:
        """Raise `Wrong` for the first result that is off, or missing from the expected ones."""
        for name, want in self.want.items():
            if name in got:
                self._judge(name, got[name], want)
            elif name in expected:
                raise compare.missing(name)

    def _judge(self, name: str, got: Array, want: Array) -> None:
        if self._call.has_nan and name.startswith("grad_") and got.shape == want.shape:
            got = np.where(np.isnan(want), want, got)  # skipped work need not spread a NaN
        limit, error = TOLERANCE[np.dtype(self._call.dtype)], compare.error(got, want)
        if error <= limit:
            return
        precision = float(np.finfo(self._call.dtype).eps / np.finfo(np.float32).eps)
        for nudge in _NUDGES if np.isfinite(error) else ():
            limit = max(limit, _SLACK * precision * self._plain_errors(nudge)[name])
            if error <= limit:
                return
        compare.require_close(name, got, want, limit, lambda: self._known_faults(name))

    def _plain_errors(self, nudge: float) -> dict[str, float]:
        """What a plain float32 run loses on the case, with its weights moved by this share."""
        if nudge not in self._plain:
            weights = {
                name: (data * (1 + uniform(f"{nudge}/{name}", data.shape, nudge))).astype("float32")
                for name, data in self._weights.items()
            }
            plain, exact = self._run(weights, "float32"), self._run(weights, "float64")
            errors = {name: compare.error(plain[name], exact[name]) for name in exact}
            self._plain[nudge] = {name: e if np.isfinite(e) else 0 for name, e in errors.items()}
        return self._plain[nudge]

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

    def _run(self, weights: dict[str, Array], dtype: str) -> Results:
        call = self._call
        given = self._rows(self._inputs, lambda data: data[:, None])
        state = (given.get("h0"), given.get("c0")) if call.kind == "lstm" else given.get("h0")
        arguments = (weights, given["x"], state, given.get("lengths"), given.get("resets"))
        options = {
            "batch_first": call.batch_first and not call.unbatched,
            "dropout": call.dropout if call.drops else 0.0,
            "seed": call.dropout_seed,
            "dtype": dtype,
        }
        y, final = getattr(refimpl, f"{call.kind}_forward")(*arguments, **options)
        results = (
            {"y": y, "h": final[0], "c": final[1]} if call.kind == "lstm" else {"y": y, "h": final}
        )
        if call.mode != "inference":
            options |= {name: given[name] for name in call.gradients}
            g = getattr(refimpl, f"{call.kind}_backward")(*arguments, **options)
            found = {"x": g.x, "h0": g.h0, **({"c0": g.c0} if "c" in results else {}), **g.weights}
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
