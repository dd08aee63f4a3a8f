"""Subclasses of torch.nn's recurrent modules. They hold no state of their own but `backend`."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.fx import Proxy
from torch.nn.utils.rnn import PackedSequence

from metalrnn.backend.protocol import Cell
from metalrnn.torch import _arguments, _packed, _repeats
from metalrnn.torch._call import Inputs, Options, check_shapes
from metalrnn.torch._places import check_backend

_CELL_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class Recurrent(nn.Module):
    """What the four modules share."""

    _cell: ClassVar[Cell]
    backend: str | None = None

    def __init__(self, *args: Any, backend: str | None = None, **kwargs: Any) -> None:
        check_backend(backend)
        super().__init__(*args, **kwargs)
        self.backend = backend

    def _run(self, names: Sequence[str], options: Options, inputs: Inputs) -> Sequence[Tensor]:
        """`names` are those of the weights."""
        if is_compiling():
            return _arguments.run(options, inputs)
        results = None if inputs[3] is None else _repeats.run_ragged(self, options, inputs)
        if results is None:
            results = _arguments.run(options, inputs)
            _repeats.note(self, names, options, inputs)
        return results

    def _as_leaf(self, input: Proxy, hx: Any, **keywords: Any) -> Any:
        """`torch.fx` records a call of torch.nn's modules without looking inside. So with ours."""
        tracer: Any = input.tracer
        return tracer.create_proxy(
            "call_module", tracer.path_of_module(self), (input, hx), keywords
        )

    def __prepare_scriptable__(self) -> None:
        raise RuntimeError(
            "TorchScript cannot compile metalrnn's modules: use torch.export or torch.jit.trace, "
            "or load the state dict into an unconverted model"
        )

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", backend={self.backend!r}" if self.backend else "")


class _Layers(Recurrent, nn.RNNBase):
    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Any = None,
        *,
        lengths: Any = None,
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
        is_plain = lengths is None and resets is None
        results = _repeats.run(self, input, hx) if is_plain and not is_compiling() else None
        if results is None:
            if isinstance(input, Proxy):
                return self._as_leaf(input, hx, lengths=lengths, resets=resets)
            if isinstance(input, PackedSequence):
                if not is_plain:
                    raise ValueError("lengths and resets need a padded input, got a PackedSequence")
                return self._forward_packed(input, hx)
            results = self._forward_padded(input, hx, lengths, resets)
        return results[0], (results[1], results[2]) if len(results) == 3 else results[1]

    def _forward_padded(self, x: Tensor, hx: Any, lengths: Any, resets: Any) -> Sequence[Tensor]:
        rank = _arguments.rank(self.mode, x, (2, 3))
        if resets is not None:
            resets = _arguments.as_resets(x, resets)
            may_repeat = lengths is None and not is_compiling()
            if may_repeat and (results := _repeats.run(self, x, hx, resets)):
                return results
        options = self._options("TF" if rank == 2 else "BTF" if self.batch_first else "TBF")
        if lengths is not None:
            lengths = _arguments.as_lengths(options, x, lengths)
        inputs = self._inputs(options, x, hx, lengths, resets)
        return self._run(self._flat_weights_names, options, inputs)

    def _forward_packed(self, packed: PackedSequence, hx: Any) -> tuple[PackedSequence, Any]:
        options, padding = self._options("TBF"), _packed.padding_of(packed)
        x = padding.pad(packed.data)
        if hx is not None:
            check_shapes(options, x, *_arguments.split_state(options, hx))
            hx = self.permute_hidden(hx, packed.sorted_indices)
        inputs = self._inputs(options, x, hx, padding.lengths, None)
        if padding.lengths is None:  # a repeat of it would take a plain call's axes for these
            y, *final = _arguments.run(options, inputs)
        else:
            y, *final = self._run(self._flat_weights_names, options, inputs)
        state: Any = tuple(final) if self._cell == "lstm" else final[0]
        output = PackedSequence(padding.pack(y), *packed[1:])
        return output, self.permute_hidden(state, packed.unsorted_indices)

    def _options(self, axes: str) -> Options:
        return Options(
            self._cell,
            self.input_size,
            self.hidden_size,
            self.proj_size,
            self.num_layers,
            2 if self.bidirectional else 1,
            self.bias,
            axes,
            self.dropout if self.training and self.num_layers > 1 else 0.0,
            self.backend,
        )

    def _inputs(self, options: Options, x: Tensor, hx: Any, *steps: Tensor | None) -> Inputs:
        state = _arguments.split_state(options, hx)
        seed = _arguments.draw_seed(x) if options.dropout else None
        # By name: `_flat_weights` misses `functional_call` and parametrizations.
        return x, *state, *steps, seed, *[getattr(self, name) for name in self._flat_weights_names]

    def flatten_parameters(self) -> None:
        """Does nothing: the kernels read each weight where it lies."""


class _Step(Recurrent, nn.RNNCellBase):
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

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        """The next state, as torch.nn's cell gives it."""
        final = None if is_compiling() else _repeats.run(self, input, hx)
        if final is None:
            if isinstance(input, Proxy):
                return self._as_leaf(input, hx)
            final = self._step(input, hx)
        return (final[0], final[1]) if len(final) == 2 else final[0]

    def _step(self, x: Tensor, hx: Any) -> Sequence[Tensor]:
        axes = "BF" if _arguments.rank(f"{self._cell.upper()}Cell", x, (1, 2)) == 2 else "F"
        weights = _both_biases_or_neither(*[getattr(self, name) for name in _CELL_WEIGHTS])
        sizes, bias = (self.input_size, self.hidden_size, 0, 1, 1), len(weights) == 4
        options = Options(self._cell, *sizes, bias, axes, 0.0, self.backend)
        inputs = x, *_arguments.split_state(options, hx), None, None, None, *weights
        return self._run(_CELL_WEIGHTS, options, inputs)


def _both_biases_or_neither(ih: Tensor, hh: Tensor, *biases: Tensor | None) -> list[Tensor]:
    """Torch lets users set just one of a cell's biases to None."""
    if biases[0] is None and biases[1] is None:
        return [ih, hh]
    return [ih, hh, *[ih.new_zeros(ih.shape[0]) if bias is None else bias for bias in biases]]


# `__module__` is the public one, so that pickles outlive any renaming of this file.


class LSTM(_Layers, nn.LSTM):
    """`torch.nn.LSTM` on our kernels. `backend` names a device; None follows the tensors."""

    __module__ = "metalrnn.torch"
    _cell = "lstm"


class GRU(_Layers, nn.GRU):
    """`torch.nn.GRU` on our kernels. `backend` names a device; None follows the tensors."""

    __module__ = "metalrnn.torch"
    _cell = "gru"


class LSTMCell(_Step, nn.LSTMCell):
    """`torch.nn.LSTMCell` on our kernels. `backend` names a device; None follows the tensors."""

    __module__ = "metalrnn.torch"
    _cell = "lstm"


class GRUCell(_Step, nn.GRUCell):
    """`torch.nn.GRUCell` on our kernels. `backend` names a device; None follows the tensors."""

    __module__ = "metalrnn.torch"
    _cell = "gru"
