// The backward time loop with the weights and the gradient in registers: one barrier a step.
#include "common/launch.h"
#include "loops/backward.h"
#include "loops/resident.h"

// What one unit reads from device memory for one step.
struct Inputs {
    Slots gates;
    State entering;
    State grad;  // of the step's outputs
    uint reset, row;
};

inline Inputs load_inputs(constant Params& p, Sequence q, uint t, uint start, uint j,
                          device const float* saved, GradY grad_y,
                          device const float* grad_every_c, device const uchar* resets) {
    const uint row = step_row(p.n, q, t, start);
    State grad = zero_state();
    grad.h = grad_y_at(p.n, grad_y, q, t, start, j);
    add_grad_c(p, grad, grad_every_c, q, t, j);
    return Inputs{((device const Slots*)saved)[slots_index(p.n, row, j)],
                  saved_state(p.n, p.saved, row * p.n.H + j, saved), grad,
                  is_reset(q, p.bounds, resets, t), row};
}

typedef Weights<4 * MR_LANES> OwnWeights;

// As in the forward pass, dense input has its own copy of the loop.
template <bool PACKED>
inline void undo_steps(constant Params& p, Turn turn, Sequence q, thread OwnWeights& weights,
                       thread State& grad, device const float* saved, device const uchar* resets,
                       GradY grad_y, device const float* grad_every_c, device Slots* grads,
                       threadgroup float4* vectors, uint tid) {
    if (!PACKED) q.starts_end = 0;
    const Sizes n = p.n;
    const uint j = tid / MR_LANES;
    const bool leads = tid % MR_LANES == 0, owns = leads && j < n.H;

    // A step's inputs are loaded MR_AHEAD steps early, so that arithmetic hides their latency.
    // Its `start`, which says where they are, is loaded as much earlier again.
    const Steps steps = stored_steps(n, turn, q, 1 - q.d);
    const uint onward = q.d == 0 ? -1 : 1;
    uint t = time_undone(n, q.d, steps.first), left = steps.count;
    Inputs inputs[MR_AHEAD];
    uint start[MR_AHEAD];
#pragma unroll
    for (uint i = 0; i < MR_AHEAD; i++) {
        inputs[i] = Inputs{zero_slots(), zero_state(), zero_state(), 0, 0};
        start[i] = start_of(q, t + (MR_AHEAD + i) * onward);
        if (owns && i < left) {
            const uint later = t + i * onward;
            inputs[i] = load_inputs(p, q, later, start_of(q, later), j, saved, grad_y,
                                    grad_every_c, resets);
        }
    }

    for (uint side = 0; left > 0;) {
#pragma unroll
        for (uint i = 0; i < MR_AHEAD; i++) {
            if (left == 0) break;
            const bool active = owns && t < q.length, reset = inputs[i].reset != 0;
            Slots grad_slots = zero_slots();
            if (active) {
                grad.h += inputs[i].grad.h;
                for (uint m = 0; PURE && m < C_STATES; m++) grad.c[m] += inputs[i].grad.c[m];
                grad_slots = cell_backward(inputs[i].gates, inputs[i].entering, grad);
            }
            threadgroup float4* current = vectors + side * (MR_SIZE * MR_SLOTS / 4);
            if (leads) ((threadgroup Slots*)current)[j] = grad_slots;
            if (owns) grads[slots_index(n, inputs[i].row, j)] = grad_slots;
            if (owns && left > MR_AHEAD) {
                const uint later = t + MR_AHEAD * onward;
                inputs[i] = load_inputs(p, q, later, start[i], j, saved, grad_y, grad_every_c,
                                        resets);
            }
            start[i] = start_of(q, t + 2 * MR_AHEAD * onward);
            threadgroup_barrier(mem_flags::mem_threadgroup);

            const float recurrent = own_sum(weights.times<W_WIDE>(current, t, tid), j);
            if (active) grad.h += recurrent;
            if (reset) grad = zero_state();
            t += onward;
            side ^= 1;
            left--;
        }
    }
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
                              device float4* grads [[buffer(12)]],  // (T, B, D, H): of the slots
                              device const float* grad_every_c [[buffer(13)]],
#include "loops/backward_layers.h"
                              uint tid [[thread_position_in_threadgroup]],
                              uint group [[threadgroup_position_in_grid]],
                              uint threads [[threads_per_threadgroup]]) {
    // Steps take its halves in turn, so that neither is written while a slower thread reads it.
    threadgroup float4 vectors[2 * MR_SIZE * MR_SLOTS / 4];
    if (!begin_group(stamps, group, tid, threads)) return;
    const Turn turn = turn_of(p.range, p.stack, group, true);
    SELECT_LAYER(turn);
    const Sizes n = p.n;
    const uint b = turn.group / n.D, j = tid / MR_LANES;
    const Sequence q = sequence_of(n, p.bounds, lengths, starts, b, turn.group % n.D);
    const bool owns = tid % MR_LANES == 0 && j < n.H;
    OwnWeights weights;
    weights.find(packed + packed_hh(n, q.d), n.slot_quads, ceil_div(n.H, 4), tid);
    weights.keep(W_WIDE);

    const uint h_at = p.grad_h0 + state_row(n, q) * n.H + j;
    const bool fresh = turn.first == 0;
    State grad = zero_state();
    if (owns) {
        grad.h = fresh ? or_zero(grad_h_n, p.grad_h_n, q.d, q.b, j) : grad_h0[h_at];
        if (fresh) take_c(grad, n, q, j, grad_c_n, p.grad_c_n);
        else load_c(grad, n, q, j, grad_c0 + p.grad_c0);
    }

    const GradY incoming = grad_y_of(p, turn, grad_y);
    if (PURE || q.starts_end == 0) {  // MLX has no packed input
        undo_steps<false>(p, turn, q, weights, grad, saved, resets, incoming, grad_every_c,
                          (device Slots*)grads, vectors, tid);
    } else {
        undo_steps<true>(p, turn, q, weights, grad, saved, resets, incoming, grad_every_c,
                         (device Slots*)grads, vectors, tid);
    }
    if (owns) {
        grad_h0[h_at] = grad.h;
        store_c(grad, n, q, j, grad_c0 + p.grad_c0);
    }
    finish_group(stamps, group, tid);
}
