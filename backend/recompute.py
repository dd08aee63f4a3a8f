"""A layer's passes for `recompute=True`, planned from any device's ordinary passes.

Each direction takes its steps in windows, and keeps only the state that enters each window. The
backward pass goes through the windows from last to first. It runs a window forward again from that
state, now saving its activations, and then back.

A window is a call of a layer with one direction and no packing. So the reverse direction and packed
input are copied into that form, a window at a time: see `protocol.Window`.
"""

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from metalrnn.backend.arrays import View
from metalrnn.backend.layout import Layout
from metalrnn.backend.program import Builder
from metalrnn.backend.protocol import (
    Boundaries,
    Device,
    LayerGradients,
    LayerInputs,
    State,
    Window,
    WindowCopy,
)
from metalrnn.backend.spec import LayerSpec, Weights

# With so many, a window's activations are smaller than y. More would add launches and save little.
MAX_WINDOWS = 16

_UNBOUNDED = Boundaries(None, None)


def checkpoints_shape(spec: LayerSpec, B: Any) -> tuple[Any, ...]:
    """h and c side by side, for each window but the first. A tracer need not know T for it."""
    return MAX_WINDOWS - 1, spec.directions * B, sum(spec.state_sizes())


def check_size(
    device: Device, spec: LayerSpec, T: int, B: int, training: bool, recompute: bool
) -> None:
    """`Device.check_size` for a dense call. With `recompute`, only a window has activations."""
    device.check_size(spec, T, B, training and not recompute)
    if recompute and T:
        device.check_size(spec._replace(directions=1), math.ceil(T / _window_count(T)), B, True)


class Recomputing:
    """Stands in for a device's `Planner.forward` and `backward`, with checkpoints as `saved`."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def forward(
        self,
        builder: Builder,
        layer: LayerInputs,
        packed: View | None,
        y: View,
        final: State,
        saved: View | None,
        every_c: View | None = None,
    ) -> None:
        assert saved and not every_c
        for direction in self._directions(builder, layer, saved):
            direction.forward(y, final)

    def backward(
        self,
        builder: Builder,
        layer: LayerInputs,
        saved: View,
        grad_y: View | None,
        grad_final: State,
        gradients: LayerGradients,
        grad_every_c: View | None = None,
    ) -> None:
        assert not grad_every_c
        for direction in self._directions(builder, layer, saved):
            direction.backward(grad_y, grad_final, gradients)

    def _directions(
        self, builder: Builder, layer: LayerInputs, checkpoints: View
    ) -> Iterator["_Direction"]:
        for index in range(layer.spec.directions):
            yield _Direction(self._device, builder, layer, checkpoints, index)


def _window_count(T: int) -> int:
    return min(math.isqrt(T), MAX_WINDOWS)


def _windows(layer: LayerInputs, reverse: bool) -> list[Window]:
    """Windows of about equal size.

    They follow from the call's shape alone, so both passes find the same ones. A program does not
    know the lengths of packed input. But its rows are sorted, so at most tokens / (t + 1) of them
    reach step t.
    """
    T, B, tokens = layer.sizes()
    count = _window_count(T)

    def rows_at(step: int) -> int:
        return min(B, tokens // (step + 1))

    if layer.bounds.starts:
        work = [0, *accumulate(map(rows_at, range(T)))]
        shares = [work[-1] * n // count for n in range(count + 1)]
        edges = sorted(set(np.searchsorted(work, shares).tolist()))
    else:
        edges = [T * n // count for n in range(count + 1)]
    return [
        Window(layer.bounds, T, first, end - first, rows_at(first), reverse)
        for first, end in pairwise(edges)
    ]


class _Direction:
    """One direction of one layer, in one pass."""

    def __init__(
        self, device: Device, builder: Builder, layer: LayerInputs, checkpoints: View, index: int
    ) -> None:
        self._planner, self._builder, self._layer = device.planner, builder, layer
        self._index, self._spec = index, layer.spec._replace(directions=1)
        self._weights = [layer.weights[index]]
        self._windows = _windows(layer, reverse=index == 1)
        largest = max(self._windows, key=lambda window: window.steps * window.rows)
        device.check_size(self._spec, largest.steps, largest.rows, True)

        B, P = layer.sizes()[1], self._spec.output_size
        own = checkpoints[:, index * B : (index + 1) * B]
        self._checkpoints = State(own[..., :P], own[..., P:] if self._spec.cell.c_states else None)
        self._features = slice(index * P, (index + 1) * P)  # its share of y
        self._packed = None
        if size := self._planner.packed_size(self._spec):
            self._packed = self._scratch(size)
            self._planner.pack(builder, self._spec, self._weights, self._packed)

    def forward(self, y: View, final: State) -> None:
        y, final = y[..., self._features], _planes(final, self._index)
        for number, window in enumerate(self._windows):
            going_on = self._rows_after(number)
            ends_all = not going_on and window.rows == self._windows[0].rows
            state = final if ends_all else self._new_state(window.rows)
            own_y = self._place_for(y, window)
            layer = self._inputs(number)
            self._planner.forward(self._builder, layer, self._packed, own_y, state, None)
            self._write_back(y, own_y, window, add=False)
            if going_on:
                checkpoint = _planes(self._checkpoints, number)
                self._copy_rows(checkpoint, state, slice(going_on))
            if not ends_all:
                self._copy_rows(final, state, slice(going_on, window.rows))

    def backward(self, grad_y: View | None, grad_final: State, wanted: LayerGradients) -> None:
        grad_initial, totals = _planes(wanted.initial, self._index), wanted.weights[self._index]
        if not any([wanted.x, *grad_initial, *totals]):
            return
        planner, builder, adds = self._planner, self._builder, self._index == 1
        grad_y = grad_y and grad_y[..., self._features]
        grad_final = leaving = _planes(grad_final, self._index)

        for number, window in reversed(list(enumerate(self._windows))):
            steps, rows = window.steps, window.rows
            layer = self._inputs(number)
            saved = self._scratch(steps, rows, planner.saved_width(self._spec))
            unused_y = self._scratch(steps, rows, self._spec.output_size)
            planner.forward(builder, layer, self._packed, unused_y, self._new_state(rows), saved)

            # The gradient of the state that enters this window is that of the state that leaves the
            # one before. Any further rows of that window end in it.
            entering = grad_initial
            if number:
                rows_before = self._windows[number - 1].rows
                entering = self._new_state(rows_before)
                self._copy_rows(entering, grad_final, slice(rows, rows_before))
            is_last = window is self._windows[-1]
            shares = (
                totals if is_last else Weights(*[t and self._scratch(*t.shape) for t in totals])
            )
            grad_x = wanted.x and self._place_for(wanted.x, window)
            own = LayerGradients(grad_x, _rows(entering, slice(rows)), [shares])
            own_grad_y = grad_y and self._read(grad_y, window)
            planner.backward(builder, layer, saved, own_grad_y, _rows(leaving, slice(rows)), own)

            if wanted.x and grad_x:
                self._write_back(wanted.x, grad_x, window, adds)
            if not is_last:
                self._add(totals, shares)
            leaving = entering

    def _inputs(self, number: int) -> LayerInputs:
        window, layer = self._windows[number], self._layer
        if number:
            state = _rows(_planes(self._checkpoints, number - 1), slice(window.rows))
        else:
            state = _planes(layer.initial, self._index)
        x = self._read(layer.x, window)
        return LayerInputs(self._spec, self._weights, x, state, self._boundaries(window))

    def _boundaries(self, window: Window) -> Boundaries:
        lengths, resets, _ = window.bounds
        scratch, shape = self._builder.scratch, (window.steps, window.rows)
        own = Boundaries(
            lengths and scratch((window.rows,), lengths.dtype),
            scratch(shape, resets.dtype) if resets and window.reverse else None,
        )
        if any(own):
            self._planner.window_boundaries(self._builder, window, own)
        if resets and not window.reverse:
            return own._replace(resets=resets.rows(window.first, window.steps))
        return own

    def _read(self, sequence: View, window: Window) -> View:
        if window.is_a_slice:
            return sequence.rows(window.first, window.steps)
        own = self._scratch(window.steps, window.rows, sequence.shape[2])
        self._planner.copy_window(self._builder, "read", window, own, self._by_step(sequence))
        return own

    def _place_for(self, sequence: View, window: Window) -> View:
        """Where a pass writes a window of a result: in place, if that is contiguous."""
        if window.is_a_slice and sequence.layout.is_contiguous:
            return sequence.rows(window.first, window.steps)
        return self._scratch(window.steps, window.rows, sequence.shape[2])

    def _write_back(self, sequence: View, own: View, window: Window, add: bool) -> None:
        if own.buffer != sequence.buffer:
            how: WindowCopy = "add" if add else "write"
            self._planner.copy_window(self._builder, how, window, own, self._by_step(sequence))

    def _add(self, totals: Weights, shares: Weights) -> None:
        for total, share in zip(totals, shares, strict=True):
            if total and share:
                whole = Window(_UNBOUNDED, T=1, first=0, steps=1, rows=1, reverse=False)
                self._planner.copy_window(self._builder, "add", whole, _flat(share), _flat(total))

    def _by_step(self, sequence: View) -> View:
        return self._layer.by_step(sequence) or sequence

    def _rows_after(self, number: int) -> int:
        """How many rows go on into the next window."""
        return self._windows[number + 1].rows if number + 1 < len(self._windows) else 0

    def _copy_rows(self, destination: State, source: State, rows: slice) -> None:
        for into, part in zip(_rows(destination, rows), _rows(source, rows), strict=True):
            if into:
                self._planner.copy(self._builder, into, part)

    def _new_state(self, rows: int) -> State:
        h, c, *_ = *[self._scratch(1, rows, size) for size in self._spec.state_sizes()], None
        return State(h, c)

    def _scratch(self, *shape: int) -> View:
        return self._builder.scratch(shape, self._spec.dtype)


def _planes(state: State, index: int) -> State:
    """One direction's part of a layer's state, or one checkpoint."""
    return State(*[part and part.rows(index, 1) for part in state])


def _rows(state: State, rows: slice) -> State:
    return State(*[part and part[:, rows] for part in state])


def _flat(array: View) -> View:
    """A contiguous array as one step of one row."""
    return array.with_layout(Layout((1, 1, array.layout.size), (0, 0, 1), array.layout.offset))
