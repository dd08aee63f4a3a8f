// Gathers rows of a table, or scatters to rows that are all different: a thread an element.
#include "common/launch.h"
#include "tensors/elements.h"

struct Params {
    uint first_group, size;
    int destination_step, source_step;  // the table's row stride on its side, and 0 on the other
    uint gathers;
    ShapeN shape;
    Operand destination, source, positions;
};

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void indexed_copy(constant Params& p [[buffer(0)]],
                         device uint* stamps [[buffer(1)]],
                         device uchar* destination [[buffer(2)]],
                         device const uchar* other [[buffer(3)]],
                         device const long* positions [[buffer(4)]],
                         uint tid [[thread_position_in_threadgroup]],
                         uint group [[threadgroup_position_in_grid]],
                         uint threads [[threads_per_threadgroup]]) {
    if (!begin_group(stamps, group, tid, threads)) return;
    device const uchar* source = p.source.location == IN_DESTINATION ? destination : other;
    const uint n = (p.first_group + group) * MR_THREADS + tid, type = p.source.type;
    if (n < p.size) {
        const int row = int(positions[address_of(p.shape, p.positions.view, n)]);
        const int to = address_of(p.shape, p.destination.view, n);
        const int from = address_of(p.shape, p.source.view, n);
        if (row >= 0)
            store_bits(destination, type, to + row * p.destination_step,
                       load_bits(source, type, from + row * p.source_step));
        else if (p.gathers)
            store_bits(destination, type, to, 0);
    }
    finish_group(stamps, group, tid);
}
