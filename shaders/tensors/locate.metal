// Checks indices or lengths, and counts negative indices from the end. One threadgroup does a
// launch's share, so that the first bad value can be recorded without atomics.
#include "common/launch.h"
#include "tensors/elements.h"

struct Params {
    uint first, last;
    uint checks_lengths;
    ShapeN shape;
    Operand indices, size, real;
};

inline long value_of(constant Params& p, constant Operand& operand, device const uchar* data,
                     uint n) {
    return integer_value(operand_bits(p.shape, operand, data, data, n), operand.type);
}

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void locate(constant Params& p [[buffer(0)]],
                   device uint* stamps [[buffer(1)]],
                   device long* positions [[buffer(2)]],  // contiguous
                   device uchar* in_range [[buffer(3)]],  // ()
                   device long* fault [[buffer(4)]],  // (set, checks_lengths, value, size)
                   device const uchar* indices [[buffer(5)]],
                   device const uchar* sizes [[buffer(6)]],
                   device const uchar* real [[buffer(7)]],
                   uint tid [[thread_position_in_threadgroup]],
                   uint group [[threadgroup_position_in_grid]],
                   uint threads [[threads_per_threadgroup]]) {
    threadgroup uint first_bad[MR_THREADS];
    if (!begin_group(stamps, group, tid, threads)) return;
    const long size = value_of(p, p.size, sizes, 0);
    const long low = p.checks_lengths ? 0 : -size, high = p.checks_lengths ? size : size - 1;
    uint bad = p.last;
    for (uint n = p.first + tid; n < p.last; n += MR_THREADS) {
        const long index = value_of(p, p.indices, indices, n);
        const bool counts = value_of(p, p.real, real, n) != 0, fits = low <= index && index <= high;
        if (counts && !fits) bad = min(bad, n);
        positions[n] = !(counts && fits) ? -1 : index < 0 ? index + size : index;
    }
    first_bad[tid] = bad;
    threadgroup_barrier(mem_flags::mem_threadgroup);

    if (tid == 0) {
        for (uint t = 1; t < MR_THREADS; t++) bad = min(bad, uint(first_bad[t]));
        if (p.first == 0 || bad < p.last) in_range[0] = bad == p.last;
        if (bad < p.last && fault[0] == 0) {
            fault[0] = 1;
            fault[1] = p.checks_lengths;
            fault[2] = value_of(p, p.indices, indices, bad);
            fault[3] = size;
        }
    }
    finish_group(stamps, group, tid);
}
