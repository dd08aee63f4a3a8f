// destination[output, part] sums a[output, k] * b[output, k] over k = part, part + parts, ...
// With the scalar 1 for b it is a plain sum. The host sums the parts in a further launch, so the
// order is fixed and no atomics are needed.
#include "common/launch.h"
#include "tensors/{NUMBERS}.h"

struct Params {
    uint first_group, outputs, parts, terms;
    uint parts_are_neighbours;  // whether neighbouring threads differ in part, or else in output
    ShapeN kept, summed;
    Operand destination, a, b;  // over the kept axes
    ViewN a_terms, b_terms;     // over the summed axes
};

inline Number factor(constant Params& p, constant Operand& operand, constant ViewN& terms,
                     device const uchar* data, int start, uint k) {
    if (operand.location == IN_PARAMS) return decode(operand.low, operand.type);
    const int at = start + address_of(p.summed, terms, k);
    return decode(load_bits(data, operand.type, at), operand.type);
}

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void sum_products(constant Params& p [[buffer(0)]],
                         device uint* stamps [[buffer(1)]],
                         device uchar* destination [[buffer(2)]],
                         device const uchar* a [[buffer(3)]],
                         device const uchar* b [[buffer(4)]],
                         uint tid [[thread_position_in_threadgroup]],
                         uint group [[threadgroup_position_in_grid]],
                         uint threads [[threads_per_threadgroup]]) {
    if (!begin_group(stamps, group, tid, threads)) return;
    const uint n = (p.first_group + group) * MR_THREADS + tid;
    if (n < p.outputs * p.parts) {
        const uint output = p.parts_are_neighbours ? n / p.parts : n % p.outputs;
        const uint part = p.parts_are_neighbours ? n % p.parts : n / p.outputs;
        const int a0 = address_of(p.kept, p.a.view, output);
        const int b0 = address_of(p.kept, p.b.view, output);
        Number total = 0;
        for (uint k = part; k < p.terms;) {
            Number block = 0;  // short sums keep the rounding error from growing with the length
            for (uint i = 0; i < 32 && k < p.terms; i++, k += p.parts)
                block += factor(p, p.a, p.a_terms, a, a0, k) * factor(p, p.b, p.b_terms, b, b0, k);
            total += block;
        }
        const int at = address_of(p.kept, p.destination.view, output) + int(part);
        store_bits(destination, p.destination.type, at, encode(total, p.destination.type));
    }
    finish_group(stamps, group, tid);
}
