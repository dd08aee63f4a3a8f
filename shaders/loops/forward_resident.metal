// The forward time loop with the weights and the state in registers: one barrier a step.
#include "common/launch.h"
#include "loops/forward.h"
#include "loops/resident.h"

// Unit j's share of W_hh h, from each thread's part of the sums of one quad of columns.
inline Slots recurrent_slots(float4 part, uint j) {
#if MR_SLOTS == 4
    return float4(unit_sum(part.x), unit_sum(part.y), unit_sum(part.z), unit_sum(part.w));
#else
    return own_sum(part, j);
#endif
}

enum { PARTS = UNITS_A_QUAD * MR_LANES };

struct OwnWeights {
    Weights<PARTS> matrix;
    float4 scales;
};

inline void load_weights(thread OwnWeights& weights, Sizes n, device const float4* packed, uint d,
                         uint tid) {
    weights.matrix.find(packed + packed_hh(n, d), ceil_div(n.H, 4), n.slot_quads, tid);
#ifdef MR_NARROW
    if (n.packed_type == W_INT8) weights.scales = packed[packed_scales(n, d) + tid / PARTS];
#else
    weights.matrix.keep(W_WIDE);
#endif
}

// This thread's part of W_hh h.
inline float4 own_part(thread OwnWeights& weights, Sizes n, threadgroup const float4* h, uint t,
                       bool is_first, uint tid) {
#ifdef MR_NARROW
    // A compiler would widen weights that were loaded before the loop, and run out of registers.
    if (is_first) weights.matrix.keep(n.packed_type);
    if (n.packed_type == W_FLOAT16) return weights.matrix.times<W_FLOAT16>(h, t, tid);
    if (n.packed_type == W_BFLOAT16) return weights.matrix.times<W_BFLOAT16>(h, t, tid);
    return weights.matrix.times<W_INT8>(h, t, tid) * weights.scales;
#else
    return weights.matrix.times<W_WIDE>(h, t, tid);
#endif
}

// A step is so short that looking for packed rows would slow it by up to a half. So dense input has
// its own copy of the loop, which does not look.
template <bool PACKED>
inline void take_steps(constant Params& p, Turn turn, Sequence q, thread OwnWeights& weights,
                       thread State& state, device const Slots* old_slots, device Slots* slots,
                       device const uchar* resets, device float* y, device float* every_c,
                       threadgroup float4* vectors, uint tid) {
    if (!PACKED) q.starts_end = 0;
    const Sizes n = p.n;
    const uint j = tid / MR_LANES;
    const bool leads = tid % MR_LANES == 0, owns = leads && j < n.H;

    // A step's inputs are loaded MR_AHEAD steps early, so that arithmetic hides their latency.
    // Its `start`, which says where they are, is loaded as much earlier again.
    const Steps steps = stored_steps(n, turn, q, q.d);
    const uint onward = q.d == 0 ? 1 : -1, origin = rows_before_window(p, q);
    uint t = time_of(n, q.d, steps.first), left = steps.count;
    Slots inputs[MR_AHEAD];
    uint reset[MR_AHEAD], row[MR_AHEAD], start[MR_AHEAD];
#pragma unroll
    for (uint i = 0; i < MR_AHEAD; i++) {
        row[i] = step_row(n, q, t + i * onward);
        start[i] = start_of(q, t + (MR_AHEAD + i) * onward);
        inputs[i] = owns && i < left ? old_slots[slots_index(n, row[i] - origin, j)] : zero_slots();
        reset[i] = is_reset(q, p.bounds, resets, t + i * onward);
    }

    for (uint side = 0; left > 0;) {
#pragma unroll
        for (uint i = 0; i < MR_AHEAD; i++) {
            if (left == 0) break;
            const uint at = slots_index(n, row[i] - origin, j), own_row = row[i];
            const uint unit = own_row * n.H + j;
            row[i] = step_row(n, q, t + MR_AHEAD * onward, start[i]);
            if (reset[i]) state = zero_state();
            threadgroup float4* current = vectors + side * (MR_SIZE / 4);
            if (leads) ((threadgroup float*)current)[j] = state.h;
            threadgroup_barrier(mem_flags::mem_threadgroup);

            const float4 part = own_part(weights, n, current, t, left == steps.count, tid);
            const Slots recurrent = recurrent_slots(part, j);
            const State old = state;
            const Slots gates = cell_forward(inputs[i], recurrent, state);
            const bool active = owns && t < q.length, saves = owns && p.saved.h >= 0;
            if (owns && left > MR_AHEAD) inputs[i] = old_slots[slots_index(n, row[i] - origin, j)];
            reset[i] = is_reset(q, p.bounds, resets, t + MR_AHEAD * onward);
            start[i] = start_of(q, t + 2 * MR_AHEAD * onward);

            if (owns) y[p.y + unit] = active ? state.h : 0.0f;
            if (owns) emit_c(p, state, active, own_row, j, every_c);
            if (saves) slots[at] = gates;
            if (saves) ((device float*)slots)[p.saved.h + unit] = old.h;
            if (saves) save_c(old, n, p.saved, unit, (device float*)slots);
            if (!active) state = old;
            t += onward;
            side ^= 1;
            left--;
        }
    }
}

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void forward_resident(constant Params& p [[buffer(0)]],
                             device uint* stamps [[buffer(1)]],
                             device const float4* packed [[buffer(2)]],
                             device Slots* slots [[buffer(3)]],  // from rnn_inputs; or `saved`
                             device const int* lengths [[buffer(4)]],   // (B,)
                             device const uchar* resets [[buffer(5)]],  // (T, B)
                             device const int* starts [[buffer(6)]],    // (T + 1,)
                             device const float* h0 [[buffer(7)]],      // (D, B, H)
                             device const float* c0 [[buffer(8)]],
                             device float* y [[buffer(9)]],    // (T, B, D, H)
                             device float* h_n [[buffer(10)]],  // (D, B, H), also between launches
                             device float* c_n [[buffer(11)]],
                             device float* every_c [[buffer(12)]],  // (T, B, D, C_STATES * H)
#include "loops/forward_layers.h"
                             uint tid [[thread_position_in_threadgroup]],
                             uint group [[threadgroup_position_in_grid]],
                             uint threads [[threads_per_threadgroup]]) {
    // Steps take its halves in turn, so that neither is written while a slower thread reads it.
    threadgroup float4 vectors[2 * MR_SIZE / 4];
    if (!begin_group(stamps, group, tid, threads)) return;
    const Turn turn = turn_of(p.range, p.stack, group, false);
    SELECT_LAYER(turn);
    const Sizes n = p.n;
    const uint b = turn.group / n.D, j = tid / MR_LANES;
    const Sequence q = sequence_of(n, p.bounds, lengths, starts, b, turn.group % n.D);
    const bool owns = tid % MR_LANES == 0 && j < n.H;
    OwnWeights weights;
    load_weights(weights, n, packed, q.d, tid);

    const uint state_at = state_row(n, q) * n.H + j;
    const bool fresh = turn.first == 0;
    State state = zero_state();
    if (owns) {
        state.h = fresh ? or_zero(h0, p.h0, q.d, q.b, j) : h_n[p.h_n + state_at];
        if (fresh) take_c(state, n, q, j, c0, p.c0);
        else load_c(state, n, q, j, c_n + p.c_n);
    }

    device const Slots* inputs = ON_ENTRY(slots);
    if (PURE || q.starts_end == 0) {  // MLX has no packed input
        take_steps<false>(p, turn, q, weights, state, inputs, slots, resets, y, every_c, vectors,
                          tid);
    } else {
        take_steps<true>(p, turn, q, weights, state, inputs, slots, resets, y, every_c, vectors,
                         tid);
    }
    if (owns) {
        h_n[p.h_n + state_at] = state.h;
        store_c(state, n, q, j, c_n + p.c_n);
    }
    finish_group(stamps, group, tid);
}
