"""The layers as functions of their weights, and the way from any call to its route."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from metalrnn import _checks
from metalrnn.backend import cells
from metalrnn.mlx import _arguments, _equations, _routes, _transforms
from metalrnn.mlx._call import Call, Inputs
from metalrnn.mlx._reverse import in_reverse


def lstm(
    x: mx.array,
    Wx: mx.array,
    Wh: mx.array,
    bias: mx.array | None = None,
    hidden: mx.array | None = None,
    cell: mx.array | None = None,
    *,
    lengths: Any = None,
    resets: Any = None,
    reverse: bool = False,
    training: bool = True,
    backend: str | None = None,
) -> tuple[mx.array, mx.array]:
    """What `LSTM` computes, for a class of your own: the hidden and cell states of every step.

    Args:
        x: (..., T, I).
        Wx: (4 * H, I), with the gates in the order i, f, g, o, as in MLX and torch.
        Wh: (4 * H, H).
        bias: (4 * H,). Torch's two biases are added up.
        hidden: (..., H). None is zeros.
        cell: (..., H). None is zeros.
        lengths: (...), the steps that each row has. The results are zero after them.
        resets: (..., T) booleans. A true at t cuts the sequence between t - 1 and t.
        reverse: Take each row from its last step to its first. The results stay in time order.
        training: Under a transform, keep the activations for a gradient. False suits compiled
            inference. A gradient then runs the forward pass again.
        backend: "cpu", "gpu" or "emulator". None follows MLX's default device.
    """
    call = Call(cells.LSTM, 1, True, _checks.flag("training", training))
    h, c = run(call, x, [(Wx, Wh, bias)], [[hidden], [cell]], lengths, resets, reverse, backend)
    return h, c


def gru(
    x: mx.array,
    Wx: mx.array,
    Wh: mx.array,
    b: mx.array | None = None,
    bhn: mx.array | None = None,
    hidden: mx.array | None = None,
    *,
    lengths: Any = None,
    resets: Any = None,
    reverse: bool = False,
    training: bool = True,
    backend: str | None = None,
) -> mx.array:
    """What `GRU` computes, for a class of your own: the hidden state of every step.

    Wx is (3 * H, I) and Wh is (3 * H, H), with the gates in the order r, z, n. b, (3 * H,), is
    added to the input's product, and bhn, (H,), to gate n's share of the recurrent one. The other
    arguments are those of `lstm`.
    """
    call = Call(cells.GRU, 1, False, _checks.flag("training", training))
    return run(call, x, [(Wx, Wh, b, bhn)], [[hidden]], lengths, resets, reverse, backend)[0]


def run(
    call: Call,
    x: Any,
    weights: Sequence[Sequence[Any]],
    states: Sequence[Sequence[Any]],
    lengths: Any,
    resets: Any,
    reverse: Any,
    backend: str | None,
    step: _equations.Step | None = None,
) -> list[mx.array]:
    """A call from its arguments as they were given. With a `step`, no kernel can serve it."""
    reverse, route = _checks.flag("reverse", reverse), _routes.find(backend)
    compute: Callable[[Inputs], list[mx.array]] = functools.partial(_transforms.run, route, call)
    if step:
        compute = functools.partial(_equations.run, call, step=step)
    with mx.stream(mx.cpu) if backend == "cpu" else contextlib.nullcontext():
        inputs, dtype = _arguments.floats(call, x, weights, states)
        may_read = route is not None and route.needs_values
        inputs |= _arguments.boundaries(inputs["x"], lengths, resets, may_read)
        results = in_reverse(compute, inputs) if reverse else compute(inputs)
        return [result.astype(dtype) for result in results]
