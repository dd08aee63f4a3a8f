// The plain RNN cell, for one hidden unit: h' = tanh(a), or relu(a) if MR_RELU is defined.
#include "common/activations.h"
#include "cells/cell.h"

#ifdef MR_RELU
inline float activated(float a) { return safe_relu(a); }
inline float activation_backward(float h, float dh) { return as_type<uint>(h) != 0 ? dh : 0.0f; }
#else
inline float activated(float a) { return safe_tanh(a); }
inline float activation_backward(float h, float dh) { return dh * (1.0f - h * h); }
#endif

// Returns the new h.
inline float cell_forward(float input, float recurrent, thread State& state) {
    state.h = activated(input + recurrent);
    return state.h;
}

inline float cell_backward(float h, State, thread State& grad) {
    const float dh = grad.h;
    grad.h = 0.0f;
    return activation_backward(h, dh);
}
