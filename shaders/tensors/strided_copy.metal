// Strided gather and scatter: any view into any view, as words of MR_WORD and so exact to the bit.
#include "common/launch.h"
#include "common/layout.h"

struct Params {
    uint first_group, size;
    uint shares_buffer;  // the source is in the destination's buffer
    ShapeN shape;
    ViewN destination, source;
};

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void strided_copy(constant Params& p [[buffer(0)]],
                         device uint* stamps [[buffer(1)]],
                         device MR_WORD* destination [[buffer(2)]],
                         device const MR_WORD* other [[buffer(3)]],
                         uint tid [[thread_position_in_threadgroup]],
                         uint group [[threadgroup_position_in_grid]],
                         uint threads [[threads_per_threadgroup]]) {
    if (!begin_group(stamps, group, tid, threads)) return;
    device const MR_WORD* source = p.shares_buffer ? destination : other;
    const uint first = (p.first_group + group) * MR_THREADS * MR_WORDS + tid;
    // All loads come before the first store, so that they wait for memory together.
    MR_WORD words[MR_WORDS];
#pragma unroll
    for (uint i = 0; i < MR_WORDS; i++) {
        const uint n = first + i * MR_THREADS;
        words[i] = n < p.size ? source[address_of(p.shape, p.source, n)] : MR_WORD(0);
    }
#pragma unroll
    for (uint i = 0; i < MR_WORDS; i++) {
        const uint n = first + i * MR_THREADS;
        if (n < p.size) destination[address_of(p.shape, p.destination, n)] = words[i];
    }
    finish_group(stamps, group, tid);
}
