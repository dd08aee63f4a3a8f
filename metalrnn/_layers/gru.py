"""The GRU of the kernel API."""

from numpy.typing import ArrayLike, DTypeLike

from metalrnn._layers.calls import Gradients, Tape
from metalrnn._layers.module import Recurrent
from metalrnn._layers.operands import Operand


class GRU(Recurrent):
    """A multi-layer GRU with `torch.nn.GRU`'s formula. Like `LSTM`, less `proj_size` and c."""

    __module__ = "metalrnn"
    _cell = "gru"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: str = "auto",
        dtype: DTypeLike = "float32",
        *,
        seed: int | None = None,
    ) -> None:
        options = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *options, 0, device, dtype, seed)

    def __call__(
        self,
        x: Operand,
        state: Operand | None = None,
        lengths: ArrayLike | None = None,
        resets: ArrayLike | None = None,
    ) -> tuple[Operand, Operand]:
        """Inference: return `y, h`. `state` is h0; the rest is as in `LSTM`."""
        y, h, _ = self._caller.infer(self._parameters, (x, state, None, resets), lengths)
        return y, h

    def forward(
        self,
        x: Operand,
        state: Operand | None = None,
        lengths: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        training: bool = True,
        seed: int | None = None,
    ) -> tuple[Operand, Operand, Tape]:
        """Like a call, but return `y, h, tape` for `backward`."""
        dropout = self._new_dropout(training, seed)
        y, h, _, tape = self._caller.forward(
            self._parameters, x, state, None, lengths, resets, dropout, keep=True
        )
        return y, h, tape

    def backward(
        self, tape: Tape, grad_y: Operand | None = None, grad_h: Operand | None = None
    ) -> Gradients:
        """The gradients of the call that made `tape`. An incoming one that is None is zero."""
        return self._caller.backward(tape, grad_y, grad_h, None)
