// Inference on a single step in one launch, from the weights as they are: no packing and no scratch.
// A group takes UNITS hidden units of one row of the batch, in one direction. Cells have 1 or 4 slots.
#include "common/launch.h"
#include "loops/state.h"

struct Params {
    LaunchRange range;
    Sizes n;
    Boundaries bounds;
    View3 x, h0, c0;
    int weight_ih[2], weight_hh[2], bias_ih[2], bias_hh[2];
    uint y, h_n, c_n;
};

// LANES neighbouring threads share a hidden unit, and read neighbouring quads of its weights.
enum { LANES = 16, UNITS = MR_THREADS / LANES };

// The last axis of an array at (i, j), as a matrix of one row.
inline Matrix row_of(device const float* data, View3 view, uint i, uint j, uint columns) {
    const View3 row = {address_of(view, i, j, 0), {0, 0, view.strides[2]}};
    return strided_matrix(data, row, 1, 1, columns);
}

// One lane's part of unit j's slots in weight @ vector.
inline Slots own_part(Sizes n, Matrix weight, Matrix vector, uint j, uint lane) {
    Slots sums = zero_slots();
    for (uint k = 4 * lane; k < vector.columns; k += 4 * LANES) {
        // All the loads start before the first is needed.
        const float4 v = load_quad(vector, 0, k);
        float4 w[MR_SLOTS];
#pragma unroll
        for (uint g = 0; g < MR_SLOTS; g++) w[g] = load_quad(weight, j * MR_SLOTS + g, k);
#pragma unroll
        for (uint g = 0; g < MR_SLOTS; g++) {
            // In a slot that is no gate, an infinite input times the zeros would leave a NaN.
            if (g < n.G) ((thread float*)&sums)[g] += dot(w[g], v);
        }
    }
    return sums;
}

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void forward_step(constant Params& p [[buffer(0)]],
                         device uint* stamps [[buffer(1)]],
                         device const float* x [[buffer(2)]],    // (1, B, I)
                         device const float* ih0 [[buffer(3)]],  // (G*H, I), each direction's
                         device const float* ih1 [[buffer(4)]],
                         device const float* hh0 [[buffer(5)]],  // (G*H, H)
                         device const float* hh1 [[buffer(6)]],
                         device const float* bias_ih0 [[buffer(7)]],  // (G*H,)
                         device const float* bias_ih1 [[buffer(8)]],
                         device const float* bias_hh0 [[buffer(9)]],
                         device const float* bias_hh1 [[buffer(10)]],
                         device const int* lengths [[buffer(11)]],   // (B,)
                         device const uchar* resets [[buffer(12)]],  // (1, B)
                         device const float* h0 [[buffer(13)]],      // (D, B, H)
                         device const float* c0 [[buffer(14)]],      // (D, B, C_STATES * H)
                         device float* y [[buffer(15)]],             // (1, B, D, H)
                         device float* h_n [[buffer(16)]],           // as h0
                         device float* c_n [[buffer(17)]],           // as c0
                         uint tid [[thread_position_in_threadgroup]],
                         uint group [[threadgroup_position_in_grid]],
                         uint threads [[threads_per_threadgroup]]) {
    threadgroup Slots inputs[MR_THREADS], recurrents[MR_THREADS];
    if (!begin_group(stamps, group, tid, threads)) return;
    const Sizes n = p.n;
    // Neighbouring groups take the same weights, for different rows.
    const uint index = p.range.first_group + group, b = index % n.B, d = index / n.B % n.D;
    const uint j = index / n.B / n.D * UNITS + tid / LANES, lane = tid % LANES;
    const Sequence q = sequence_of(n, p.bounds, lengths, lengths, b, d);  // it has no `starts`
    const bool owns = lane == 0 && j < n.H, reset = is_reset(q, p.bounds, resets, 0) != 0;

    State state = zero_state();
    Slots input = zero_slots(), recurrent = zero_slots();
    if (owns && !reset) {
        state.h = or_zero(h0, p.h0, d, b, j);
        take_c(state, n, q, j, c0, p.c0);
    }
#pragma unroll
    for (uint g = 0; g < MR_SLOTS; g++) {
        ((thread float*)&input)[g] =
            both_biases(n, d == 0 ? bias_ih0 : bias_ih1, p.bias_ih[d],
                        d == 0 ? bias_hh0 : bias_hh1, p.bias_hh[d], j * MR_SLOTS + g);
    }
    const Matrix ih = forward_weight(n, d == 0 ? ih0 : ih1, p.weight_ih[d], n.I);
    const Matrix hh = forward_weight(n, d == 0 ? hh0 : hh1, p.weight_hh[d], n.H);
    const uint terms_of_h = reset || p.h0.offset < 0 ? 0 : n.H;
    inputs[tid] = own_part(n, ih, row_of(x, p.x, 0, b, n.I), j, lane);
    recurrents[tid] = own_part(n, hh, row_of(h0, p.h0, d, b, terms_of_h), j, lane);
    threadgroup_barrier(mem_flags::mem_threadgroup);

    if (owns) {
#pragma unroll
        for (uint other = 0; other < LANES; other++) {
            input += inputs[tid + other];
            recurrent += recurrents[tid + other];
        }
        if (q.length > 0) cell_forward(input, recurrent, state);
        y[p.y + step_row(n, q, 0) * n.H + j] = q.length > 0 ? state.h : 0.0f;
        h_n[p.h_n + state_row(n, q) * n.H + j] = state.h;
        store_c(state, n, q, j, c_n + p.c_n);
    }
    finish_group(stamps, group, tid);
}
