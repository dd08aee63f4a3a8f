// table[positions[j]] += values[j], or = values[j], in the order of j. Every element of the table
// has one owner, which goes through all the positions: so there are no atomics, and the sums round
// as a plain loop's do. A thread owns one column of the rows that equal its part modulo `parts`.
#include "common/launch.h"
#include "tensors/{NUMBERS}.h"

struct Params {
    uint first_group, columns;
    uint parts;        // a power of two
    uint first, last;  // this launch's j
    uint adds;
    int table_step, value_step;
    ShapeN shape;  // of a row
    Operand table, values;
};

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void ordered_scatter(constant Params& p [[buffer(0)]],
                            device uint* stamps [[buffer(1)]],
                            device uchar* table [[buffer(2)]],
                            device const uchar* other [[buffer(3)]],
                            device const long* positions [[buffer(4)]],
                            uint tid [[thread_position_in_threadgroup]],
                            uint group [[threadgroup_position_in_grid]],
                            uint threads [[threads_per_threadgroup]]) {
    if (!begin_group(stamps, group, tid, threads)) return;
    device const uchar* values = p.values.location == IN_DESTINATION ? table : other;
    const uint n = (p.first_group + group) * MR_THREADS + tid, type = p.table.type;
    if (n < p.columns * p.parts) {
        const uint column = n % p.columns, part = n / p.columns;
        const int to = address_of(p.shape, p.table.view, column);
        const int from = address_of(p.shape, p.values.view, column);
        for (uint j = p.first; j < p.last; j++) {
            const int row = int(positions[j]);
            if (row < 0 || (uint(row) & (p.parts - 1)) != part) continue;
            const int at = to + row * p.table_step;
            ulong bits = load_bits(values, type, from + int(j) * p.value_step);
            if (p.adds)
                bits = encode(decode(load_bits(table, type, at), type) + decode(bits, type), type);
            store_bits(table, type, at, bits);
        }
    }
    finish_group(stamps, group, tid);
}
