"""The Python loop that `metalrnn.torch.Scan` stands for, with each of its options."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from metalrnn.torch._scan.trace import nested
from metalrnn.torch._scan.values import leaves, replaced


def plain_loop(
    cell: Callable[..., Any],
    x: Any,
    state: Any,
    *constants: Any,
    output: Callable[..., Any] | None = None,
    reverse: bool = False,
    lengths: Sequence[int] | None = None,
    resets: Tensor | None = None,
) -> tuple[Any, Any]:
    """On CPU tensors. x is time-major, and its padding is finite."""
    T, B = next(leaves(x, Tensor)).shape[:2]
    ends = torch.as_tensor([T] * B if lengths is None else lengths)
    ys = {}
    for t in reversed(range(T)) if reverse else range(T):
        if resets is not None and (cut := t + reverse) < T:
            state = _rows_of(~resets[cut] | (cut >= ends), state)
        new = cell(nested(x, [part[t] for part in leaves(x, Tensor)]), state, *constants)
        ys[t] = _rows_of(t < ends, output(new) if output else next(leaves(new, Tensor)))
        state = _rows_of(t < ends, new, state)
    by_output = zip(*(leaves(ys[t], Tensor) for t in range(T)), strict=True)
    return nested(ys[0], [torch.stack(steps) for steps in by_output]), state


def _rows_of(which: Tensor, nest: Any, otherwise: Any = None) -> Any:
    """Some rows of each tensor, and for the rest those of another, or zeros."""
    others = leaves(
        replaced(nest, Tensor, torch.zeros_like) if otherwise is None else otherwise, Tensor
    )
    return replaced(
        nest, Tensor, lambda t: t.where(which.view(-1, *[1] * (t.dim() - 1)), next(others))
    )
