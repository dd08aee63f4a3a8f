"""A stack of layers on one device, for the kernel API and the PyTorch modules alike.

Everything here is time-major, already checked, and in the device's own arrays. States are
(layers * directions, B, size), in torch's order.
"""

import functools
from collections.abc import Container, Sequence
from typing import NamedTuple

from metalrnn.backend.parameters import layer_weights, named_shapes
from metalrnn.backend.protocol import Array, Device, Layer, LayerSpec, State, Steps

NO_STEPS = Steps(None, None)

_named_shapes = functools.lru_cache(256)(named_shapes)


class Dropout(NamedTuple):
    probability: float
    seed: int  # 0 <= seed < 2**64


class Saved(NamedTuple):
    """What a training pass leaves for its backward pass."""

    inputs: list[Array]  # each layer's; the first is the caller's x itself
    activations: list[Array]  # each layer's (T, B, Device.saved_width)


class Gradients(NamedTuple):
    x: Array | None
    initial: State
    weights: dict[str, Array]


class Network(NamedTuple):
    device: Device
    specs: Sequence[LayerSpec]
    layers: Sequence[Layer]

    def forward(
        self,
        x: Array,
        initial: State,
        steps: Steps,
        dropout: Dropout | None,
        training: bool,
        tidy: bool = False,
    ) -> tuple[Array, State, Saved | None]:
        """The output, the final state and, in training, what `backward` needs.

        Kernels leave garbage in the parts of that which they will not read. `tidy` zeroes them.
        """
        device, specs, layers = self
        T, B, _ = x.shape
        final = self._new_state(B)
        saved = Saved([], []) if training else None
        for index, spec in enumerate(specs):
            y = device.empty((T, B, spec.directions * spec.output_size), spec.dtype)
            activations = None
            if saved is not None:
                activations = device.empty((T, B, device.saved_width(spec)), spec.dtype)
                if tidy:
                    device.fill(activations, 0.0)
                saved.inputs.append(x)
                saved.activations.append(activations)
            if T and B:
                if index and dropout:
                    device.dropout(x, *dropout, index - 1)
                start, end = self._share(initial, index), self._share(final, index)
                layers[index].forward(x, start, steps, y, end, activations)
            x = y
        if not T:
            self._pass_through(final, initial)
        return x, final, saved

    def backward(
        self,
        saved: Saved,
        initial: State,
        steps: Steps,
        dropout: Dropout | None,
        grad_y: Array | None,
        grad_final: State,
        skip: Container[str] = (),
    ) -> Gradients:
        """All gradients but those in `skip`: "x", "state" and the names of parameters."""
        device = self.device
        T, B, _ = saved.inputs[0].shape
        grad_initial = State(None, None) if "state" in skip else self._new_state(B)
        grad_weights = self._new_weights(skip)
        lowest = self._lowest_wanted(grad_weights) if "x" in skip and "state" in skip else 0
        for index in reversed(range(lowest, len(self.layers))):
            spec, x = self.specs[index], saved.inputs[index]
            is_passed_on = index > lowest or "x" not in skip
            grad_x = device.empty(x.shape, spec.dtype) if is_passed_on else None
            if T and B:
                self.layers[index].backward(
                    x,
                    self._share(initial, index),
                    steps,
                    saved.activations[index],
                    grad_y,
                    self._share(grad_final, index),
                    grad_x,
                    self._share(grad_initial, index),
                    layer_weights(grad_weights, spec, index),
                )
                if index > lowest and dropout:
                    device.dropout(grad_x, *dropout, index - 1)
            grad_y = grad_x
        if not (T and B):
            self._pass_through(grad_initial, grad_final)
            for gradient in grad_weights.values():
                device.fill(gradient, 0.0)
        return Gradients(grad_y, grad_initial, grad_weights)

    def _lowest_wanted(self, grad_weights: dict[str, Array]) -> int:
        """The first layer with a weight that is not frozen. No gradient need go below it."""
        for index, spec in enumerate(self.specs[:-1]):
            if any(g is not None for w in layer_weights(grad_weights, spec, index) for g in w):
                return index
        return len(self.specs) - 1

    def _new_state(self, B: int) -> State:
        spec, empty = self.specs[0], self.device.empty
        count = len(self.specs) * spec.directions
        h = empty((count, B, spec.output_size), spec.dtype)
        c = empty((count, B, spec.hidden_size), spec.dtype) if spec.cell == "lstm" else None
        return State(h, c)

    def _new_weights(self, skip: Container[str]) -> dict[str, Array]:
        empty, dtype = self.device.empty, self.specs[0].dtype
        shapes = _named_shapes(tuple(self.specs))
        return {name: empty(shape, dtype) for name, shape in shapes.items() if name not in skip}

    def _share(self, state: State, layer: int) -> State:
        """One layer's part of a state."""
        if len(self.specs) == 1:
            return state
        (h, c), directions = state, self.specs[0].directions
        rows = slice(layer * directions, (layer + 1) * directions)
        return State(None if h is None else h[rows], None if c is None else c[rows])

    def _pass_through(self, destination: State, source: State) -> None:
        """With no steps to take, a state or its gradient comes out as it went in."""
        for into, part in zip(destination, source, strict=True):
            if into is None:
                continue
            if part is None:
                self.device.fill(into, 0.0)
            else:
                self.device.copy(into, part)
