// Packs the recurrent weights for the backward pass. (rnn_inputs does so for the forward pass.)
#include "common/launch.h"
#include "loops/pack.h"

struct Params {
    Sizes n;
    Packing packing;
};

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void pack_backward(constant Params& p [[buffer(0)]],
                          device uint* stamps [[buffer(1)]],
                          device const float* hh0 [[buffer(2)]],  // (G*H, P), each direction's
                          device const float* hh1 [[buffer(3)]],
                          device const float* hr0 [[buffer(4)]],  // (P, H), each direction's
                          device const float* hr1 [[buffer(5)]],
                          device float4* packed [[buffer(6)]],
                          uint tid [[thread_position_in_threadgroup]],
                          uint group [[threadgroup_position_in_grid]],
                          uint threads [[threads_per_threadgroup]]) {
    if (!begin_group(stamps, group, tid, threads)) return;
    pack_weights(p.n, p.packing, false, group, tid, hh0, hh1, hr0, hr1, packed);
    finish_group(stamps, group, tid);
}
