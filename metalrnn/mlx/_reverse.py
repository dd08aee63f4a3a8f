"""Runs a layer backwards in time, by turning its sequences round before and after."""

from collections.abc import Callable

import mlx.core as mx

from metalrnn.mlx._call import Inputs


def in_reverse(run: Callable[[Inputs], list[mx.array]], inputs: Inputs) -> list[mx.array]:
    """Each row starts from its own last step, and its padding stays where it is."""
    T = inputs["x"].shape[-2]
    times = None
    if "lengths" in inputs:
        steps, lengths = mx.arange(T), mx.clip(inputs["lengths"], 0, T)[..., None]
        times = mx.stop_gradient(mx.where(steps < lengths, lengths - 1 - steps, steps))[..., None]

    def turned(sequence: mx.array) -> mx.array:
        return sequence[..., ::-1, :] if times is None else mx.take_along_axis(sequence, times, -2)

    changed = {"x": turned(inputs["x"])}
    if "resets" in inputs:  # a reset at t cuts between t - 1 and t, whichever way time runs
        resets = turned(inputs["resets"][..., None])[..., 0]
        changed["resets"] = mx.concatenate([mx.zeros_like(resets[..., :1]), resets[..., :-1]], -1)
    return [*map(turned, run(inputs | changed))]
