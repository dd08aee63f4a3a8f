"""Subclasses of torch.nn's recurrent modules. They hold no state of their own but two settings."""

import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.fx import Proxy
from torch.nn.utils.rnn import PackedSequence

from metalrnn import _checks
from metalrnn.backend import cells
from metalrnn.backend.axes import PACKED
from metalrnn.backend.spec import parameter_name
from metalrnn.torch import _arguments, _internals
from metalrnn.torch._binders import check_backend
from metalrnn.torch._call import Options, weight_fields

_CELL_WEIGHTS = weight_fields(bias=True, projects=False)


class Recurrent(nn.Module):
    """What the modules share."""

    backend: str | None = None

    def __init__(self, *args: Any, backend: str | None = None, **kwargs: Any) -> None:
        check_backend(backend)
        super().__init__(*args, **kwargs)
        self.backend = backend

    def _weights(self, names: Sequence[str]) -> list[Any]:
        """By name: torch's own list misses `functional_call` and parametrizations."""
        if is_compiling():
            return [getattr(self, name) for name in names]
        return _internals.attributes(self, names)

    def _as_leaf(self, input: Proxy, hx: Any, **keywords: Any) -> Any:
        """Make `torch.fx` record this module as one call, as it does torch.nn's."""
        tracer: Any = input.tracer
        return tracer.create_proxy(
            "call_module", tracer.path_of_module(self), (input, hx), keywords
        )

    def __prepare_scriptable__(self) -> None:
        raise RuntimeError(
            "TorchScript cannot compile metalrnn's modules: use torch.export or torch.jit.trace, "
            "or script the model inside `with metalrnn.torch.reverted(model):`"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        # Torch's quantisers give every module a `qconfig`, and then replace only exact types.
        if name == "qconfig":
            warnings.warn(
                f"torch's quantisation leaves a converted {type(self).__name__} in floating point. "
                "To quantise it too, do so inside `with metalrnn.torch.reverted(model):`",
                stacklevel=2,
            )
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return self._marked(super().extra_repr())

    def _marked(self, arguments: str) -> str:
        """The arguments that `repr` shows, with one that tells the module from torch's."""
        mark = f"backend={self.backend!r}" if self.backend else "kernels=metalrnn"
        return arguments if mark in arguments else ", ".join(filter(None, (arguments, mark)))


class Layers(Recurrent, nn.RNNBase):
    """What the modules that take a sequence share."""

    recompute: bool = False

    def __init__(
        self, *args: Any, backend: str | None = None, recompute: bool = False, **kwargs: Any
    ) -> None:
        recompute = _checks.flag("recompute", recompute)
        super().__init__(*args, backend=backend, **kwargs)
        self.recompute = recompute

    def _marked(self, arguments: str) -> str:
        marked, mark = super()._marked(arguments), ", recompute=True"
        return marked + mark if self.recompute and mark not in marked else marked

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Any = None,
        lengths: Any = None,  # not keyword-only: an ONNX exporter passes the defaults by position
        resets: Any = None,
    ) -> Any:
        """The output and the final state, as torch.nn's module gives them.

        Args:
            input: A tensor or a `PackedSequence`.
            hx: The initial state, or None for zeros.
            lengths: One integer a row, from 0 to T, in any order. The output is zero in the
                padding, and each row's final state is from its own last step.
            resets: Booleans with the input's shape, less the features. True at t means that a new
                sequence starts at t: no state and no gradient crosses from t - 1.
        """
        if not isinstance(input, Tensor):
            if isinstance(input, Proxy):
                return self._as_leaf(input, hx, lengths=lengths, resets=resets)
            if isinstance(input, PackedSequence):
                if lengths is not None or resets is not None:
                    raise ValueError("lengths and resets need a padded input, got a PackedSequence")
                return self._forward_packed(input, hx)
        rank = _arguments.rank(self.mode.partition("_")[0], input, (2, 3))
        options = self._options("TF" if rank == 2 else "BTF" if self.batch_first else "TBF")
        if resets is not None:
            resets = _arguments.as_resets(input, resets)
        if lengths is not None:
            lengths = _arguments.as_lengths(options, input, lengths)
        state = _arguments.split_state(options, hx)
        seed = _arguments.draw_seed(input) if options.dropout else None
        inputs = input, *state, lengths, resets, seed, *self._layer_weights()
        results = _arguments.run(options, inputs)
        return results[0], (results[1], results[2]) if len(results) == 3 else results[1]

    def _forward_packed(self, packed: PackedSequence, hx: Any) -> tuple[PackedSequence, Any]:
        options, weights = self._options(PACKED), self._layer_weights()
        data, *final = _arguments.run_packed(options, packed, hx, weights)
        return PackedSequence(data, *packed[1:]), tuple(final) if len(final) == 2 else final[0]

    def _options(self, axes: str) -> Options:
        return Options(
            self.mode.lower(),
            self.input_size,
            self.hidden_size,
            self.proj_size,
            self.num_layers,
            2 if self.bidirectional else 1,
            bool(self.bias),
            axes,
            self.dropout if self.training and self.num_layers > 1 else 0.0,
            self.backend,
            bool(self.recompute),
        )

    def _layer_weights(self) -> list[Any]:
        return self._weights(_internals.weight_names(self) or self._usual_names())

    def _usual_names(self) -> list[str]:
        fields = weight_fields(self.bias, self.proj_size > 0)
        layers, directions = range(self.num_layers), range(1 + self.bidirectional)
        return [parameter_name(f, layer, d) for layer in layers for d in directions for f in fields]

    def flatten_parameters(self) -> None:
        """Does nothing: the kernels read each weight where it lies."""


class _SingleStep(Recurrent, nn.RNNCellBase):
    _title: ClassVar[str]  # the name of torch's class
    _cell: str

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        """The next state, as torch.nn's cell gives it."""
        if isinstance(input, Proxy):
            return self._as_leaf(input, hx)
        axes = "BF" if _arguments.rank(self._title, input, (1, 2)) == 2 else "F"
        weights = self._weights(_CELL_WEIGHTS)
        if weights[2] is None or weights[3] is None:
            weights = _arguments.both_biases_or_neither(*weights)
        sizes, bias = (self.input_size, self.hidden_size, 0, 1, 1), len(weights) == 4
        options = Options(self._cell, *sizes, bias, axes, 0.0, self.backend)
        inputs = input, *_arguments.split_state(options, hx), None, None, None, *weights
        final = _arguments.run(options, inputs)
        return (final[0], final[1]) if len(final) == 2 else final[0]


class _GatedStep(_SingleStep):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        backend: str | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, device, dtype, backend=backend)


# `__module__` is the public one, so that pickles outlive any renaming of this file.


class LSTM(Layers, nn.LSTM):
    """`torch.nn.LSTM` on our kernels. `backend` names a device; None follows the tensors.

    With `recompute`, training keeps only a state now and then, and computes the rest again.
    """

    __module__ = "metalrnn.torch"


class GRU(Layers, nn.GRU):
    """`torch.nn.GRU` on our kernels. `backend` names a device; None follows the tensors.

    With `recompute`, training keeps only a state now and then, and computes the rest again.
    """

    __module__ = "metalrnn.torch"


class RNN(Layers, nn.RNN):
    """`torch.nn.RNN` on our kernels. `backend` names a device; None follows the tensors.

    With `recompute`, training keeps only a state now and then, and computes the rest again.
    """

    __module__ = "metalrnn.torch"


class LSTMCell(_GatedStep, nn.LSTMCell):
    """`torch.nn.LSTMCell` on our kernels. `backend` names a device; None follows the tensors."""

    __module__ = "metalrnn.torch"
    _title, _cell = "LSTMCell", "lstm"


class GRUCell(_GatedStep, nn.GRUCell):
    """`torch.nn.GRUCell` on our kernels. `backend` names a device; None follows the tensors."""

    __module__ = "metalrnn.torch"
    _title, _cell = "GRUCell", "gru"


class RNNCell(_SingleStep, nn.RNNCell):
    """`torch.nn.RNNCell` on our kernels. `backend` names a device; None follows the tensors."""

    __module__ = "metalrnn.torch"
    _title = "RNNCell"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: Any = None,
        *,
        backend: str | None = None,
    ) -> None:
        arguments = input_size, hidden_size, bias, nonlinearity, device, dtype
        super().__init__(*arguments, backend=backend)

    @property
    def _cell(self) -> str:  # type: ignore[override]
        if self.nonlinearity not in cells.RNN_BY_NONLINEARITY:
            raise RuntimeError(f"Unknown nonlinearity: {self.nonlinearity}")
        return cells.RNN_BY_NONLINEARITY[self.nonlinearity].name
