"""The golden reference's loops over time, for one direction of one layer."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from metalrnn.refimpl._interrupts import interrupts_deferred
from metalrnn.refimpl.golden.affine import affine, affine_backward
from metalrnn.refimpl.golden.cell import Cell, Floats


class Weights(NamedTuple):
    """Of one direction of one layer, under torch's names. P is H without a projection."""

    weight_ih: Floats  # (gates * H, I)
    weight_hh: Floats  # (gates * H, P)
    bias_ih: Floats  # (gates * H,), zeros without biases
    bias_hh: Floats
    weight_hr: Floats  # (P, H), or (0, H) without a projection


class Direction:
    """One direction of one layer. A state is a list of (B, width) arrays, h first."""

    def __init__(
        self,
        cell: Cell,
        w: Weights,
        lengths: NDArray[Any],  # (B,)
        resets: NDArray[Any],  # (T, B)
        reverse: bool,
    ) -> None:
        self.cell, self.w = cell, w
        T = int(lengths.max(initial=0))
        self._times = range(T)[::-1] if reverse else range(T)
        self._is_running = np.arange(T)[:, None] < lengths  # (T, B)
        # A reset at t cuts between t - 1 and t, whichever way time runs.
        self._enters_with_zero = resets[:T] & self._is_running
        if reverse:
            self._enters_with_zero = np.roll(self._enters_with_zero, -1, axis=0)
            self._enters_with_zero[-1:] = False
        self._has_reset = self._enters_with_zero.any(axis=1)

    def forward(self, x: Floats, initial: Sequence[Floats]) -> tuple[Floats, list[Floats]]:
        """From x (T, B, I) to y (T, B, P) and the final state."""
        state = [part.copy() for part in initial]
        y = np.zeros((len(x), *state[0].shape), x.dtype)
        self._x = x
        self._entering: dict[int, list[Floats]] = {}  # by time, for the rows that are running
        # A step may compile, and a Ctrl-C that arrives in a callback from LLVM would be lost.
        with interrupts_deferred() as deliver_interrupt:
            for t, rows in self._steps(self._times):
                self._reset(t, state)
                self._entering[t] = [part[rows].copy() for part in state]
                leaving = self._step(x[t, rows], self._entering[t])
                for part, new in zip(state, leaving, strict=True):
                    part[rows] = new
                y[t, rows] = leaving[0]
                deliver_interrupt()
        return y, state

    def backward(
        self, dy: Floats, d_final: Sequence[Floats]
    ) -> tuple[Floats, list[Floats], Weights]:
        """The gradients of the last `forward`'s x, of its initial state, and of the weights."""
        d_state = [part.copy() for part in d_final]
        dx, dw = np.zeros_like(self._x), Weights(*map(np.zeros_like, self.w))
        with interrupts_deferred() as deliver_interrupt:
            for t, rows in self._steps(self._times[::-1]):
                d_state[0][rows] += dy[t, rows]
                d_leaving = [part[rows] for part in d_state]
                dx[t, rows], d_entering = self._step_backward(
                    self._x[t, rows], self._entering[t], d_leaving, dw
                )
                for part, new in zip(d_state, d_entering, strict=True):
                    part[rows] = new
                self._reset(t, d_state)
                deliver_interrupt()
        return dx, d_state, dw

    def _steps(self, times: range) -> Iterator[tuple[int, Any]]:
        """Each time, with an index of the rows that have not ended by then."""
        all_running = np.all(self._is_running, axis=1).tolist()
        for t in times:
            yield t, slice(None) if all_running[t] else self._is_running[t]

    def _reset(self, t: int, state: list[Floats]) -> None:
        if self._has_reset[t]:
            for part in state:
                part[self._enters_with_zero[t]] = 0

    def _step(self, x: Floats, state: list[Floats]) -> list[Floats]:
        W_hr = self.w.weight_hr
        m, *others = self._unprojected(*self._products(x, state[0]), state)
        return [_affine(W_hr, np.zeros(len(W_hr), x.dtype), m) if len(W_hr) else m, *others]

    def _step_backward(
        self, x: Floats, state: list[Floats], d_leaving: list[Floats], dw: Weights
    ) -> tuple[Floats, list[Floats]]:
        w, (u, v) = self.w, self._products(x, state[0])
        if len(w.weight_hr):
            m = self._unprojected(u, v, state)[0]
            dm, no_bias = _zeros(m), np.zeros(len(w.weight_hr), x.dtype)
            affine_backward(w.weight_hr, m, d_leaving[0], dw.weight_hr, no_bias, dm)
            d_leaving = [dm, *d_leaving[1:]]
        du, dv, dx, *d_state = map(_zeros, (u, v, x, *state))
        self.cell.step_backward(u, v, *state, *d_leaving, du, dv, *d_state)
        affine_backward(w.weight_ih, x, du, dw.weight_ih, dw.bias_ih, dx)
        affine_backward(w.weight_hh, state[0], dv, dw.weight_hh, dw.bias_hh, d_state[0])
        return dx, d_state

    def _products(self, x: Floats, h: Floats) -> tuple[Floats, Floats]:
        """u = W_ih x + b_ih and v = W_hh h + b_hh"""
        w = self.w
        return _affine(w.weight_ih, w.bias_ih, x), _affine(w.weight_hh, w.bias_hh, h)

    def _unprojected(self, u: Floats, v: Floats, state: list[Floats]) -> list[Floats]:
        leaving = [np.zeros((len(u), self.w.weight_hr.shape[1]), u.dtype) for _ in state]
        self.cell.step(u, v, *state, *leaving)
        return leaving


def _affine(W: Floats, b: Floats, x: Floats) -> Floats:
    y = np.empty((len(x), len(W)), x.dtype)
    affine(W, b, x, y)
    return y


def _zeros(like: Floats) -> Floats:
    return np.zeros(like.shape, like.dtype)  # several times as quick as np.zeros_like
