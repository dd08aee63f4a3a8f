// The GRU cell, for one hidden unit. The reset gate scales only the recurrent half of the candidate
// n, so n is a split gate, and the slots are (r, z, n, n's recurrent half).
#include "common/activations.h"
#include "cells/cell.h"

inline float4 cell_forward(float4 input, float4 recurrent, thread State& state) {
    const float r = safe_sigmoid(input.x + recurrent.x), z = safe_sigmoid(input.y + recurrent.y);
    const float n_recurrent = recurrent.z + input.w;
    const float n = safe_tanh(input.z + r * n_recurrent);
    state.h = (1.0f - z) * n + z * state.h;
    return float4(r, z, n, n_recurrent);
}

inline float4 cell_backward(float4 gates, State entering, thread State& grad) {
    const float r = gates.x, z = gates.y, n = gates.z, n_recurrent = gates.w;
    const float h = entering.h, dh = grad.h, dn = dh * ((1.0f - z) * (1.0f - n * n));
    grad.h = dh * z;
    return float4(dn * (n_recurrent * r * (1.0f - r)), dh * ((h - n) * z * (1.0f - z)), dn, dn * r);
}
