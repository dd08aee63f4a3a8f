// The backward time loop with the weights and the gradient in registers: one barrier a step.
#include "common/launch.h"
#include "loops/backward.h"
#include "loops/resident.h"

// What one unit reads from device memory for one step.
struct Inputs {
    float4 gates;
    float memory, grad_y;
    uint reset;
};

inline Inputs load_inputs(constant Params& p, Sequence q, uint t, uint j, device const float* saved,
                          device const float* grad_y, device const uchar* resets) {
    const uint at = step_row(p.n, q, t) * p.n.H + j;
    return Inputs{((device const float4*)saved)[at], saved[p.saved.memory + at],
                  or_zero(grad_y, p.grad_y, t, q.b, q.d * p.n.H + j),
                  is_reset(q, p.bounds, resets, t)};
}

// The threads of four units each hold a part of all four's sums. Returns that of unit j: at each
// exchange a thread keeps the half that has its own unit, and sends the other.
inline float own_sum(float4 part, uint j) {
    const bool upper = (j & 2) != 0, odd = (j & 1) != 0;
    const ushort pair = 2 * MR_LANES, unit = MR_LANES;
    const float a = (upper ? part.z : part.x) + simd_shuffle_xor(upper ? part.x : part.z, pair);
    const float b = (upper ? part.w : part.y) + simd_shuffle_xor(upper ? part.y : part.w, pair);
    return unit_sum((odd ? b : a) + simd_shuffle_xor(odd ? a : b, unit));
}

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void backward_resident(constant Params& p [[buffer(0)]],
                              device uint* stamps [[buffer(1)]],
                              device const float4* packed [[buffer(2)]],
                              device const float* saved [[buffer(3)]],
                              device const int* lengths [[buffer(4)]],     // (B,)
                              device const uchar* resets [[buffer(5)]],    // (T, B)
                              device const float* grad_y [[buffer(6)]],    // (T, B, D*H)
                              device const float* grad_h_n [[buffer(7)]],  // (D, B, H)
                              device const float* grad_c_n [[buffer(8)]],
                              device float* grad_h0 [[buffer(9)]],  // (D, B, H): also the carry
                              device float* grad_c0 [[buffer(10)]],
                              device float4* grads [[buffer(11)]],  // (T, B, D, H): of the slots
                              uint tid [[thread_position_in_threadgroup]],
                              uint group [[threadgroup_position_in_grid]],
                              uint threads [[threads_per_threadgroup]]) {
    // Steps take the two in turn, so that none is written while a slower thread still reads it.
    threadgroup float4 vectors[2][MR_SIZE];
    if (!begin_group(stamps, group, tid, threads)) return;
    const Sizes n = p.n;
    const uint index = p.range.first_group + group, j = tid / MR_LANES;
    const Sequence q = sequence_of(n, p.bounds, lengths, index / n.D, index % n.D);
    const bool leads = tid % MR_LANES == 0, owns = leads && j < n.H;
    Weights<4 * MR_LANES> weights;
    weights.load(packed + packed_hh(n, q.d), n.H, ceil_div(n.H, 4), tid);

    const uint h_at = p.grad_h0 + state_row(n, q) * n.H + j;
    const uint c_at = p.grad_c0 + state_row(n, q) * n.H + j;
    const bool fresh = p.range.first == 0;
    const uint onward = q.d == 0 ? -1 : 1;
    State grad = {0.0f, 0.0f};
    if (owns) {
        grad.h = fresh ? or_zero(grad_h_n, p.grad_h_n, q.d, q.b, j) : grad_h0[h_at];
        if (HAS_C) grad.c = fresh ? or_zero(grad_c_n, p.grad_c_n, q.d, q.b, j) : grad_c0[c_at];
    }

    // A step's inputs are loaded MR_AHEAD steps early, so that arithmetic hides their latency.
    uint t = time_undone(n, q.d, p.range.first), left = p.range.last - p.range.first;
    Inputs inputs[MR_AHEAD];
#pragma unroll
    for (uint i = 0; i < MR_AHEAD; i++) {
        inputs[i] = Inputs{float4(0.0f), 0.0f, 0.0f, 0};
        if (owns && i < left) {
            inputs[i] = load_inputs(p, q, t + i * onward, j, saved, grad_y, resets);
        }
    }

    for (uint side = 0; left > 0;) {
#pragma unroll
        for (uint i = 0; i < MR_AHEAD; i++) {
            if (left == 0) break;
            const bool active = owns && t < q.length, reset = inputs[i].reset != 0;
            float4 grad_slots = float4(0.0f);
            if (active) {
                grad.h += inputs[i].grad_y;
                grad_slots = cell_backward(inputs[i].gates, inputs[i].memory, grad);
            }
            if (leads) vectors[side][j] = grad_slots;
            if (owns) grads[step_row(n, q, t) * n.H + j] = grad_slots;
            if (owns && left > MR_AHEAD) {
                inputs[i] = load_inputs(p, q, t + MR_AHEAD * onward, j, saved, grad_y, resets);
            }
            threadgroup_barrier(mem_flags::mem_threadgroup);

            const float recurrent = own_sum(weights.times(vectors[side], t, tid), j);
            if (active) grad.h += recurrent;
            if (reset) grad = State{0.0f, 0.0f};
            t += onward;
            side ^= 1;
            left--;
        }
    }
    if (owns) {
        grad_h0[h_at] = grad.h;
        if (HAS_C) grad_c0[c_at] = grad.c;
    }
    finish_group(stamps, group, tid);
}
