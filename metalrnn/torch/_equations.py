"""A call in plain torch operations, a step at a time, which autograd can differentiate at will.

It serves the derivatives that the kernels lack, and modules inside a cell that `Scan` traces. Its
dropout masks are the kernels'.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from metalrnn.backend.axes import PACKED
from metalrnn.backend.dropout import threshold_and_scale
from metalrnn.backend.program import FIRST_WEIGHT, LENGTHS
from metalrnn.torch import _cells
from metalrnn.torch._call import (
    Inputs,
    Options,
    check_alike,
    check_shapes,
    initial_state,
    results_as_given,
    time_major,
    transposed_counts,
    weights_by_layer,
)

_LOW_32 = 0xFFFFFFFF

_is_in_a_cell = ContextVar("is_in_a_cell", default=False)


@contextlib.contextmanager
def inside_a_cell() -> Iterator[None]:
    """While `Scan` runs a cell, whose operations it has to see."""
    token = _is_in_a_cell.set(True)
    try:
        yield
    finally:
        _is_in_a_cell.reset(token)


def is_a_cells_step(options: Options, inputs: Inputs) -> bool:
    """Whether this call is a single step, with no lengths or resets, inside such a cell."""
    if not _is_in_a_cell.get() or any(t is not None for t in inputs[LENGTHS:FIRST_WEIGHT]):
        return False
    x = inputs[0]
    check_shapes(options, inputs)
    check_alike(inputs, x.dtype, x.device)
    return len(time_major(options.axes, x)) == 1


class _Steps(NamedTuple):
    """Which rows take each step, and from which state."""

    valid: Tensor | None = None  # (T, B, 1) booleans, false in the padding
    resets: Tensor | None = None  # (T, B, 1) booleans
    batch_sizes: list[int] | None = None  # of packed input: step t has that many of the first rows


def run(options: Options, inputs: Inputs) -> list[Tensor]:
    """Those of y, h and c that the module has."""
    x, _, _, lengths, resets, seed = inputs[:FIRST_WEIGHT]
    x = time_major(options.axes, x)
    initial, steps = initial_state(options, inputs), _steps(options.axes, x, lengths, resets)
    if steps.valid is not None:
        x = torch.where(steps.valid, x, 0)  # the padding may hold NaN

    finals: list[list[Tensor]] = []
    for layer, directions in enumerate(weights_by_layer(options, inputs)):
        if layer and seed is not None:
            x = x * _dropout_mask(x, options.dropout, seed, layer - 1)
        outputs = []
        for reverse, weights in enumerate(directions):
            state = [part[len(finals)] for part in initial]
            y, final = _direction(options, weights, x, state, steps, bool(reverse))
            outputs.append(y)
            finals.append(final)
        x = torch.cat(outputs, -1)
    return results_as_given(options, x, [torch.stack(p) for p in zip(*finals, strict=True)])


def _steps(axes: str, x: Tensor, lengths: Tensor | None, resets: Tensor | None) -> _Steps:
    valid = None
    if lengths is not None and axes == PACKED:
        return _Steps(batch_sizes=[int(rows) for rows in transposed_counts(lengths.cpu())])
    if lengths is not None:
        times = torch.arange(x.shape[0], device=x.device)
        valid = times[:, None, None] < lengths.to(x.device).reshape(-1, 1)
    if resets is not None:
        resets = time_major(axes, resets.to(x.device).unsqueeze(-1))
        resets = resets if valid is None else resets & valid
    return _Steps(valid, resets)


def _direction(
    options: Options,
    weights: dict[str, Tensor],
    x: Tensor,
    state: list[Tensor],
    steps: _Steps,
    reverse: bool,
) -> tuple[Tensor, list[Tensor]]:
    """One direction's output, whose leading axes are those of x, and its final state."""
    step, (valid, resets, batch_sizes) = _cells.BY_NAME[options.cell].step, steps
    products = linear(x, weights["weight_ih"], weights.get("bias_ih"))
    from_x = products.squeeze(1).split(batch_sizes) if batch_sizes else products.unbind()
    T, outputs = len(from_x), []
    for t in reversed(range(T)) if reverse else range(T):
        cut = t + 1 if reverse else t  # a reset at t cuts between t - 1 and t
        if resets is not None and cut < T:
            state = [torch.where(resets[cut], 0, part) for part in state]
        old = [part[: batch_sizes[t]] for part in state] if batch_sizes else state
        from_h = linear(old[0], weights["weight_hh"], weights.get("bias_hh"))
        new = list(step(from_x[t], from_h, *old))
        if options.proj_size:
            new[0] = linear(new[0], weights["weight_hr"])
        outputs.append(new[0])
        pairs = zip(new, state, strict=True)
        if batch_sizes:
            state = [torch.cat([part, before[len(part) :]]) for part, before in pairs]
        else:
            state = new if valid is None else [torch.where(valid[t], *pair) for pair in pairs]
    if not outputs:
        return x.new_zeros(0, *state[0].shape), state
    outputs = outputs[::-1] if reverse else outputs
    y = torch.cat(outputs).unsqueeze(1) if batch_sizes else torch.stack(outputs)
    return y if valid is None else torch.where(valid, y, 0), state


def _dropout_mask(x: Tensor, probability: float, seed: Tensor, layer: int) -> Tensor:
    """The hash of docs/equations.md. Torch has no uint32 arithmetic, so it masks int64."""
    seed = seed.to(x.device)
    t, b, f = (torch.arange(size, device=x.device) for size in x.shape)
    z = torch.zeros((), dtype=torch.int64, device=x.device)
    for word in seed & _LOW_32, (seed >> 32) & _LOW_32, layer, t[:, None, None], b[:, None], f:
        z = ((z ^ word) + 0x9E3779B9) & _LOW_32
        z = ((z ^ (z >> 16)) * 0x85EBCA6B) & _LOW_32
        z = ((z ^ (z >> 13)) * 0xC2B2AE35) & _LOW_32
        z = z ^ (z >> 16)
    threshold, scale = threshold_and_scale(probability)
    return ((z >> 8) >= threshold).to(x.dtype) * scale
