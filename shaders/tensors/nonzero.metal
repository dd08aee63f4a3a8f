// Compaction in row-major order. Threadgroups cannot wait for each other, so a first pass counts
// each group's share of the mask, and a second adds up the counts before its own and writes.
#include "common/launch.h"
#include "tensors/elements.h"

struct Params {
    uint first_group, size;
    uint counting;  // the first pass
    ShapeN shape;
    Operand mask;
};

inline bool is_set(constant Params& p, device const uchar* mask, uint n) {
    const uint type = p.mask.type;
    const ulong sign = type == T_FLOAT32 ? 0x80000000u : type == T_FLOAT16 ? 0x8000u : 0u;
    return (load_bits(mask, type, address_of(p.shape, p.mask.view, n)) & ~sign) != 0;
}

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void nonzero(constant Params& p [[buffer(0)]],
                    device uint* stamps [[buffer(1)]],
                    device long* positions [[buffer(2)]],  // (size,)
                    device long* total [[buffer(3)]],  // ()
                    device uint* counts [[buffer(4)]],  // (groups,)
                    device const uchar* mask [[buffer(5)]],
                    uint tid [[thread_position_in_threadgroup]],
                    uint group [[threadgroup_position_in_grid]],
                    uint threads [[threads_per_threadgroup]]) {
    threadgroup uint found[MR_THREADS];    // by each thread of this group
    threadgroup uint earlier[MR_THREADS];  // by earlier groups, in shares
    if (!begin_group(stamps, group, tid, threads)) return;
    const uint block = p.first_group + group;
    const uint first = (block * MR_THREADS + tid) * 32, last = min(first + 32, p.size);
    uint flags = 0, mine = 0, share = 0;
    for (uint n = first; n < last; n++) {
        const uint flag = is_set(p, mask, n);
        flags |= flag << (n - first);
        mine += flag;
    }
    if (!p.counting)
        for (uint other = tid; other < block; other += MR_THREADS) share += counts[other];
    found[tid] = mine;
    earlier[tid] = share;
    threadgroup_barrier(mem_flags::mem_threadgroup);

    const bool ends_group = tid == MR_THREADS - 1;
    uint before = 0;
    if (p.counting ? ends_group : first < last)
        for (uint t = 0; t < MR_THREADS; t++) before += earlier[t] + (t < tid ? found[t] : 0u);
    if (p.counting) {
        if (ends_group) counts[block] = before + mine;
    } else {
        // Each zero fills one place from the end, so every place is written once.
        for (uint n = first; n < last; n++) {
            if (flags >> (n - first) & 1u) positions[before++] = n;
            else positions[p.size - 1 - (n - before)] = 0;
        }
        if (first < last && last == p.size) total[0] = before;
    }
    finish_group(stamps, group, tid);
}
