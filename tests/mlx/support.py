"""Our layers beside `mlx.nn`'s, which are the oracle."""

from functools import partial
from itertools import pairwise

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

import metalrnn.mlx as mm
from metalrnn.backend import cells
from metalrnn.backend.gpu import gemm
from metalrnn.backend.gpu.rnn import loops
from tests.support import assert_close

GPUS = ["emulator", *["gpu"] * mx.metal.is_available()]
KINDS = {
    "lstm": (nn.LSTM, mm.LSTM),
    "gru": (nn.GRU, mm.GRU),
    "tanh": (nn.RNN, mm.RNN),
    "relu": (partial(nn.RNN, nonlinearity=nn.relu), partial(mm.RNN, nonlinearity=nn.relu)),
}
T, B, I, H = 6, 4, 3, 5


def kernels(loop):
    """The names of the first products, and of each cell's first time loops of one sort."""
    products = [gemm.kernels(entry)[0].shader for entry in ("rnn_inputs", "rnn_gradients")]
    time_loops = [
        next(shader for shader in loops.shaders(which, cell) if shader.entry.endswith(loop))
        for which in ("forward", "backward")
        for cell in cells.BY_NAME.values()
    ]
    return [shader.name for shader in products + time_loops]


def twins(kind, backend, I=I, H=H, **options):
    """MLX's layer, and ours with the same weights."""
    theirs, ours = KINDS[kind]
    theirs, ours = theirs(I, H, **options), ours(I, H, backend=backend, **options)
    return theirs, ours.update(theirs.parameters())


def normal(*shape):
    return mx.random.normal(shape)


def random_arguments(kind, batch=(B,), T=T, I=I, H=H):
    """x and the initial state."""
    return [normal(*batch, T, I), *(normal(*batch, H) for _ in range(1 + (kind == "lstm")))]


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def loss_of(results):
    """It gives each element of each result a gradient of its own."""
    ramps = (mx.arange(r.size).reshape(r.shape) + n for n, r in enumerate(as_tuple(results)))
    return sum((r * mx.cos(ramp)).sum() for r, ramp in zip(as_tuple(results), ramps, strict=True))


def pure(layer, call=None):
    """The layer as a function of its parameters and its arguments."""

    def function(parameters, *arguments):
        before = layer.parameters()
        layer.update(parameters)
        results = (call or layer)(*arguments)
        layer.update(before)
        return results

    return function


def with_gradients(layer, arguments, call=None):
    """The results, and the gradients of the parameters and of the arguments."""

    def loss(parameters, arguments):
        results = pure(layer, call)(parameters, *arguments)
        return loss_of(results), results

    (_, results), gradients = mx.value_and_grad(loss, (0, 1))(layer.parameters(), arguments)
    return results, gradients


def by_pieces(layer, x, *state, lengths, resets, reverse=False):
    """What the keywords mean: `mlx.nn`'s layer on each piece of each row, with zeros after it."""
    rows, time = [], slice(None, None, -1 if reverse else 1)
    for b, length in enumerate(lengths):
        edges = sorted({0, length, *np.flatnonzero(resets[b, :length]).tolist()})
        pieces = []
        for start, end in pairwise(edges):
            has_state = end == length if reverse else start == 0 and not resets[b, 0]
            results = layer(x[b, start:end][time], *(s[b] for s in state if has_state))
            pieces.append([result[time] for result in as_tuple(results)])
        pieces.append([mx.zeros((x.shape[1] - length, layer.hidden_size))] * len(state))
        rows.append([mx.concatenate(list(parts)) for parts in zip(*pieces, strict=True)])
    return tuple(mx.stack(list(parts)) for parts in zip(*rows, strict=True))


def ragged(T=T):
    """Four rows: a whole one, an empty one, and resets at both ends and in the padding."""
    resets = np.zeros((4, T), bool)
    resets[0, [2, T - 1]] = resets[2, [0, T - 1]] = resets[3, 1] = True
    return {"lengths": [T, 0, T - 2, 3], "resets": resets}


def assert_trees_close(got, want):
    got, want = ([array for _, array in tree_flatten([tree])] for tree in (got, want))
    mx.eval(got, want)
    assert [(a.shape, a.dtype) for a in got] == [(a.shape, a.dtype) for a in want]
    for number, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        assert_close(np.array(ours), np.array(theirs), name=f"array {number}")
