"""Both passes on real tensors. The direct call, autograd and the registered operators all end here.

A short call spends more time in this file than in its kernel, so whatever does not depend on
the tensors' values is worked out once, in a `Plan`.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from metalrnn import _checks
from metalrnn._network import NO_STEPS, Dropout, Network, Saved
from metalrnn.backend.parameters import layer_specs, layer_weights, named_shapes
from metalrnn.backend.protocol import Array, LayerSpec, State, Steps
from metalrnn.torch import _indices, _places
from metalrnn.torch._call import (
    FIRST_WEIGHT,
    Inputs,
    Options,
    check_shapes,
    state_shapes,
    steps_and_rows,
)

# Plans, shapes and bindings are small and cheap to remake. The bound keeps memory flat.
REMEMBERED = 256


class _Axes(NamedTuple):
    """Views between the caller's axes and the three of the kernels."""

    inward: Callable[[Array], Array]
    outward: Callable[[Array], Array]


_AXES = {
    "TBF": _Axes(lambda a: a, lambda a: a),
    "BTF": _Axes(lambda a: a.swapaxes(0, 1), lambda a: a.swapaxes(0, 1)),
    "TF": _Axes(lambda a: a[:, None], lambda a: a[:, 0]),
    "BF": _Axes(itemgetter(None), itemgetter(0)),
    "F": _Axes(itemgetter((None, None)), itemgetter((0, 0))),
}


class Plan:
    """A module's options, for tensors of one type on one torch device."""

    def __init__(
        self,
        options: Options,
        dtype: torch.dtype,
        home: torch.device,
        place: _places.Place | None = None,
    ) -> None:
        self.options, self.dtype, self.home = options, dtype, home
        self.place = place or _places.find(options.backend, home)
        self.device = self.place.device
        if not dtype.is_floating_point or _places.DTYPES.get(dtype) not in self.device.dtypes:
            raise TypeError(
                f"device {self.device.name!r} does not compute in {dtype}: use torch.float32, "
                f"or torch.float64 with backend='cpu'"
            )
        sizes = options.input_size, options.hidden_size, options.proj_size, options.directions
        first = LayerSpec(options.cell, *sizes, options.bias, _places.DTYPES[dtype])
        self.specs = layer_specs(first, options.num_layers)
        self.weight_shapes = named_shapes(self.specs)
        self._has_y = "T" in options.axes
        self._sequence_axes = _AXES[options.axes]
        self._state_axes = _AXES[options.axes.replace("BT", "TB")]
        self._state_shapes: dict[tuple[torch.Size, bool], list[tuple[int, ...]]] = {}
        self._networks: dict[tuple[int, ...], Network] = {}
        self._skipped = functools.lru_cache(REMEMBERED)(self._unneeded)

    def forward(
        self, inputs: Inputs, keep: bool, tidy: bool = False
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Those of y, h and c that the module has; and, if asked, what `backward` needs."""
        x, h, c, lengths, resets, seed, *weights = inputs
        self._check(x, h, c, keep)
        network = self._bind(weights)
        y, final, saved = self.place.run(
            network.forward,
            self._sequence(x),
            self._state(h, c),
            self._steps(x, lengths, resets, checked=False),
            None if seed is None else Dropout(self.options.dropout, int(seed)),
            keep,
            tidy,
        )
        kept = [] if saved is None else saved.activations + saved.inputs[1:]
        return self._results(y, final), [self.place.tensor(array) for array in kept]

    def backward(
        self, inputs: Inputs, kept: Sequence[Tensor], grads: Inputs, needed: Sequence[bool]
    ) -> list[Tensor]:
        """The gradients of the `needed` inputs, from those of `forward`'s results."""
        x, h, c, lengths, resets, seed, *weights = inputs
        self._check(x, h, c, True)
        network = self._bind(weights)
        # A graph that was traced without gradients has kept nothing.
        kept = kept or self.forward(inputs, True)[1]
        steps = self._steps(x, lengths, resets, checked=True)
        dropout = None if seed is None else Dropout(self.options.dropout, int(seed))
        place, layers = self.place, len(self.specs)
        arrays = [place.array(_as_allocated(tensor, self.dtype)) for tensor in kept]
        grad_y, *grad_final = grads if self._has_y else (None, *grads)
        g = place.run(
            network.backward,
            Saved([self._sequence(x), *arrays[layers:]], arrays[:layers]),
            self._state(h, c),
            steps,
            dropout,
            None if grad_y is None else self._sequence(grad_y),
            self._state(*grad_final),
            self._skipped(tuple(needed)),
        )
        found = [self._sequence_axes.outward(g.x)] if needed[0] else []
        if g.initial.h is not None:
            found += map(self._state_axes.outward, compress(g.initial, needed[1:3]))
        return [*map(place.tensor, (*found, *g.weights.values()))]

    def _unneeded(self, needed: Sequence[bool]) -> frozenset[str]:
        """The gradients that the network may skip."""
        wanted = dict(zip(self.weight_shapes, needed[FIRST_WEIGHT:], strict=True))
        wanted["x"], wanted["state"] = needed[0], needed[1] or needed[2]
        return frozenset(name for name, need in wanted.items() if not need)

    def _check(self, x: Tensor, h: Tensor | None, c: Tensor | None, training: bool) -> None:
        shapes = self._state_shapes.get((x.shape, training)) or self._admit(x, training)
        if (h is not None and h.shape != shapes[0]) or (c is not None and c.shape != shapes[1]):
            check_shapes(self.options, x, h, c)
        for part in (h, c):
            if part is not None and (part.dtype is not self.dtype or part.device != self.home):
                raise self._stranger("hidden", part)

    def _admit(self, x: Tensor, training: bool) -> list[tuple[int, ...]]:
        """Check a new shape of input, and remember the shapes of its state."""
        check_shapes(self.options, x, None, None)
        T, B = steps_and_rows(self.options.axes, x.shape)
        for spec in self.specs:
            self.device.check_size(spec, T, B, training)
        if len(self._state_shapes) >= REMEMBERED:
            self._state_shapes.clear()
        shapes = self._state_shapes[x.shape, training] = state_shapes(self.options, B)
        return shapes

    def _stranger(self, name: str, tensor: Tensor) -> Exception:
        if tensor.device != self.home:
            return RuntimeError(
                f"Input and {name} tensors are not at the same device, found input tensor at "
                f"{self.home} and {name} tensor at {tensor.device}"
            )
        return RuntimeError(
            f"Input and {name} tensors are not the same dtype, found input tensor with "
            f"{self.dtype} and {name} tensor with {tensor.dtype}"
        )

    def _bind(self, weights: list[Tensor]) -> Network:
        """Layers over the weights' own memory. No value is remembered, so none can go stale.

        A weight that is not contiguous is replaced, in the caller's list, by a copy that is.
        """
        for index, (name, shape) in enumerate(self.weight_shapes.items()):
            weight = weights[index]
            if weight.dtype is not self.dtype or weight.device != self.home:
                raise self._stranger("parameter", weight)
            if weight.shape != shape:
                raise RuntimeError(f"Expected {name} size {shape}, got {list(weight.shape)}")
            if not is_dense(weight):
                weights[index] = weight.resolve_neg().contiguous()
        if not self.place.views_addresses:
            return self._new_network(weights)
        addresses = tuple(map(Tensor.data_ptr, weights))
        network = self._networks.get(addresses)
        if network is None:
            if not all(addresses):
                raise RuntimeError("a parameter has no memory: its storage has been freed")
            if len(self._networks) >= REMEMBERED:
                self._networks.clear()
            network = self._networks[addresses] = self._new_network(weights)
        return network

    def _new_network(self, weights: list[Tensor]) -> Network:
        # A network that is kept for later calls must not keep the weights alive.
        view = self.place.bare_array if self.place.views_addresses else self.place.array
        arrays = dict(zip(self.weight_shapes, map(view, weights), strict=True))
        layers = [
            self.device.layer(spec, layer_weights(arrays, spec, index), frozen=False)
            for index, spec in enumerate(self.specs)
        ]
        return Network(self.device, self.specs, layers)

    def _sequence(self, tensor: Tensor) -> Array:
        return self._sequence_axes.inward(self.place.array(tensor))

    def _results(self, y: Array, final: State) -> list[Tensor]:
        tensor, outward, (h, c) = self.place.tensor, self._state_axes.outward, final
        state = [tensor(outward(h))] if c is None else [tensor(outward(h)), tensor(outward(c))]
        return [tensor(self._sequence_axes.outward(y)), *state] if self._has_y else state

    def _state(self, h: Tensor | None, c: Tensor | None = None) -> State:
        array, inward = self.place.array, self._state_axes.inward
        return State(
            None if h is None else inward(array(h)), None if c is None else inward(array(c))
        )

    def _steps(
        self, x: Tensor, lengths: Tensor | None, resets: Tensor | None, checked: bool
    ) -> Steps:
        if lengths is None and resets is None:
            return NO_STEPS
        return Steps(
            None if lengths is None else self._lengths(x, lengths, checked),
            None if resets is None else self._sequence(resets.to(self.home)),
        )

    def _lengths(self, x: Tensor, lengths: Tensor, checked: bool) -> Array:
        if self.place.has_sent_lengths:
            return self.place.array(lengths)
        if _stays_on_gpu(lengths, checked):
            return self.place.array(self._as_sent(lengths))
        values = self._length_values(x, lengths)
        return self.place.lengths(values) if len(values) else None

    def sent_lengths(self, x: Tensor, lengths: Tensor) -> Tensor:
        """The lengths, checked, as kernels on the tensors' GPU read them."""
        if _stays_on_gpu(lengths, checked=False):
            return self._as_sent(lengths)
        return _indices.send(torch.from_numpy(self._length_values(x, lengths)), self.home)

    def _as_sent(self, lengths: Tensor) -> Tensor:
        return lengths.reshape(-1).to(self.home, torch.int32).contiguous()

    def _length_values(self, x: Tensor, lengths: Tensor) -> NDArray[np.int32]:
        T, B = steps_and_rows(self.options.axes, x.shape)
        return _checks.lengths(_places.host_view(lengths.cpu().long()).reshape(-1), T, B)


def _stays_on_gpu(lengths: Tensor, checked: bool) -> bool:
    """Reading a GPU's values stalls it, and a CUDA graph forbids that. Kernels clamp them."""
    return lengths.is_cuda and (checked or torch.cuda.is_current_stream_capturing())


def is_dense(weight: Tensor) -> bool:
    """Whether kernels can read a weight where it lies."""
    return weight.is_contiguous() and not weight.is_neg()


def _as_allocated(kept: Tensor, dtype: torch.dtype) -> Tensor:
    """Dense and aligned, as kernels left it. A saved-tensor hook may change its layout or type."""
    if kept.is_contiguous() and not kept.storage_offset() and kept.dtype is dtype:
        return kept
    return kept.to(dtype, memory_format=torch.contiguous_format, copy=True)


plan = functools.lru_cache(REMEMBERED)(Plan)
