"""The golden reference's loops over rows and time, for one direction of one layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.typing import NDArray

from metalrnn.refimpl.golden import cells
from metalrnn.refimpl.golden.cells import Floats, Parameters, add, zeros_like
from metalrnn.refimpl.tuned.jit import helper, kernel


class Loops(NamedTuple):
    forward: Callable[..., None]
    backward: Callable[..., None]


@helper
def enters_with_zero_state(resets: NDArray[Any], b: int, t: int, length: int, reverse: bool) -> Any:
    """A reset at t cuts between t - 1 and t, whichever way time runs."""
    if reverse:
        return t + 1 < length and resets[t + 1, b]
    return resets[t, b]


def loops(step: Callable[..., Any], step_backward: Callable[..., Any]) -> Loops:
    """Both passes for a cell. Every output arrives zeroed and is added to."""

    @kernel
    def golden_forward(
        w: Parameters,
        x: Floats,  # (T, B, I)
        lengths: NDArray[Any],  # (B,)
        resets: NDArray[Any],  # (T, B)
        reverse: bool,
        initial: tuple[Floats, Floats],  # (B, P), (B, H)
        y: Floats,  # out: (T, B, P)
        final: tuple[Floats, Floats],  # out
        entering: tuple[Floats, Floats],  # out: each step's entering state, (T, B, P), (T, B, H)
    ) -> None:
        for b in range(len(lengths)):
            h, c = initial[0][b], initial[1][b]
            for n in range(lengths[b]):
                t = lengths[b] - 1 - n if reverse else n
                if enters_with_zero_state(resets, b, t, lengths[b], reverse):
                    h, c = zeros_like(h), zeros_like(c)
                add(entering[0][t, b], h)
                add(entering[1][t, b], c)
                h, c = step(w, x[t, b], h, c)
                add(y[t, b], h)
            add(final[0][b], h)
            add(final[1][b], c)

    @kernel
    def golden_backward(
        w: Parameters,
        x: Floats,
        lengths: NDArray[Any],
        resets: NDArray[Any],
        reverse: bool,
        entering: tuple[Floats, Floats],
        dy: Floats,
        d_final: tuple[Floats, Floats],
        dx: Floats,  # out
        d_initial: tuple[Floats, Floats],  # out
        dw: Parameters,  # out
    ) -> None:
        for b in range(len(lengths)):
            dh, dc = d_final[0][b].copy(), d_final[1][b].copy()
            for n in range(lengths[b]):
                t = n if reverse else lengths[b] - 1 - n
                add(dh, dy[t, b])
                h, c = entering[0][t, b], entering[1][t, b]
                dx_t, dh, dc = step_backward(w, dw, x[t, b], h, c, dh, dc)
                add(dx[t, b], dx_t)
                if enters_with_zero_state(resets, b, t, lengths[b], reverse):
                    dh, dc = zeros_like(dh), zeros_like(dc)
            add(d_initial[0][b], dh)
            add(d_initial[1][b], dc)

    return Loops(golden_forward, golden_backward)


LSTM = loops(cells.lstm_step, cells.lstm_step_backward)
GRU = loops(cells.gru_step, cells.gru_step_backward)
