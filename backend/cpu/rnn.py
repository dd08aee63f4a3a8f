"""Recurrent layers on the CPU, a step at a time in NumPy."""

import numpy as np

from metalrnn.backend import events
from metalrnn.backend.protocol import LayerSpec


def kernels() -> list[str]:
    return [f"{cell}_{way}" for cell in ("lstm", "gru") for way in ("forward", "backward")]


def saved_width(spec: LayerSpec) -> int:
    return spec.directions * (5 * spec.hidden_size + spec.output_size)


def estimate_seconds(spec: LayerSpec, T: int, B: int, training: bool) -> float:
    weights = spec.directions * spec.gates * spec.hidden_size * (spec.input_size + spec.output_size)
    return 1e-5 + 2 * weights * T * max(B, 4) * (3 if training else 1) / 1e11


def _sigmoid(x):
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def _start(state, d, shape, dtype):
    return np.zeros(shape, dtype) if state is None else state[d].copy()


def _walk(steps, T, B, d):
    """Each step, its live rows and those of them that enter it with a zero state."""
    lengths = np.full(B, T) if steps.lengths is None else np.clip(steps.lengths, 0, T)
    for t in reversed(range(T)) if d else range(T):
        rows = np.flatnonzero(lengths > t)
        cut = rows[:0]
        if steps.resets is not None and t + d < T:
            cut = np.flatnonzero((lengths > t + d) & steps.resets[t + d])
        yield t, rows, cut


class layer:
    def __init__(self, spec, weights, frozen):
        self.spec, self.weights = spec, weights

    @np.errstate(all="ignore")
    def forward(self, x, initial, steps, y, final, saved):
        spec, (T, B, _) = self.spec, x.shape
        H, P = spec.hidden_size, spec.output_size
        events.launched("cpu", f"{spec.cell}_forward")
        y[...] = 0
        for d, w in enumerate(self.weights):
            h, c = _start(initial.h, d, (B, P), y.dtype), _start(initial.c, d, (B, H), y.dtype)
            for t, rows, cut in _walk(steps, T, B, d):
                h[cut], c[cut] = 0, 0
                a, b = x[t, rows] @ w.weight_ih.T, h[rows] @ w.weight_hh.T
                if spec.bias:
                    a, b = a + w.bias_ih, b + w.bias_hh
                if spec.cell == "lstm":
                    i, f, g, o = np.split(a + b, 4, 1)
                    i, f, g, o = _sigmoid(i), _sigmoid(f), np.tanh(g), _sigmoid(o)
                    keep = [i, f, g, o, c[rows], h[rows]]
                    c[rows] = f * c[rows] + i * g
                    out = o * np.tanh(c[rows])
                    h[rows] = out @ w.weight_hr.T if spec.proj_size else out
                else:
                    r, z = np.split(_sigmoid((a + b)[:, : 2 * H]), 2, 1)
                    n = np.tanh(a[:, 2 * H :] + r * b[:, 2 * H :])
                    keep = [r, z, n, b[:, 2 * H :], n, h[rows]]
                    h[rows] = (1 - z) * n + z * h[rows]
                y[t, rows, d * P : (d + 1) * P] = h[rows]
                if saved is not None:
                    saved.reshape(T, B, spec.directions, -1)[t, rows, d] = np.hstack(keep)
            final.h[d] = h
            if final.c is not None:
                final.c[d] = c

    @np.errstate(all="ignore")
    def backward(self, x, initial, steps, saved, grad_y, grad_final, grad_x, grad_initial, grads):
        spec, (T, B, _) = self.spec, x.shape
        H, P = spec.hidden_size, spec.output_size
        events.launched("cpu", f"{spec.cell}_backward")
        if grad_x is not None:
            grad_x[...] = 0
        for d, w in enumerate(self.weights):
            dh = _start(grad_final.h, d, (B, P), spec.dtype)
            dc = _start(grad_final.c, d, (B, H), spec.dtype)
            sums = [np.float64(0)] * 5
            for t, rows, cut in reversed(list(_walk(steps, T, B, d))):
                kept = saved.reshape(T, B, spec.directions, -1)[t, rows, d]
                i, f, g, o, c, h = np.split(kept, np.arange(1, 6) * H, 1)
                e, hr = dh[rows], 0
                if grad_y is not None:
                    e = e + grad_y[t, rows, d * P : (d + 1) * P]
                if spec.cell == "lstm":
                    tc = np.tanh(f * c + i * g)
                    if spec.proj_size:
                        hr, e = e.T @ (o * tc), e @ w.weight_hr
                    k = dc[rows] + e * o * (1 - tc * tc)
                    parts = k * g * i * (1 - i), k * c * f * (1 - f), k * i * (1 - g * g)
                    a = b = np.hstack([*parts, e * tc * o * (1 - o)])
                    dc[rows], dh[rows] = k * f, b @ w.weight_hh
                else:
                    dn = e * (1 - f) * (1 - g * g)
                    parts = dn * o * i * (1 - i), e * (h - g) * f * (1 - f)
                    a, b = np.hstack([*parts, dn]), np.hstack([*parts, dn * i])
                    dh[rows] = e * f + b @ w.weight_hh
                dh[cut], dc[cut] = 0, 0
                if grad_x is not None:
                    grad_x[t, rows] += a @ w.weight_ih
                terms = a.T @ x[t, rows], b.T @ h, a.sum(0), b.sum(0), hr
                sums = [total + term for total, term in zip(sums, terms, strict=True)]
            for into, total in zip(grads[d], sums, strict=True):
                if into is not None:
                    into[...] = total
            for into, part in zip(grad_initial, (dh, dc), strict=True):
                if into is not None:
                    into[d] = part
