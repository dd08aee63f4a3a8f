// One pass of a traced cell, forward or backward. The loop's header says how it takes its trips.
#include "loops/scan_{LOOP}.h"

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void scan(constant Params& p [[buffer(0)]],
                 device uint* stamps [[buffer(1)]],
                 device const int* lengths [[buffer(2)]],    // (B,)
                 device const float* ends [[buffer(3)]],     // these are (T, B, ...), as in a `Row`
                 device const float* steps [[buffer(4)]],
                 device const float* fixed [[buffer(5)]],
                 device const float* initial [[buffer(6)]],  // (B, STATE)
                 device float* saved [[buffer(7)]],          // the backward pass only reads it
                 device const float* grad_y [[buffer(8)]],
                 device const float4* packed [[buffer(9)]],  // each matrix in whole quads
                 device float* result [[buffer(10)]],        // y, or `grads`
                 device float* final_state [[buffer(11)]],   // (B, STATE + TOTALS)
                 device float* work [[buffer(12)]],          // (B, WORK), also between launches
                 uint tid [[thread_position_in_threadgroup]],
                 uint group [[threadgroup_position_in_grid]],
                 uint threads [[threads_per_threadgroup]]) {
    threadgroup float4 partial[SHARED_QUADS];
    if (!begin_group(stamps, group, tid, threads)) return;
    const Buffers a = {lengths, ends,   steps,  fixed,       initial, saved,
                       grad_y,  packed, result, final_state, work,    partial};
    const Lane own = lane_of(p, a, p.range.first_group + group, tid);
    take_trips(p, a, own);
    finish_group(stamps, group, tid);
}
