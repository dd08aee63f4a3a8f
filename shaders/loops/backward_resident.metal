// The backward time loop with the weights and the gradient in registers: one barrier a step.
#include "common/launch.h"
#include "loops/backward.h"
#include "loops/resident.h"

// What one unit reads from device memory for one step.
struct Inputs {
    Slots gates;
    State entering;
    float grad_y;
    uint reset;
};

inline Inputs load_inputs(constant Params& p, Sequence q, uint t, uint j, device const float* saved,
                          device const float* grad_y, device const uchar* resets) {
    const uint row = step_row(p.n, q, t);
    return Inputs{((device const Slots*)saved)[slots_index(p.n, row, j)],
                  saved_state(p.n, p.saved, row * p.n.H + j, saved),
                  grad_y_at(p, grad_y, q, t, j),
                  is_reset(q, p.bounds, resets, t)};
}

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void backward_resident(constant Params& p [[buffer(0)]],
                              device uint* stamps [[buffer(1)]],
                              device const float4* packed [[buffer(2)]],
                              device const float* saved [[buffer(3)]],
                              device const int* lengths [[buffer(4)]],     // (B,)
                              device const uchar* resets [[buffer(5)]],    // (T, B)
                              device const int* starts [[buffer(6)]],      // (T + 1,)
                              device const float* grad_y [[buffer(7)]],    // (T, B, D*H)
                              device const float* grad_h_n [[buffer(8)]],  // (D, B, H)
                              device const float* grad_c_n [[buffer(9)]],
                              device float* grad_h0 [[buffer(10)]],  // (D, B, H): also the carry
                              device float* grad_c0 [[buffer(11)]],
                              device Slots* grads [[buffer(12)]],  // (T, B, D, H): of the slots
                              uint tid [[thread_position_in_threadgroup]],
                              uint group [[threadgroup_position_in_grid]],
                              uint threads [[threads_per_threadgroup]]) {
    // Steps take the two in turn, so that none is written while a slower thread still reads it.
    threadgroup float4 vectors[2][MR_SIZE * MR_SLOTS / 4];
    if (!begin_group(stamps, group, tid, threads)) return;
    const Sizes n = p.n;
    const uint index = p.range.first_group + group, j = tid / MR_LANES;
    const Sequence q = sequence_of(n, p.bounds, lengths, starts, index / n.D, index % n.D);
    const bool leads = tid % MR_LANES == 0, owns = leads && j < n.H;
    Weights<4 * MR_LANES> weights;
    weights.load(packed + packed_hh(n, q.d), n.slot_quads, ceil_div(n.H, 4), tid);

    const uint h_at = p.grad_h0 + state_row(n, q) * n.H + j;
    const bool fresh = p.range.first == 0;
    const uint onward = q.d == 0 ? -1 : 1;
    State grad = zero_state();
    if (owns) {
        grad.h = fresh ? or_zero(grad_h_n, p.grad_h_n, q.d, q.b, j) : grad_h0[h_at];
        if (fresh) take_c(grad, n, q, j, grad_c_n, p.grad_c_n);
        else load_c(grad, n, q, j, grad_c0 + p.grad_c0);
    }

    // A step's inputs are loaded MR_AHEAD steps early, so that arithmetic hides their latency.
    const Steps steps = stored_steps(n, p.range, q, 1 - q.d);
    uint t = time_undone(n, q.d, steps.first), left = steps.count;
    Inputs inputs[MR_AHEAD];
#pragma unroll
    for (uint i = 0; i < MR_AHEAD; i++) {
        inputs[i] = Inputs{zero_slots(), zero_state(), 0.0f, 0};
        if (owns && i < left) {
            inputs[i] = load_inputs(p, q, t + i * onward, j, saved, grad_y, resets);
        }
    }

    for (uint side = 0; left > 0;) {
#pragma unroll
        for (uint i = 0; i < MR_AHEAD; i++) {
            if (left == 0) break;
            const bool active = owns && t < q.length, reset = inputs[i].reset != 0;
            Slots grad_slots = zero_slots();
            if (active) {
                grad.h += inputs[i].grad_y;
                grad_slots = cell_backward(inputs[i].gates, inputs[i].entering, grad);
            }
            if (leads) ((threadgroup Slots*)vectors[side])[j] = grad_slots;
            if (owns) grads[slots_index(n, step_row(n, q, t), j)] = grad_slots;
            if (owns && left > MR_AHEAD) {
                inputs[i] = load_inputs(p, q, t + MR_AHEAD * onward, j, saved, grad_y, resets);
            }
            threadgroup_barrier(mem_flags::mem_threadgroup);

            const float recurrent = own_sum(weights.times(vectors[side], t, tid), j);
            if (active) grad.h += recurrent;
            if (reset) grad = zero_state();
            t += onward;
            side ^= 1;
            left--;
        }
    }
    if (owns) {
        grad_h0[h_at] = grad.h;
        store_c(grad, n, q, j, grad_c0 + p.grad_c0);
    }
    finish_group(stamps, group, tid);
}
