// The LSTM cell, for one hidden unit. Its four gates travel together as (i, f, g, o).
#include "common/activations.h"
#include "cells/cell.h"

inline float next_c(float4 gates, float c) { return gates.y * c + gates.x * gates.z; }

// Returns the activated gates.
inline float4 cell_forward(float4 input, float4 recurrent, thread State& state) {
    const float4 a = input + recurrent;
    const float4 gates =
        float4(safe_sigmoid(a.x), safe_sigmoid(a.y), safe_tanh(a.z), safe_sigmoid(a.w));
    state.c[0] = next_c(gates, state.c[0]);
    state.h = gates.w * safe_tanh(state.c[0]);
    return gates;
}

inline float4 cell_backward(float4 gates, State entering, thread State& grad) {
    const float i = gates.x, f = gates.y, g = gates.z, o = gates.w, c = entering.c[0];
    const float squashed = safe_tanh(next_c(gates, c));
    const float dh = grad.h, dc = grad.c[0] + dh * (o * (1.0f - squashed * squashed));
    grad.h = 0.0f;
    grad.c[0] = dc * f;
    return float4(dc * (g * i * (1.0f - i)), dc * (c * f * (1.0f - f)), dc * (i * (1.0f - g * g)),
                  dh * (squashed * o * (1.0f - o)));
}
