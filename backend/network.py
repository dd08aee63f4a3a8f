"""The network's planner: turns a signature into a program for a stack of layers.

Layers, dropout, empty input and the caller's axes are handled here, once for all devices and
front ends. Inside, everything is time-major, and a state is (layers * directions, B, size).
"""

from collections.abc import Sequence
from itertools import islice, product

import numpy as np

from metalrnn.backend import axes as caller
from metalrnn.backend.arrays import DType, View
from metalrnn.backend.layout import Layout
from metalrnn.backend.program import (
    C0,
    FIRST_WEIGHT,
    H0,
    LENGTHS,
    RESETS,
    SEED,
    STARTS,
    Builder,
    Program,
    Signature,
    X,
)
from metalrnn.backend.protocol import (
    BackwardPass,
    Boundaries,
    Device,
    Dropout,
    ForwardPass,
    LayerGradients,
    LayerInputs,
    State,
)
from metalrnn.backend.recompute import Recomputing, checkpoints_shape
from metalrnn.backend.spec import NetworkSpec, Weights

# The inputs that are not floats.
INPUT_DTYPES: dict[int, DType] = {
    LENGTHS: np.dtype(np.int32),
    RESETS: np.dtype(np.bool_),
    SEED: np.dtype(np.int64),
}
_PACKED_DTYPES = INPUT_DTYPES | {STARTS: INPUT_DTYPES[LENGTHS]}


class ShapeError(ValueError):
    """An input does not have the shape that the network and x imply."""


def plan(device: Device, signature: Signature) -> Program:
    network = _Network(device, signature)
    if signature.mode == "pack":
        outputs = network.pack()
    else:
        outputs = network.backward() if signature.mode == "backward" else network.forward()
    builder = network.builder
    executable = device.planner.executable(builder, outputs)
    commands = tuple(builder.commands)
    return Program(tuple(builder.sizes), tuple(outputs), commands, builder.settings, executable)


def saved_shapes(
    device: Device, network: NetworkSpec, T: int, B: int, checkpoint_rows: int | None = None
) -> list[tuple[int, ...]]:
    """What training keeps: each layer's activations, and then the later layers' inputs.

    T and B are those of x as it is stored. With `recompute`, checkpoints stand in for the
    activations, and `checkpoint_rows` is the state's B.
    """
    layers = network.layers()
    inputs = [(T, B, spec.input_size) for spec in layers[1:]]
    if checkpoint_rows is not None:
        return [checkpoints_shape(spec, checkpoint_rows) for spec in layers] + inputs
    return [*((T, B, device.planner.saved_width(spec)) for spec in layers), *inputs]


class _Network:
    """One signature on its way to a program."""

    def __init__(self, device: Device, signature: Signature) -> None:
        self._device, self._planner, self._signature = device, device.planner, signature
        self._network, self._axes = signature.network, caller.of_sequence(signature.axes)
        self._state_axes = caller.of_state(signature.axes)
        self._specs, self._dtype = self._network.layers(), self._network.first.dtype
        dtypes = _PACKED_DTYPES if signature.axes == caller.PACKED else INPUT_DTYPES
        self._weight_shapes, first = self._network.weight_shapes(), self._network.first
        if first.matrix_type or first.other_type:
            assert signature.mode != "backward" and self._dtype == np.float32
            named = enumerate(self._weight_shapes, start=FIRST_WEIGHT)
            dtypes = dtypes | {n: first.type_of(name).dtype(self._dtype) for n, name in named}
        self._inputs = [
            layout and View(number, dtypes.get(number, self._dtype), Layout(*layout))
            for number, layout in enumerate(signature.layouts)
        ]
        self.builder = Builder(self._inputs)
        self._passes = Recomputing(device) if signature.recompute else self._planner
        self._after_weights = FIRST_WEIGHT + len(self._weight_shapes)

    def pack(self) -> list[View]:
        sizes = [self._planner.packed_size(spec) for spec in self._specs]
        packed = [self.builder.output((size,), self._dtype) for size in sizes if size]
        for spec, weights, array in zip(self._specs, self._weights(), packed, strict=False):
            self._planner.pack(self.builder, spec, weights, array)
        return packed

    def forward(self) -> list[View]:
        builder, dtype, count = self.builder, self._dtype, len(self._specs)
        training = self._signature.mode == "training"
        x, B, initial, bounds = self._call_inputs(training)
        steps, rows, _ = x.shape
        y_shape = steps, rows, self._network.first.directions * self._network.first.output_size
        y = builder.output(y_shape, dtype) if "T" in self._axes else None
        final = [builder.output(shape, dtype) for shape in self._state_shapes(B)]
        every_c = builder.output(self._every_c_shape(x), dtype) if self._network.every_c else None
        shapes = self._saved_shapes(x, B) if training else []
        saved = [builder.output(shape, dtype) for shape in shapes]
        weights, packed = self._weights(), self._inputs[self._after_weights :] or [None] * count
        if self._signature.recompute:
            for checkpoints in saved[:count]:  # a short call leaves some of them unused
                self._planner.copy(builder, checkpoints, None)

        if self._is_empty(x):
            for into, part in zip(final, initial, strict=False):
                self._planner.copy(builder, into, part)
        else:
            between = saved[count:] or [builder.scratch(y_shape, dtype) for _ in range(count - 1)]
            sequences = [x, *between, y or builder.scratch(y_shape, dtype)]
            passes = []
            for index, spec in enumerate(self._specs):
                start, end = self._rows_of(initial, index), self._rows_of(final, index)
                layer = LayerInputs(spec, weights[index], sequences[index], start, bounds)
                own_y, activations = sequences[index + 1], saved[index] if training else None
                passes.append(ForwardPass(layer, packed[index], own_y, end, activations, every_c))
            self._forward_layers(passes)
        states = [_as_given(self._state_axes, part) for part in final]
        states += [_as_given(self._axes, every_c)] if every_c else []
        return [*([_as_given(self._axes, y)] if y else []), *states, *saved]

    def backward(self) -> list[View]:
        builder, dtype, count = self.builder, self._dtype, len(self._specs)
        wanted = self._signature.wanted
        x, B, initial, bounds = self._call_inputs(training=True)
        shapes = {X: x.shape, **dict(enumerate(self._state_shapes(B), start=H0))}
        shapes |= dict(enumerate(self._weight_shapes.values(), start=FIRST_WEIGHT))
        found = {n: builder.output(shape, dtype) for n, shape in shapes.items() if wanted[n]}
        grad_initial = [found.get(H0), found.get(C0)]
        grad_weights = self._by_layer([found.get(n) for n in shapes if n >= FIRST_WEIGHT])
        weights = self._weights()
        saved, grad_y, grad_final = self._backward_inputs(x, B)
        grad_every_c = self._grad_every_c(x)

        if self._is_empty(x):
            passed_on = dict(enumerate(grad_final, start=H0))
            for number, gradient in found.items():
                self._planner.copy(builder, gradient, passed_on.get(number))
        elif found:
            # No gradient need go below the first layer that has a use for one.
            lowest = 0
            while min(found) >= FIRST_WEIGHT and not any(map(any, grad_weights[lowest])):
                lowest += 1
            sequences, passes = [x, *saved[count:]], list[BackwardPass]()
            for index in reversed(range(lowest, count)):
                spec, own_x = self._specs[index], sequences[index]
                grad_x = builder.scratch(own_x.shape, dtype) if index > lowest else found.get(X)
                start, end = self._rows_of(initial, index), self._rows_of(grad_final, index)
                layer = LayerInputs(spec, weights[index], own_x, start, bounds)
                own = LayerGradients(
                    grad_x, self._rows_of(grad_initial, index), grad_weights[index]
                )
                passes.insert(0, BackwardPass(layer, saved[index], grad_y, end, own, grad_every_c))
                grad_y = grad_x
            self._backward_layers(passes, lowest)
        axes = {X: self._axes, H0: self._state_axes, C0: self._state_axes}
        return [_as_given(axes[n], view) if n in axes else view for n, view in found.items()]

    def _forward_layers(self, passes: Sequence[ForwardPass]) -> None:
        """From the lowest up, one layer at a time unless the device takes several."""
        builder, index = self.builder, 0
        while index < len(passes):
            self._dropout(passes[index].layer.x, index)
            taken = 0
            if not self._signature.recompute:
                taken = self._planner.forward_together(builder, passes[index:], self._drops(index))
            if not taken:
                self._passes.forward(builder, *passes[index])
            index += taken or 1

    def _backward_layers(self, passes: Sequence[BackwardPass], lowest: int) -> None:
        """The same from the top down to the layer `lowest`, which is the first in `passes`."""
        builder, left = self.builder, len(passes)
        while left:
            taken = 0
            if not self._signature.recompute:
                taken = self._planner.backward_together(builder, passes[:left], self._drops(lowest))
            if not taken:
                self._passes.backward(builder, *passes[left - 1])
            left -= taken or 1
            if grad_x := passes[left].gradients.x:
                self._dropout(grad_x, lowest + left)

    def _is_empty(self, x: View) -> bool:
        """With no step to take, a state or its gradient comes out as it went in."""
        return 0 in (*x.shape[:2], self._network.first.hidden_size)

    def _drops(self, layer: int) -> Dropout | None:
        """The dropout from a layer's output on."""
        seed = self._input(SEED, "seed", None)
        return Dropout(self._signature.dropout, seed, layer) if seed else None

    def _dropout(self, x: View, layer: int) -> None:
        """On a layer's input, or on the gradient of that."""
        if layer and (dropout := self._drops(layer - 1)):
            self._planner.dropout(self.builder, x, *dropout)

    def _call_inputs(self, training: bool) -> tuple[View, int, list[View | None], Boundaries]:
        """x, B, the initial state and the boundaries. A call past a limit is refused."""
        x = self._inputs[X]
        if x is None or len(x.shape) != len(self._axes):
            raise ShapeError(f"x must have the axes {self._axes}, got shape {x and x.shape}")
        self._input(X, "x", (*x.shape[:-1], self._network.first.input_size))
        T, B = caller.steps_and_rows(self._axes, x.shape)
        sizes = [(T, B)]
        if self._signature.axes == caller.PACKED:
            lengths, starts = self._inputs[LENGTHS], self._inputs[STARTS]
            assert lengths and starts and starts.layout.is_contiguous
            bounds = Boundaries(lengths, None, starts)
            B = lengths.shape[0]
            sizes.append((1, B))
        else:
            resets = self._input(RESETS, "resets", x.shape[:-1])
            lengths = self._input(LENGTHS, "lengths", (B,))
            bounds = Boundaries(lengths, resets and _time_major(self._axes, resets))
        assert lengths is None or lengths.layout.is_contiguous
        for spec, (steps, rows) in product(self._specs[:2], sizes):
            self._device.check_size(spec, steps, rows, training and not self._signature.recompute)
        return _time_major(self._axes, x), B, self._state(H0, "the initial state", B), bounds

    def _saved_shapes(self, x: View, B: int) -> list[tuple[int, ...]]:
        checkpoint_rows = B if self._signature.recompute else None
        return saved_shapes(self._device, self._network, x.shape[0], x.shape[1], checkpoint_rows)

    def _backward_inputs(
        self, x: View, B: int
    ) -> tuple[list[View], View | None, list[View | None]]:
        """The saved arrays, and the gradients of y and of the final state."""
        number, saved = self._after_weights, []
        for shape in self._saved_shapes(x, B):
            saved.append(self._contiguous(number, "a saved array", shape, at_start=True))
            number += 1
        grad_y = None
        if "T" in self._axes:
            first = self._network.first
            shape = *_as_given(self._axes, x).shape[:-1], first.directions * first.output_size
            grad_y = self._input(number, "the gradient of y", shape)
            number += 1
        grad_final = self._state(number, "the gradient of the final state", B)
        return saved, grad_y and _time_major(self._axes, grad_y), grad_final

    def _every_c_shape(self, x: View) -> tuple[int, ...]:
        (layer,) = self._specs
        return *x.shape[:2], layer.directions * layer.state_sizes()[1]

    def _grad_every_c(self, x: View) -> View | None:
        """The last input of a backward pass, time-major and with its features side by side."""
        given = self._inputs[-1]
        if not (self._network.every_c and given):
            return None
        view, shape = _time_major(self._axes, given), self._every_c_shape(x)
        if view.shape != shape:
            raise ShapeError(f"the gradient of every c must be (T, B, C) {shape}, got {view.shape}")
        if view.layout.strides[2] == 1:
            return view
        copy = self.builder.scratch(shape, self._dtype)
        self._planner.copy(self.builder, copy, view)
        return copy

    def _input(self, number: int, name: str, shape: tuple[int, ...] | None) -> View | None:
        view = self._inputs[number]
        if view and shape is not None and view.shape != shape:
            raise ShapeError(f"{name} must have shape {shape}, got {tuple(view.shape)}")
        return view

    def _contiguous(
        self, number: int, name: str, shape: tuple[int, ...], at_start: bool = False
    ) -> View:
        """An input that kernels read in row-major order. One in another layout is copied."""
        view = self._input(number, name, shape)
        if view is None:
            raise ShapeError(f"{name} must have shape {shape}, got None")
        if view.layout.is_contiguous and not (at_start and view.layout.offset):
            return view
        assert view.dtype == self._dtype, "narrow weights must be contiguous"
        copy = self.builder.scratch(shape, self._dtype)
        self._planner.copy(self.builder, copy, view)
        return copy

    def _state(self, first: int, name: str, B: int) -> list[View | None]:
        shapes = caller.state_shapes(self._network, self._signature.axes, B)
        parts = [self._input(first + n, name, shape) for n, shape in enumerate(shapes)]
        return [part and _time_major(self._state_axes, part) for part in parts]

    def _state_shapes(self, B: int) -> list[tuple[int, ...]]:
        return caller.state_shapes(self._network, "TBF", B)

    def _rows_of(self, state: Sequence[View | None], layer: int) -> State:
        """One layer's part of a state."""
        count = self._network.first.directions
        h, c, *_ = *state, None
        return State(h and h.rows(layer * count, count), c and c.rows(layer * count, count))

    def _weights(self) -> list[list[Weights]]:
        type_of = self._network.first.type_of
        arrays = [
            self._contiguous(number, name, type_of(name).shape(shape))
            for number, (name, shape) in enumerate(self._weight_shapes.items(), start=FIRST_WEIGHT)
        ]
        return self._by_layer(arrays)

    def _by_layer(self, arrays: Sequence[View | None]) -> list[list[Weights]]:
        """Arrays in the order of the parameters, as each layer's for each direction."""
        fields, remaining = list(self._network.first.weight_shapes()), iter(arrays)

        def direction() -> Weights:
            own = dict(zip(fields, islice(remaining, len(fields)), strict=True))
            return Weights(*map(own.get, Weights._fields))

        return [[direction() for _ in range(spec.directions)] for spec in self._specs]


def _time_major(axes: str, view: View) -> View:
    return view.with_layout(caller.time_major(axes, view.layout))


def _as_given(axes: str, view: View) -> View:
    return view.with_layout(caller.as_given(axes, view.layout))
