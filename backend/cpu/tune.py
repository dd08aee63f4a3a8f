"""Measures whether the BLAS wins the large time-independent products on this machine."""

import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from metalrnn.backend import registry, selfcheck
from metalrnn.backend.cpu import choice, threads
from metalrnn.backend.cpu.choice import Call, Method
from metalrnn.backend.cpu.plan import plan
from metalrnn.backend.errors import DeviceError
from metalrnn.backend.parameters import layer_weights, named_shapes
from metalrnn.backend.preference import preferring
from metalrnn.backend.protocol import Array, LayerSpec, State, Steps
from metalrnn.backend.resources import tuning

Timing = tuple[str, dict[str, float], str]  # what was timed, each candidate's seconds, the winner

_T, _B, _SIZE = 32, 32, 384
_ROUNDS = 5
_MARGIN = 1.05  # the BLAS's threads can get in the way of others, so it must win clearly
_SETTLE_SECONDS = 0.15  # for the last candidate's threads to stop spinning


def tune(progress: Callable[[Sequence[Call]], Iterable[Call]] = iter) -> list[Timing]:
    """Time whole layers with each method, and store the winners. `progress` wraps the steps."""
    specs = [LayerSpec("lstm", _SIZE, _SIZE, 0, 1, True, np.dtype(name)) for name in ("f4", "f8")]
    calls = [Call(spec, _T, _B, back, not back, back) for spec in specs for back in (False, True)]
    timings = [_compare(call) for call in progress(calls)]
    tuning.save(*choice.tuning_identity(), {what: winner for what, _, winner in timings})
    choice.tuned.cache_clear()
    plan.cache_clear()
    return timings


def _compare(call: Call) -> Timing:
    split = choice.choose(call, threads.count_for_call(), threads.cores(), frozenset()).split
    methods: list[Method] = [m for m, s in choice.ways() if s == split and m != "in_place"]
    kernels = {m: choice.kernel_name(call.spec.cell, call.backward, m, split) for m in methods}
    for kernel in kernels.values():
        with preferring(kernel):
            small = call.spec._replace(input_size=70, hidden_size=37)
            if cause := selfcheck.layer_failure(registry.get("cpu"), small, T=7, B=9):
                raise DeviceError(f"the CPU kernel {kernel} is wrong on this machine: {cause}")

    run = _pass_of(call)
    seconds: dict[str, float] = {}
    for method, kernel in [*kernels.items()] * 2:
        time.sleep(_SETTLE_SECONDS)
        with preferring(kernel):
            best = min(_seconds(run) for _ in range(_ROUNDS))
        seconds[method] = min(best, seconds.get(method, best))
    winner = "blas" if seconds.get("blas", np.inf) * _MARGIN < seconds["packed"] else "packed"
    return choice.tuning_key(call.spec, call.backward), seconds, winner


def _seconds(run: Callable[[], None]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _pass_of(call: Call) -> Callable[[], None]:
    spec, device, rng = call.spec, registry.get("cpu"), np.random.default_rng(0)

    def random(*shape: int) -> Array:
        return device.upload(rng.uniform(-1, 1, shape) / _SIZE**0.5, spec.dtype)

    weights, grads = (
        layer_weights({name: random(*s) for name, s in named_shapes([spec]).items()}, spec, 0)
        for _ in range(2)
    )
    layer, none = device.layer(spec, weights, frozen=True), State(None, None)
    x, y, grad_x = (random(_T, _B, _SIZE) for _ in range(3))
    final = State(random(1, _B, _SIZE), random(1, _B, _SIZE))
    saved = device.empty((_T, _B, device.saved_width(spec)), spec.dtype)
    inputs = x, none, Steps(None, None)
    layer.forward(*inputs, y, final, saved)
    if call.backward:
        return lambda: layer.backward(*inputs, saved, y, none, grad_x, none, grads)
    return lambda: layer.forward(*inputs, y, final, None)
