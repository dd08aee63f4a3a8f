"""The LSTM of the kernel API."""

from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from metalrnn import _checks
from metalrnn._layers.calls import Gradients, Tape
from metalrnn._layers.module import Recurrent
from metalrnn._layers.operands import Operand
from metalrnn.backend import cells


class LSTM(Recurrent):
    """A multi-layer LSTM with the arguments, shapes and parameter names of `torch.nn.LSTM`.

    Args:
        device: One of `metalrnn.devices()`, or "auto".
        dtype: "float32", or "float64" on the CPU.
        seed: Fixes the initial weights.
        weight_dtype: "float16", or "int8" with a scale for each row, rounds `weight_ih` and
            `weight_hh` for faster inference. Sums and states stay float32.
    """

    __module__ = "metalrnn"
    _cell = cells.LSTM
    _own_options = ("proj_size",)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: str = "auto",
        dtype: DTypeLike = "float32",
        *,
        seed: int | None = None,
        weight_dtype: DTypeLike | None = None,
    ) -> None:
        options = num_layers, bias, batch_first, dropout, bidirectional, proj_size
        super().__init__(input_size, hidden_size, *options, device, dtype, seed, weight_dtype)

    @property
    def proj_size(self) -> int:
        return self._spec.proj_size

    def __call__(
        self,
        x: Operand,
        state: tuple[Operand, Operand] | None = None,
        lengths: ArrayLike | None = None,
        resets: ArrayLike | None = None,
    ) -> tuple[Operand, tuple[Operand, Operand]]:
        """Inference: return `y, (h, c)`, with no dropout and nothing kept.

        Args:
            x: (T, B, I); (B, T, I) with `batch_first`; or (T, I) unbatched.
            state: (h0, c0), each (layers * directions, B, size). None is zero.
            lengths: Each row's number of steps, 0 to T. The output is zero past it.
            resets: Booleans shaped like x without its last axis. True starts a new sequence.
        """
        h0, c0 = _pair(state)
        y, h, c = self._caller.forward(self._parameters, (x, h0, c0, lengths, resets))
        return y, (h, c)

    def forward(
        self,
        x: Operand,
        state: tuple[Operand, Operand] | None = None,
        lengths: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        training: bool = True,
        seed: int | None = None,
        *,
        recompute: bool = False,
    ) -> tuple[Operand, tuple[Operand, Operand], Tape]:
        """Like a call, but return `y, (h, c), tape` for `backward`.

        `training` turns dropout on. One `seed` gives one mask on every device; None, a new one.
        `recompute` keeps only a state now and then, and `backward` computes the rest again.
        """
        given, dropout = (x, *_pair(state), lengths, resets), self._start_training(training, seed)
        recompute = _checks.flag("recompute", recompute)
        y, h, c, tape = self._caller.forward(self._parameters, given, dropout, True, recompute)
        return y, (h, c), tape

    def backward(
        self,
        tape: Tape,
        grad_y: Operand | None = None,
        grad_h: Operand | None = None,
        grad_c: Operand | None = None,
    ) -> Gradients:
        """The gradients of the call that made `tape`. An incoming one that is None is zero."""
        return self._caller.backward(tape, (grad_y, grad_h, grad_c))


def _pair(state: Any) -> tuple[Any, Any]:
    if state is None:
        return None, None
    if not isinstance(state, (tuple, list)):
        raise TypeError(f"state must be a pair (h0, c0), got a {type(state).__name__}")
    if len(state) != 2:
        raise ValueError(f"state must be a pair (h0, c0), got {len(state)} items")
    return state[0], state[1]
