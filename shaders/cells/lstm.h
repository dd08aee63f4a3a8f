// The LSTM cell, for one hidden unit. Its four gates travel together as (i, f, g, o).
#include "common/activations.h"
#include "cells/cell.h"

enum { HAS_C = 1 };

inline float next_c(float4 gates, float c) { return gates.y * c + gates.x * gates.z; }

// Moves `state` one step on, and returns the activated gates for the backward pass.
// `input` is W_ih x with both biases, and `recurrent` is W_hh h.
inline float4 cell_forward(float4 input, float4 recurrent, thread State& state) {
    const float4 a = input + recurrent;
    const float4 gates =
        float4(safe_sigmoid(a.x), safe_sigmoid(a.y), safe_tanh(a.z), safe_sigmoid(a.w));
    state.c = next_c(gates, state.c);
    state.h = gates.w * safe_tanh(state.c);
    return gates;
}

// Moves `grad` one step back, leaving out the path through W_hh, and returns the gradient of the
// gates before their activation. `c` is the one that entered the step.
inline float4 cell_backward(float4 gates, float c, thread State& grad) {
    const float i = gates.x, f = gates.y, g = gates.z, o = gates.w;
    const float squashed = safe_tanh(next_c(gates, c));
    const float dh = grad.h, dc = grad.c + dh * (o * (1.0f - squashed * squashed));
    grad.h = 0.0f;
    grad.c = dc * f;
    return float4(dc * (g * i * (1.0f - i)), dc * (c * f * (1.0f - f)), dc * (i * (1.0f - g * g)),
                  dh * (squashed * o * (1.0f - o)));
}
