"""The calls of a module whose state is h alone."""

from numpy.typing import ArrayLike

from metalrnn import _checks
from metalrnn._layers.calls import Gradients, Tape
from metalrnn._layers.module import Recurrent
from metalrnn._layers.operands import Operand


class SingleState(Recurrent):
    def __call__(
        self,
        x: Operand,
        state: Operand | None = None,
        lengths: ArrayLike | None = None,
        resets: ArrayLike | None = None,
    ) -> tuple[Operand, Operand]:
        """Inference: return `y, h`. `state` is h0; the rest is as in `LSTM`."""
        y, h = self._caller.forward(self._parameters, (x, state, None, lengths, resets))
        return y, h

    def forward(
        self,
        x: Operand,
        state: Operand | None = None,
        lengths: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        training: bool = True,
        seed: int | None = None,
        *,
        recompute: bool = False,
    ) -> tuple[Operand, Operand, Tape]:
        """Like a call, but return `y, h, tape` for `backward`."""
        given, dropout = (x, state, None, lengths, resets), self._start_training(training, seed)
        recompute = _checks.flag("recompute", recompute)
        y, h, tape = self._caller.forward(self._parameters, given, dropout, True, recompute)
        return y, h, tape

    def backward(
        self, tape: Tape, grad_y: Operand | None = None, grad_h: Operand | None = None
    ) -> Gradients:
        """The gradients of the call that made `tape`. An incoming one that is None is zero."""
        return self._caller.backward(tape, (grad_y, grad_h))
