"""Trials of the kernel API: on NumPy arrays for the CPU, and on resident tensors for a GPU."""

import functools
from collections.abc import Callable
from typing import Any, get_args

import numpy as np

import metalrnn as mr
from metalrnn._tools.bench.cases import Case, Floats, data
from metalrnn._tools.bench.runner import PreparedCall
from metalrnn.backend import registry
from metalrnn.backend.gpu.rnn import loops
from metalrnn.backend.gpu.runtime import Runtime
from metalrnn.backend.preference import IN_TURN, preferring


def recurrent(
    case: Case, device: str, training: bool, weight_dtype: str | None = None
) -> PreparedCall:
    def place(array: Floats) -> Any:
        return array if device == "cpu" else mr.asarray(array, device=device)

    given, lengths = data(case), case.lengths()
    sizes = case.I, case.H, case.layers
    types: dict[str, Any] = {"dtype": case.dtype, "weight_dtype": weight_dtype}
    lstm = mr.LSTM(*sizes, bidirectional=case.directions == 2, device=device, **types)
    lstm.load_state_dict(given.weights)
    x, grad_y, h0, c0 = map(place, (given.x, given.grad_y, *given.state))

    def infer() -> Any:
        return lstm(x, (h0, c0), lengths)

    def train() -> Any:
        y, _, tape = lstm.forward(x, (h0, c0), lengths)
        return y, lstm.backward(tape, grad_y)

    def results(returned: Any) -> dict[str, Floats]:
        y, rest = returned
        named = {"x": rest.x, **rest.weights} if training else {"h": rest[0], "c": rest[1]}
        return {name: np.asarray(values) for name, values in {"y": y, **named}.items()}

    return PreparedCall(_finished(train if training else infer, device), results)


in_float16 = functools.partial(recurrent, weight_dtype="float16")
in_int8 = functools.partial(recurrent, weight_dtype="int8")


def layers_in_turn(case: Case, device: str, training: bool) -> PreparedCall:
    return recurrent(case, device, training)._replace(settings=lambda: preferring(IN_TURN))


def on_matrix_tiles(case: Case, device: str, training: bool) -> PreparedCall:
    cell = case.network().first.cell
    names = [loops.variant_of(which, cell, loops.MATRICES).name for which in get_args(loops.Pass)]
    return recurrent(case, device, training)._replace(settings=lambda: preferring(*names))


def matmul(case: Case, device: str, training: bool) -> PreparedCall:
    """The first layer's input product, (T * B, I) by (I, 4 * H)."""
    given = data(case)
    a = mr.asarray(given.x.reshape(-1, case.I), device=device)
    b = mr.asarray(given.weights["weight_ih_l0"].T.copy(), device=device)
    return PreparedCall(
        _finished(lambda: a @ b, device), lambda product: {"y": np.asarray(product)}
    )


def _finished(call: Callable[[], Any], device: str) -> Callable[[], Any]:
    runtime = registry.get(device)
    if not isinstance(runtime, Runtime):
        return call
    synchronize = runtime.launcher.synchronize

    def call_and_wait() -> Any:
        result = call()
        synchronize()
        return result

    return call_and_wait
