// The forward time loop with the weights and the state in registers: one barrier a step.
#include "launch.h"
#include "forward.h"
#include "resident.h"

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void forward_resident(constant Params& p [[buffer(0)]],
                             device uint* stamps [[buffer(1)]],
                             device const float4* packed [[buffer(2)]],
                             device float4* slots [[buffer(3)]],  // from rnn_inputs; or `saved`
                             device const int* lengths [[buffer(4)]],   // (B,)
                             device const uchar* resets [[buffer(5)]],  // (T, B)
                             device const float* h0 [[buffer(6)]],      // (D, B, H)
                             device const float* c0 [[buffer(7)]],
                             device float* y [[buffer(8)]],    // (T, B, D, H)
                             device float* h_n [[buffer(9)]],  // (D, B, H), also between launches
                             device float* c_n [[buffer(10)]],
                             uint tid [[thread_position_in_threadgroup]],
                             uint group [[threadgroup_position_in_grid]],
                             uint threads [[threads_per_threadgroup]]) {
    // Steps take the two in turn, so that none is written while a slower thread still reads it.
    threadgroup float4 vectors[2][MR_SIZE / 4];
    if (!begin_group(stamps, group, tid, threads)) return;
    const Sizes n = p.n;
    const uint index = p.cut.first_group + group, j = tid / MR_LANES;
    const Sequence q = sequence_of(n, p.steps, lengths, index / n.D, index % n.D);
    const bool leads = tid % MR_LANES == 0, owns = leads && j < n.H;
    Weights<MR_LANES> weights;
    weights.load(packed + packed_hh(n, q.d), ceil_div(n.H, 4), n.H, tid);

    const uint state_at = state_row(n, q) * n.H + j;
    const bool fresh = p.cut.first == 0;
    uint t = time_of(n, q.d, p.cut.first);
    uint at = slots_at(p, q, t, j), y_at = p.y + step_row(n, q, t) * n.H + j;
    const uint onward = q.d == 0 ? 1 : -1, stride = onward * n.B * n.D * n.H;
    State state = {0.0f, 0.0f};
    float4 input = float4(0.0f);
    if (owns) {
        state.h = fresh ? optional(h0, p.h0, q.d, q.b, j) : h_n[p.h_n + state_at];
        if (HAS_C) state.c = fresh ? optional(c0, p.c0, q.d, q.b, j) : c_n[p.c_n + state_at];
        input = slots[at];
    }
    uint reset = is_reset(q, p.steps, resets, t);

    for (uint step = p.cut.first; step < p.cut.last; step++) {
        if (reset) state = State{0.0f, 0.0f};
        if (leads) ((threadgroup float*)vectors[step % 2])[j] = state.h;
        threadgroup_barrier(mem_flags::mem_threadgroup);

        // The next step's loads start now, so that this step's arithmetic hides their latency.
        const float4 next_input = owns && step + 1 < p.cut.last ? slots[at + stride] : float4(0.0f);
        if (step + 1 < p.cut.last) reset = is_reset(q, p.steps, resets, t + onward);

        const float4 part = weights.times(vectors[step % 2], tid);
        const float4 recurrent =
            float4(unit_sum(part.x), unit_sum(part.y), unit_sum(part.z), unit_sum(part.w));
        State next = state;
        const float4 gates = cell_forward(input, recurrent, next);
        if (owns) {
            y[y_at] = t < q.length ? next.h : 0.0f;
            if (p.saved.h >= 0) {
                slots[at] = gates;
                ((device float*)slots)[p.saved.h + at] = state.h;
                if (HAS_C) ((device float*)slots)[p.saved.memory + at] = state.c;
            }
            if (t < q.length) state = next;
        }
        input = next_input;
        t += onward;
        at += stride;
        y_at += stride;
    }
    if (owns) {
        h_n[p.h_n + state_at] = state.h;
        if (HAS_C) c_n[p.c_n + state_at] = state.c;
    }
    finish_group(stamps, group, tid);
}
