"""Compares a few fused steps with the cell itself, in values and gradients, after each trace."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from metalrnn.backend import accuracy
from metalrnn.torch._scan import fused
from metalrnn.torch._scan.fused import Loop
from metalrnn.torch._scan.refusals import MIXES_ROWS, first_line, refusal
from metalrnn.torch._scan.trace import Forms, Tensors, Trace, nested
from metalrnn.torch._scan.values import Level, leaves, replaced

_STEPS = 3
# Rounding can put a value on the other side of a threshold. That does not happen every time.
_ATTEMPTS = 3
# A backward that clips is applied to a weight's whole gradient, and not to each step's share. Large
# gradients show the difference.
_GRADIENT_SIZE = 1024.0


def check(forms: Forms, loop: Loop, given: Tensors) -> None:
    _refuse_mixing(loop.trace, given)
    generator = torch.Generator().manual_seed(0)
    floats = {tensor.dtype for tensor in given.flat() if tensor.is_floating_point()}
    tolerance = _tolerance(floats)
    for _ in range(_ATTEMPTS):
        what, error = _largest_error(forms, loop, given, generator)
        if error <= tolerance:
            return
    raise refusal(
        "this cell",
        f"{_STEPS} fused steps differ from the cell's own by {error:.2g} in {what}. Check that it "
        "does the same in every call, and that any custom backward of a weight is linear",
        first_line(forms.cell),
    )


@torch.no_grad()
def _refuse_mixing(trace: Trace, given: Tensors) -> None:
    """In what is hoisted. Two steps are the same but for a row of NaN, which must not spread."""
    B, pairs = len(given.state[0]), [torch.stack([x[0], x[0]]) for x in given.x]
    for pair in pairs:
        if pair.is_floating_point():
            pair[1, 0] = torch.nan
    known = dict(zip(trace.inputs.flat(), given._replace(x=pairs).flat(), strict=True))
    known = trace.hoisted.run(known)

    def spread(pair: Tensor) -> Tensor:
        return pair[1].isnan() & ~pair[0].isnan()

    values = [v for call in trace.hoisted.calls for v in call.outputs if v.level is Level.STEP]
    # An empty result may lack the time axis, as the scratch buffer of logsigmoid does on a GPU.
    mixed = [v for v in values if v.size and int(spread(known[v]).sum()) * B > v.size]
    mixed += [own.value for own in trace.steps if spread(fused.by_row(own, known, B))[1:].any()]
    if mixed and (call := mixed[0].call):
        raise refusal(call.name, MIXES_ROWS, call.line)


def _tolerance(floats: set[torch.dtype]) -> float:
    """It is there to find a wrong trace, not to measure rounding."""
    if any(dtype.itemsize < 4 for dtype in floats):
        return 0.25
    return 1e-2 if torch.float32 in floats else 1e-5


class _Substituting(TorchFunctionMode):
    """Hands the cell copies of its parameters, so that their hooks do not see our gradients."""

    def __init__(self, originals: Sequence[Tensor], copies: Sequence[Tensor]) -> None:
        super().__init__()
        self._copies = {id(tensor): copy for tensor, copy in zip(originals, copies, strict=True)}

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        def copy(tensor: Tensor) -> Tensor:
            return self._copies.get(id(tensor), tensor)

        keywords = {key: replaced(item, Tensor, copy) for key, item in (kwargs or {}).items()}
        return func(*replaced(args, Tensor, copy), **keywords)


def _largest_error(
    forms: Forms, loop: Loop, given: Tensors, generator: torch.Generator
) -> tuple[str, float]:
    def noise(like: Tensor) -> Tensor:
        return torch.rand(like.shape, generator=generator, device="cpu").to(like)

    def near(tensor: Tensor) -> Tensor:
        """Not zero, and positive where it was, so that it stays in the cell's domain."""
        return tensor + noise(tensor) / 8 if tensor.is_floating_point() else tensor

    training, B = loop.trace.gradients is not None, len(given.state[0])
    x = [torch.stack([own[t % len(own)] for t in range(_STEPS)]) for own in given.x]
    samples = Tensors([*map(near, x)], [*map(near, given.state)], given.constants, given.parameters)
    inputs = Tensors(
        *(
            [_leaf(tensor, value.differentiable) for tensor, value in zip(*pair, strict=True)]
            for pair in zip(samples, loop.trace.inputs, strict=True)
        )
    )
    y, final = fused.run(loop, inputs)
    with _Substituting(given.parameters, inputs.parameters):
        want_y, want_final = _plain_loop(forms, inputs)

    rows = torch.randint(B, (2,), generator=generator, device="cpu").to(final[0].device)
    got = [part[:, rows] for part in y] + [part[rows] for part in final]
    want = [part[:, rows] for part in want_y] + [part[rows] for part in want_final]
    errors = [("the results", _error(a, b)) for a, b in zip(got, want, strict=True)]
    if training:
        hoisted = loop.trace.hoisted.calls
        may_clip = any(c.name == "custom" and c.outputs[0].level is Level.FIXED for c in hoisted)
        size = _GRADIENT_SIZE if may_clip and final[0].itemsize >= 4 else 1.0
        seeds = [
            (noise(tensor) - 0.5) * size if tensor.is_floating_point() else None for tensor in got
        ]
        # A custom function takes a parameter itself, past the substitution.
        sources = [tensor for tensor in inputs.flat() if tensor.requires_grad]
        originals = [tensor for tensor in given.parameters if tensor.requires_grad]
        found, wanted = (
            _gradients(got, seeds, sources),
            _gradients(want, seeds, sources + originals),
        )
        for index in range(len(originals)):
            wanted[len(sources) - len(originals) + index] += wanted[len(sources) + index]
        pairs = zip(found, wanted, strict=False)
        errors += [("the gradients", _error(a, b)) for a, b in pairs]
    return max(errors, key=lambda pair: pair[1])


def _leaf(tensor: Tensor, requires_grad: bool) -> Tensor:
    """An inference tensor has to be copied before autograd can save it."""
    own = tensor.detach()
    return (own.clone() if own.is_inference() else own).requires_grad_(requires_grad)


def _plain_loop(forms: Forms, inputs: Tensors) -> tuple[list[Tensor], list[Tensor]]:
    state, steps = nested(forms.state, inputs.state), []
    for t in range(_STEPS):
        y, state = forms.step([x[t] for x in inputs.x], state, inputs.constants)
        steps.append([*leaves(y, Tensor)])
    return [torch.stack(own) for own in zip(*steps, strict=True)], [*leaves(state, Tensor)]


def _gradients(
    results: list[Tensor], seeds: list[Tensor | None], sources: list[Tensor]
) -> list[Tensor]:
    pairs = [pair for pair in zip(results, seeds, strict=True) if pair[0].requires_grad]
    if not pairs:
        return [*map(torch.zeros_like, sources)]
    outputs, grads = zip(*pairs, strict=True)
    found = torch.autograd.grad(outputs, sources, grads, allow_unused=True)
    return [
        torch.zeros_like(s) if g is None else g.clone() for s, g in zip(sources, found, strict=True)
    ]


def _error(got: Tensor, want: Tensor) -> float:
    """Only where the cell itself is finite."""
    a, b = (tensor.detach().cpu().double().numpy() for tensor in (got, want))
    return float(np.nan_to_num(accuracy.error(a[np.isfinite(b)], b[np.isfinite(b)]), nan=np.inf))
