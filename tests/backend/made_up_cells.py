"""Cells whose counts are none of the built-in ones', each as a shader, vector code and torch.

`WIDE` has five gates and three states. `NARROW` has two gates, and reads its own h.
"""

import torch

from metalrnn.backend.cell import Cell
from metalrnn.refimpl.tuned.vector.activations import tanh
from metalrnn.refimpl.tuned.vector.cell import CellGradients, Equations


def wide_step(from_x, from_h, h, c):
    a, b, p, q, r = (from_x + from_h).tanh().chunk(5, -1)
    u, v = c.chunk(2, -1)
    u, v = a * u + b, p * v + q * u
    return r * (u - v), torch.cat([u, v], -1)


def _wide_activate(from_x, from_h, local):
    return [*(tanh(x + h) for x, h in zip(from_x, from_h, strict=True)), *local]


def _wide_advance(saved):
    a, b, p, q, r, u, v = saved
    u, v = a * u + b, p * v + q * u
    return r * (u - v), [u, v]


def _wide_differentiate(saved, grad_h, grad_local):
    a, b, p, q, r, u, v = saved
    du, dv = grad_local[0] + grad_h * r, grad_local[1] - grad_h * r
    after = [du * u, du, dv * v, dv * u, grad_h * (a * u + b - (p * v + q * u))]
    gates = [grad * (1 - gate * gate) for grad, gate in zip(after, saved, strict=False)]
    return CellGradients(gates, [], [du * a + dv * q, dv * p])


_WIDE_SHADER = """
#include "common/activations.h"
#include "cells/cell.h"

inline Slots cell_forward(Slots input, Slots recurrent, thread State& state) {
    const float4 z = input.pieces[0] + recurrent.pieces[0];
    const float4 g = float4(safe_tanh(z.x), safe_tanh(z.y), safe_tanh(z.z), safe_tanh(z.w));
    const float r = safe_tanh(input.pieces[1].x + recurrent.pieces[1].x);
    const float u = state.c[0], v = state.c[1];
    state.c[0] = g.x * u + g.y;
    state.c[1] = g.z * v + g.w * u;
    state.h = r * (state.c[0] - state.c[1]);
    return Slots{{g, float4(r, 0.0f, 0.0f, 0.0f)}};
}

inline Slots cell_backward(Slots saved, State entering, thread State& grad) {
    const float4 g = saved.pieces[0];
    const float r = saved.pieces[1].x, u = entering.c[0], v = entering.c[1];
    const float du = grad.c[0] + grad.h * r, dv = grad.c[1] - grad.h * r;
    const float dr = grad.h * (g.x * u + g.y - (g.z * v + g.w * u)) * (1.0f - r * r);
    grad = State{0.0f, {du * g.x + dv * g.w, dv * g.z}};
    const float4 dg = float4(du * u, du, dv * v, dv * u) * (float4(1.0f) - g * g);
    return Slots{{dg, float4(dr, 0.0f, 0.0f, 0.0f)}};
}
"""

WIDE = Cell(
    "wide",
    5,
    3,
    7,
    _WIDE_SHADER,
    lambda: Equations(_wide_activate, _wide_advance, _wide_differentiate),
)


def narrow_step(from_x, from_h, h, c):
    a, b = (from_x + from_h).tanh().chunk(2, -1)
    return a * h + b, c


def _narrow_advance(saved):
    a, b, h = saved
    return a * h + b, [a * h + b]


def _narrow_differentiate(saved, grad_h, grad_local):
    (a, b, h), total = saved, grad_h + grad_local[0]
    return CellGradients([total * h * (1 - a * a), total * (1 - b * b)], [], [total * a])


_NARROW_SHADER = """
#include "common/activations.h"
#include "cells/cell.h"

inline Slots cell_forward(Slots input, Slots recurrent, thread State& state) {
    const float a = safe_tanh(input.pieces[0] + recurrent.pieces[0]);
    const float b = safe_tanh(input.pieces[1] + recurrent.pieces[1]);
    state.h = a * state.h + b;
    return Slots{{a, b}};
}

inline Slots cell_backward(Slots saved, State entering, thread State& grad) {
    const float a = saved.pieces[0], b = saved.pieces[1], dh = grad.h;
    grad.h = dh * a;
    return Slots{{dh * entering.h * (1.0f - a * a), dh * (1.0f - b * b)}};
}
"""

NARROW = Cell(
    "narrow",
    2,
    1,
    3,
    _NARROW_SHADER,
    lambda: Equations(_wide_activate, _narrow_advance, _narrow_differentiate),
    reads_h=True,
)

STEPS = {WIDE: wide_step, NARROW: narrow_step}
