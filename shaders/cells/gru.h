// The GRU cell, for one hidden unit. The reset gate scales only the recurrent half of the candidate
// n, so the halves travel apart, and a GRU has four slots too: (r, z, n, n's recurrent half).
#include "common/activations.h"
#include "cells/cell.h"

enum { HAS_C = 0 };

// Moves `state` one step on, and returns the slots for the backward pass. `input` is W_ih x with
// the biases, n's recurrent bias in the last slot. `recurrent` is W_hh h, in the first three.
inline float4 cell_forward(float4 input, float4 recurrent, thread State& state) {
    const float r = safe_sigmoid(input.x + recurrent.x), z = safe_sigmoid(input.y + recurrent.y);
    const float n_recurrent = recurrent.z + input.w;
    const float n = safe_tanh(input.z + r * n_recurrent);
    state.h = (1.0f - z) * n + z * state.h;
    return float4(r, z, n, n_recurrent);
}

// Moves `grad` one step back, leaving out the path through W_hh, and returns the gradient of the
// slots before their activation. `h` is the one that entered the step.
inline float4 cell_backward(float4 gates, float h, thread State& grad) {
    const float r = gates.x, z = gates.y, n = gates.z, n_recurrent = gates.w;
    const float dh = grad.h, dn = dh * ((1.0f - z) * (1.0f - n * n));
    grad.h = dh * z;
    return float4(dn * (n_recurrent * r * (1.0f - r)), dh * ((h - n) * z * (1.0f - z)), dn, dn * r);
}
