"""Checks `Scan` on a random cell against the cell's own loop in float64."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

import metalrnn.torch as mt
from metalrnn._tools.fuzz import compare
from metalrnn._tools.fuzz.arrays import uniform
from metalrnn._tools.fuzz.case import RandomCell
from metalrnn._tools.fuzz.cell_source import source
from metalrnn._tools.fuzz.plain_loop import plain_loop
from metalrnn._tools.fuzz.protocol import Refused, Results
from metalrnn.backend.accuracy import TOLERANCE
from metalrnn.backend.traced.graph import TooLarge
from metalrnn.torch._scan.values import replaced

_PLAIN_RUNS = 16
_ALLOWANCE = 4  # times the worst error of those runs
_NOISE = 8  # in each of their steps, in units of the last place


def check_cell(device: str, call: RandomCell) -> None:
    dtype = getattr(torch, call.dtype)
    want = _plain(call, torch.float64, lambda value: value)
    home = "cuda" if device == "cuda" and torch.cuda.is_available() else "cpu"
    setup, forward, results = source(call)
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):  # for `preferring`
        try:
            got = _results(_run(f"{setup}\n{forward}\n{results}", dtype, home, backend=device))
        except NotImplementedError as error:
            if isinstance(error.__context__, TooLarge):  # any other refusal is a finding
                raise Refused("room for a cell past Scan's limits") from None
            raise
    tolerance = TOLERANCE[np.dtype(call.dtype)]
    if all(compare.error(got[name], want[name]) <= tolerance for name in want):
        return

    # The cell may be ill-conditioned, or rounding may carry a value across a threshold.
    generator = torch.Generator().manual_seed(0)

    def rounded(value: Tensor) -> Tensor:
        noise = 2 * torch.rand(value.shape, dtype=dtype, generator=generator) - 1
        return value + value * noise * _NOISE * torch.finfo(dtype).eps

    plain = [_plain(call, dtype, rounded) for _ in range(_PLAIN_RUNS)]
    for name, wanted in want.items():
        worst = max(compare.error(run[name], wanted) for run in plain)
        compare.require_close(name, got[name], wanted, max(tolerance, _ALLOWANCE * worst))


def _run(text: str, dtype: torch.dtype, home: str, **more: Any) -> dict[str, Any]:
    names = {"__name__": "cell", "torch": torch, "F": torch.nn.functional, "mt": mt}
    names |= {"uniform": uniform, "dtype": dtype, "home": home, **more}
    exec(text, names)
    return names


def _results(names: dict[str, Any]) -> Results:
    return {name: tensor.detach().cpu().numpy() for name, tensor in names["results"].items()}


def _plain(call: RandomCell, dtype: torch.dtype, rounded: Callable[[Tensor], Tensor]) -> Results:
    def swapped(tensor: Tensor) -> Tensor:
        return tensor.transpose(0, 1) if call.batch_first else tensor

    setup, _, results = source(call, "rounded({})")
    names = _run(setup, dtype, "cpu", rounded=rounded)
    y, names["final"] = plain_loop(
        lambda x, state, *rest: names["cell"](x, tuple(map(rounded, state)), *rest),
        tuple(rounded(swapped(part).where(~swapped(part).isnan(), 0)) for part in names["x"]),
        names["state"],
        *names["constants"],
        output=names["output"],
        reverse=call.reverse,
        lengths=call.lengths,
        resets=replaced(names["resets"], Tensor, swapped),
    )
    names["y"] = replaced(y, Tensor, swapped)
    exec(results, names)
    return _results(names)
