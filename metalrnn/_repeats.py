"""Serves a call on NumPy arrays that differs from earlier ones only in its values.

A stream makes thousands of those, and checking and carrying the arguments would cost three times
as much as the kernel.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from metalrnn._layers.operands import Axes
from metalrnn._network import Network
from metalrnn._shelf import Shelf
from metalrnn.backend.protocol import Array, Device, DType, HostArrays, Layer, Replay, State, Steps

_REMEMBERED = 16  # layouts of the arguments
_CONVERTED_SIZE = 1 << 16  # a larger array waits until the call has been checked

# x, h0, c0 and resets, unchecked.
Given = tuple[Any, ...]


def _decline(given: Given) -> None:
    """The replay of a call that has none."""


class Repeats:
    """The replays of one set of weights."""

    def __init__(self) -> None:
        self.latest: Replay = _decline
        self._shelf: Shelf[tuple[Hashable, Replay]] = Shelf(_REMEMBERED, _REMEMBERED)
        self._replays: dict[Hashable, Replay] = {}  # the shelf's, the newest for each key

    def search(self, given: Given) -> HostArrays | None:
        """y, h and c from the replay for these layouts, if one serves the call."""
        replay = self._replays.get(_layouts(given), _decline) if self._replays else _decline
        self.latest = replay
        return replay(given)

    def is_due(self, given: Given, dtype: DType) -> bool:
        """Take note of a call that has succeeded, and say whether to `record` it."""
        key = _layouts(given)
        if key is None or self._replays.get(key) is _decline:
            return False
        is_borrowed = all(a is None or (a.dtype == dtype and a.flags.aligned) for a in given[:3])
        return is_borrowed and self._shelf.is_due(key)

    def record(self, network: Network, axes: Axes, given: Given) -> None:
        replay = network.device.recorded(partial(_infer, network, axes), network.layers, given)
        self.latest = replay or _decline
        self._shelf.add((_layouts(given), replay or _decline))
        self._replays = dict(reversed(self._shelf.items))


def converted(given: Given, dtype: DType) -> Given:
    """Small NumPy arrays of other floats in the module's type, which is all that replays take."""
    floats = [
        a.astype(dtype) if type(a) is np.ndarray and _is_converted(a, dtype) else a
        for a in given[:3]
    ]
    return *floats, given[3]


def _is_converted(array: Array, dtype: DType) -> bool:
    return bool(array.dtype != dtype and array.dtype.kind == "f" and array.size <= _CONVERTED_SIZE)


def _layouts(given: Given) -> Hashable:
    """None unless each argument is None or a plain NumPy array with some elements."""
    layouts = []
    for array in given:
        if array is not None and not (type(array) is np.ndarray and array.size):
            return None
        layouts.append(None if array is None else (array.shape, array.strides))
    return tuple(layouts)


def _infer(
    network: Network, axes: Axes, device: Device, layers: Sequence[Layer], given: Sequence[Array]
) -> list[Array]:
    x, *state, resets = given
    steps = Steps(None, None if resets is None else axes.sequence_in(resets))
    initial = State(*(None if part is None else axes.state_in(part) for part in state))
    stand_in = Network(device, network.specs, layers)
    y, final, _ = stand_in.forward(axes.sequence_in(x), initial, steps, None, False)
    return [
        axes.sequence_out(y),
        *(None if part is None else axes.state_out(part) for part in final),
    ]
