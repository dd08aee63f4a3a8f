// Dropout between layers, in place. An element's fate is a hash of the seed, the layer and its
// position, so every device draws the same mask and the backward pass draws it again.
#include "common/launch.h"

struct Params {
    uint offset, B, F;
    uint first, last;  // the elements to take
    uint seed_offset, layer;
    uint threshold;  // the probability of dropping, in units of 2^-24
    float scale;
};

inline uint absorb(uint state, uint word) {
    uint z = (state ^ word) + 0x9e3779b9u;
    z = (z ^ (z >> 16)) * 0x85ebca6bu;
    z = (z ^ (z >> 13)) * 0xc2b2ae35u;
    return z ^ (z >> 16);
}

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void dropout(constant Params& p [[buffer(0)]],
                    device uint* stamps [[buffer(1)]],
                    device float* x [[buffer(2)]],          // (T, B, F)
                    device const uint* seed [[buffer(3)]],  // its low word, then its high one
                    uint tid [[thread_position_in_threadgroup]],
                    uint group [[threadgroup_position_in_grid]],
                    uint threads [[threads_per_threadgroup]]) {
    if (!begin_group(stamps, group, tid, threads)) return;
    const uint n = p.first + group * MR_THREADS + tid;
    if (n < p.last) {
        const uint row = n / p.F;
        const uint low = seed[p.seed_offset], high = seed[p.seed_offset + 1];
        const uint key = absorb(absorb(absorb(0, low), high), p.layer);
        const uint draw = absorb(absorb(absorb(key, row / p.B), row % p.B), n % p.F);
        // Fast math may fold 0 * NaN to 0, so a dropped NaN or infinity is set by its bits.
        const float value = x[p.offset + n];
        const bool finite = (as_type<uint>(value) & 0x7f800000u) != 0x7f800000u;
        const float dropped = as_type<float>(finite ? 0u : 0x7fc00000u);
        x[p.offset + n] = (draw >> 8) >= p.threshold ? value * p.scale : dropped;
    }
    finish_group(stamps, group, tid);
}
