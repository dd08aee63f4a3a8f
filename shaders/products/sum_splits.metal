// Adds up the partial sums of rnn_gradients, in a fixed order, into torch's layout.
#include "common/launch.h"

enum { OUTPUTS = 10 };  // five parameters in two directions

// A gradient of (gates * units, columns). Its partial sums are (units, slots, pitch).
struct Output {
    uint last_group;  // one past its groups
    uint first_sum, gates, units, columns, slots, pitch;
    uint gap, gap_size;  // from gate `gap` on, a gate's slot is this much further
};

struct Params {
    uint splits, split_size;
    Output outputs[OUTPUTS];
    uint offsets[OUTPUTS];
};

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void sum_splits(constant Params& p [[buffer(0)]],
                       device uint* stamps [[buffer(1)]],
                       device const float* partial [[buffer(2)]],  // (splits, split_size)
                       device float* ih0 [[buffer(3)]],
                       device float* hh0 [[buffer(4)]],
                       device float* bias_ih0 [[buffer(5)]],
                       device float* bias_hh0 [[buffer(6)]],
                       device float* hr0 [[buffer(7)]],
                       device float* ih1 [[buffer(8)]],
                       device float* hh1 [[buffer(9)]],
                       device float* bias_ih1 [[buffer(10)]],
                       device float* bias_hh1 [[buffer(11)]],
                       device float* hr1 [[buffer(12)]],
                       uint tid [[thread_position_in_threadgroup]],
                       uint group [[threadgroup_position_in_grid]],
                       uint threads [[threads_per_threadgroup]]) {
    if (!begin_group(stamps, group, tid, threads)) return;
    device float* buffers[OUTPUTS] = {ih0, hh0, bias_ih0, bias_hh0, hr0,
                                      ih1, hh1, bias_ih1, bias_hh1, hr1};
    device float* buffer = ih0;
    uint which = 0, first_group = 0;
#pragma unroll
    for (uint i = 1; i < OUTPUTS; i++) {  // constant indices keep `buffers` out of memory
        if (group >= p.outputs[i - 1].last_group) {
            which = i;
            first_group = p.outputs[i - 1].last_group;
            buffer = buffers[i];
        }
    }
    const Output out = p.outputs[which];
    const uint element = (group - first_group) * MR_THREADS + tid, row = element / out.columns;
    const uint gate = row / out.units, slot = gate >= out.gap ? gate + out.gap_size : gate;
    if (gate < out.gates) {
        const uint sum_row = row % out.units * out.slots + slot;
        const uint at = out.first_sum + sum_row * out.pitch + element % out.columns;
        float sum = 0.0f;
#pragma unroll 8
        for (uint split = 0; split < p.splits; split++) sum += partial[split * p.split_size + at];
        buffer[p.offsets[which] + element] = sum;
    }
    finish_group(stamps, group, tid);
}
