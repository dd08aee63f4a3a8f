"""Subclasses of torch.nn's recurrent modules. They hold no state of their own but `backend`."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from metalrnn.backend.protocol import Cell
from metalrnn.torch import _arguments, _packed
from metalrnn.torch._call import Options, check_shapes
from metalrnn.torch._places import check_backend


class Recurrent(nn.Module):
    """What the four modules share."""

    _cell: ClassVar[Cell]
    backend: str | None = None

    def __init__(self, *args: Any, backend: str | None = None, **kwargs: Any) -> None:
        check_backend(backend)
        super().__init__(*args, **kwargs)
        self.backend = backend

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
    ) -> tuple[Any, Any]:
        """The output and the final state, as torch.nn's module gives them.

        Args:
            input: A tensor or a `PackedSequence`.
            hx: The initial state, or None for zeros.
            lengths: One integer a row, from 0 to T, in any order. The output is zero in the
                padding, and each row's final state is from its own last step.
            resets: Booleans with the input's shape, less the features. True at t means that a new
                sequence starts at t: no state and no gradient crosses from t - 1.
        """
        if isinstance(input, Tensor):
            rank = input.dim()
            if rank != 3 and rank != 2:
                raise ValueError(f"{self.mode}: Expected input to be 2D or 3D, got {rank}D instead")
            options = self._options("TF" if rank == 2 else "BTF" if self.batch_first else "TBF")
            h, c = _arguments.split_state(options, hx)
            if lengths is not None:
                lengths = _arguments.as_lengths(options, input, lengths)
            if resets is not None:
                resets = _arguments.as_resets(input, resets)
            y, *final = self._run(options, input, h, c, lengths, resets)
            return y, (final[0], final[1]) if self._cell == "lstm" else final[0]
        if not isinstance(input, PackedSequence):
            raise _arguments.not_a_tensor("input", input)
        if lengths is not None or resets is not None:
            raise ValueError("lengths and resets need a padded input, got a PackedSequence")
        return self._forward_packed(input, hx)

    def _forward_packed(self, packed: PackedSequence, hx: Any) -> tuple[PackedSequence, Any]:
        options, padding = self._options("TBF"), _packed.padding_of(packed)
        x = padding.pad(packed.data)
        if hx is not None:
            check_shapes(options, x, *_arguments.split_state(options, hx))
            hx = self.permute_hidden(hx, packed.sorted_indices)
        y, *final = self._run(
            options, x, *_arguments.split_state(options, hx), padding.lengths, None
        )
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

    def _run(self, options: Options, x: Tensor, *others: Tensor | None) -> Sequence[Tensor]:
        seed = _arguments.draw_seed(x) if options.dropout else None
        # By name: `_flat_weights` misses `functional_call` and parametrizations.
        weights = [getattr(self, name) for name in self._flat_weights_names]
        return _arguments.run(options, (x, *others, seed, *weights))

    def flatten_parameters(self) -> None:
        """Does nothing: the kernels read each weight where it lies."""


class _Step(Recurrent, nn.RNNCellBase):
    def forward(self, input: Tensor, hx: Any = None) -> Any:
        """The next state, as torch.nn's cell gives it."""
        if not isinstance(input, Tensor):
            raise _arguments.not_a_tensor("input", input)
        rank, cell = input.dim(), self._cell
        if rank != 2 and rank != 1:
            raise ValueError(
                f"{cell.upper()}Cell: Expected input to be 1D or 2D, got {rank}D instead"
            )
        biases = self._biases()
        sizes = self.input_size, self.hidden_size, 0, 1, 1
        options = Options(cell, *sizes, bool(biases), "BF" if rank == 2 else "F", 0.0, self.backend)
        h, c = _arguments.split_state(options, hx)
        inputs = input, h, c, None, None, None, self.weight_ih, self.weight_hh, *biases
        final = _arguments.run(options, inputs)
        return (final[0], final[1]) if cell == "lstm" else final[0]

    def _biases(self) -> tuple[Tensor, ...]:
        """Both or neither. Torch lets users set just one of them to None."""
        first: Any = self.bias_ih
        second: Any = self.bias_hh
        if first is not None and second is not None:
            return first, second
        if first is None and second is None:
            return ()
        zeros = (second if first is None else first).new_zeros(self.weight_ih.shape[0])
        return (zeros, second) if first is None else (first, zeros)


# `__module__` is the public one, so that pickles outlive any renaming of this file.


class LSTM(_Layers, nn.LSTM):  # type: ignore[misc]
    """`torch.nn.LSTM` on our kernels. `backend` names a device; None follows the tensors."""

    __module__ = "metalrnn.torch"
    _cell = "lstm"


class GRU(_Layers, nn.GRU):  # type: ignore[misc]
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
