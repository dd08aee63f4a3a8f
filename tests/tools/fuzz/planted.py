"""Faults that other libraries shipped, planted in wrappers of ours."""

import os
import sys
import time

import numpy as np

import metalrnn as mr
from metalrnn.refimpl.golden.lstm import LSTM
from metalrnn.refimpl.golden.network import Run


class Sound:
    """A factory of LSTMs with metalrnn's interface. Each subclass overrides one hook."""

    def __init__(self, *sizes, **options):
        self.rnn = mr.LSTM(*sizes, **options, device="cpu")

    def load_state_dict(self, weights):
        self.rnn.load_state_dict(weights)

    def __call__(self, x, state=None, **steps):
        return self.forward(x, state, **steps, training=False, seed=0)[:2]

    def forward(self, x, state=None, **options):
        return self.rnn.forward(x, state, **options)

    def backward(self, tape, **incoming):
        g = self.rnn.backward(tape, **incoming)
        return mr.Gradients(**vars(g) | self.spoiled(g))

    def spoiled(self, g):
        return {}


class OutputTransposed(Sound):
    def forward(self, x, state=None, **options):
        y, *rest = super().forward(x, state, **options)
        return y.swapaxes(0, 1) if self.rnn.batch_first and x.ndim == 3 else y, *rest


class BackwardFailsWithBatchFirst(Sound):
    def spoiled(self, g):
        if self.rnn.batch_first:
            raise RuntimeError("incompatible shapes")
        return {}


class BidirectionalFailsWithDropout(Sound):
    def forward(self, x, state=None, **options):
        if self.rnn.bidirectional and self.rnn.dropout and options.get("training", True):
            raise RuntimeError("incompatible shapes")
        return super().forward(x, state, **options)


class InputGradientTransposed(Sound):
    def spoiled(self, g):
        is_swapped = self.rnn.batch_first and g.x.ndim == 3
        return {"x": g.x.swapaxes(0, 1).reshape(g.x.shape)} if is_swapped else {}


class InputGradientTransposedIfSquare(InputGradientTransposed):
    def spoiled(self, g):
        return super().spoiled(g) if g.x.shape[0] == g.x.shape[1] else {}


class InputGradientZero(Sound):
    def spoiled(self, g):
        return {"x": np.zeros_like(g.x)} if self.rnn.batch_first else {}


class LayersReversed(Sound):
    """Only where I == H lets every shape fit."""

    def spoiled(self, g):
        last = self.rnn.num_layers - 1
        mirrored = {
            name.replace(f"_l{layer}", f"_l{last - layer}"): gradient
            for layer in range(last + 1)
            for name, gradient in g.weights.items()
            if f"_l{layer}" in name
        }
        fits = all(mirrored[name].shape == g.weights[name].shape for name in mirrored)
        return {"weights": mirrored} if fits else {}


class EveryLayerUsesTheFirstInput(Sound):
    def spoiled(self, g):
        first, weights = g.weights["weight_ih_l0"], dict(g.weights)
        for name in weights:
            if name.startswith("weight_ih") and weights[name].shape == first.shape:
                weights[name] = first if "_l0" not in name else weights[name]
        return {"weights": weights}


class WrongSliceOfTheState(Sound):
    def forward(self, x, state=None, **options):
        if state is not None:
            layers = self.rnn.num_layers
            state = tuple(np.concatenate([part[: len(part) // layers]] * layers) for part in state)
        return super().forward(x, state, **options)


class NoStateGradients(Sound):
    def spoiled(self, g):
        return {"h0": None, "c0": None}


class OneBiasWithoutGradient(Sound):
    def spoiled(self, g):
        return {"weights": {n: w * ("bias_hh" not in n) for n, w in g.weights.items()}}


class BackwardNeedsTheOutputsGradient(Sound):
    def backward(self, tape, **incoming):
        if incoming and "grad_y" not in incoming:
            raise RuntimeError("grad_y is undefined")
        return super().backward(tape, **incoming)


class BackwardIgnoresDropout(Sound):
    def forward(self, x, state=None, **options):
        *outputs, _ = super().forward(x, state, **options)
        return *outputs, super().forward(x, state, **options | {"training": False})[2]


class OneDropoutMask(Sound):
    def forward(self, x, state=None, **options):
        return super().forward(x, state, **options | {"seed": 1})


class DropoutStaysOnAfterTraining(Sound):
    trained = ()

    def forward(self, x, state=None, **options):
        if options.get("training", True):
            self.trained += (x.shape,)
        return super().forward(x, state, **options | {"training": x.shape in self.trained})


class TanhOverflows(Sound):
    def forward(self, x, state=None, **options):
        y, (h, c), tape = super().forward(x, state, **options)
        return y, (np.where((np.abs(c) > 45).any(-1, keepdims=True), np.nan, h), c), tape


def _clamped(step):
    return lambda u, v, *others: step(np.clip(u + v, -80, 80), np.zeros_like(v), *others)


class GatesStopShortOfZero(Sound):
    """Both passes clamp the argument of exp, so a sigmoid is never less than 2e-35."""

    def forward(self, x, state=None, lengths=None, resets=None, training=True, seed=0):
        y, final, tape = super().forward(
            x, state, lengths=lengths, resets=resets, training=training, seed=seed
        )
        if x.ndim < 3 or self.rnn.dropout:
            return y, final, (tape, None)
        cell = LSTM._replace(
            step=_clamped(LSTM.step),
            step_backward=_clamped(LSTM.step_backward),
        )
        run = Run(cell, self.rnn.state_dict(), x, state, lengths, resets, self.rnn.batch_first)
        return run.y, run.final, (tape, run)

    def backward(self, tape, **incoming):
        tape, run = tape
        if run is None:
            return super().backward(tape, **incoming)
        grad_y, *grad_state = map(incoming.get, ("grad_y", "grad_h", "grad_c"))
        dx, d_state, dw = run.backward(grad_y, grad_state)
        return mr.Gradients(dx, *d_state, dw)


class TinyGradientsAreFlushed(Sound):
    def spoiled(self, g):
        return {"x": np.where(np.abs(g.x) < 1e-9, 0, g.x)}


class KeepsItsFirstWeights(Sound):
    is_loaded = False

    def load_state_dict(self, weights):
        if not self.is_loaded:
            super().load_state_dict(weights)
        self.is_loaded = True


class CachesByShapeAlone(Sound):
    """The process remembers whether the first module of these sizes had biases."""

    has_bias = {}

    def load_state_dict(self, weights):
        kept = self.has_bias.setdefault(weights["weight_hh_l0"].shape, self.rnn.bias)
        super().load_state_dict({n: w * (kept or "bias" not in n) for n, w in weights.items()})


class Aborts(Sound):
    def forward(self, x, state=None, **options):
        os.abort()


class Hangs(Sound):
    def forward(self, x, state=None, **options):
        time.sleep(3600)


RNN = Sound  # as many people name an LSTM


def one_direction(input_size, hidden_size, num_layers=1, bias=True, batch_first=False):
    return Sound(input_size, hidden_size, num_layers=num_layers, bias=bias, batch_first=batch_first)


def _is_static(t):
    return isinstance(t, mr.Tensor) and all(isinstance(size, int) for size in t.shape)


def _from_the_start(t, only_contiguous=False):
    if not _is_static(t) or min(t.strides, default=0) < 0:
        return t
    if only_contiguous and t.strides != t.copy().strides:
        return t
    return mr.as_strided(t, t.shape, t.strides, 0)


def _unsqueezes_from_the_start(original, t, **options):
    return original(_from_the_start(t), **options)


def _stacks_from_the_start(original, parts, **options):
    return original([_from_the_start(t) for t in parts], **options)


def _takes_contiguous_for_offset_zero(original, t, *others):
    return original(_from_the_start(t, only_contiguous=True), *others)


def _sums_nothing_to_garbage(original, t, **options):
    return original(t, **options) + int(np.asarray(t).size == 0)


def _saturates_uint8(original, t, key):
    view = original(t, key)
    return mr.where(view > 127, 127, view) if view.dtype == np.uint8 else view


def _drops_the_bound(original, *arguments):
    result = original(*arguments)
    is_bounded = isinstance(result, mr.Tensor) and not _is_static(result)
    return mr.asarray(np.asarray(result), "cpu") if is_bounded else result


def _compares_bounds(original, a, b):
    both = isinstance(b, mr.Tensor) and not (_is_static(a) or _is_static(b))
    return original(a, a if both and str(a.shape) == str(b.shape) and a.ndim == 1 else b)


_OPERATORS = [(mr.Tensor, f"__{name}__") for name in ("add", "sub", "mul", "truediv", "matmul")]
_COMPARISONS = [(mr.Tensor, f"__{name}__") for name in ("lt", "le", "gt", "ge", "eq", "ne")]

# By fault: a wrapper, and the functions that it wraps.
TENSOR_FAULTS = {
    "an unsqueezed slice reads from offset 0": [
        (_unsqueezes_from_the_start, [(mr, "expand_dims")]),
        (_stacks_from_the_start, [(mr, "stack")]),
    ],
    "contiguous is taken for offset 0": [
        (
            _takes_contiguous_for_offset_zero,
            [(mr.Tensor, "__setitem__"), (mr, "permute_dims"), *_COMPARISONS],
        )
    ],
    "a sum over nothing is not zero": [(_sums_nothing_to_garbage, [(mr, "sum")])],
    "uint8 saturates through a view": [(_saturates_uint8, [(mr.Tensor, "__getitem__")])],
    "sigmoid's backward drops a bound": [(_drops_the_bound, [(mr, "sigmoid_backward")])],
    "broadcasting drops a bound": [(_drops_the_bound, _OPERATORS[:4])],
    "a transpose drops a bound": [(_drops_the_bound, [(mr, "permute_dims")])],
    "sizes are compared by their bounds": [(_compares_bounds, _OPERATORS + _COMPARISONS)],
}


def plant(monkeypatch, fault):
    for wrapper, places in TENSOR_FAULTS[fault]:
        for owner, name in places:
            monkeypatch.setattr(owner, name, _wrapped(wrapper, getattr(owner, name)))


def _wrapped(wrapper, original):
    def function(*arguments, **options):
        # The library's own address arithmetic uses these functions too, and must stay sound.
        if sys._getframe(1).f_globals.get("__name__", "").startswith("metalrnn._tensor"):
            return original(*arguments, **options)
        return wrapper(original, *arguments, **options)

    return function


def torch_with_reversed_layers(*sizes, **options):
    import torch

    class Reversed(torch.nn.LSTM):
        def forward(self, x, state=None):
            y, (h, c) = super().forward(x, state)
            return y, (h.unflatten(0, (self.num_layers, -1)).flip(0).flatten(0, 1), c)

    return Reversed(*sizes, **options)
