// destination = operation(a, b, c), for views of any types. Casts and fills are its OP_COPY.
#include "common/launch.h"
#include "tensors/{NUMBERS}.h"

struct Params {
    uint first_group, size, operation;
    ShapeN shape;
    Operand destination, a, b, c;
};

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void elementwise(constant Params& p [[buffer(0)]],
                        device uint* stamps [[buffer(1)]],
                        device uchar* destination [[buffer(2)]],
                        device const uchar* a [[buffer(3)]],
                        device const uchar* b [[buffer(4)]],
                        device const uchar* c [[buffer(5)]],
                        uint tid [[thread_position_in_threadgroup]],
                        uint group [[threadgroup_position_in_grid]],
                        uint threads [[threads_per_threadgroup]]) {
    if (!begin_group(stamps, group, tid, threads)) return;
    const uint first = (p.first_group + group) * MR_THREADS * MR_ELEMENTS;
    for (uint n = first + tid; n < min(first + MR_THREADS * MR_ELEMENTS, p.size); n += MR_THREADS) {
        const Number x = decode(operand_bits(p.shape, p.a, a, destination, n), p.a.type);
        const Number y = decode(operand_bits(p.shape, p.b, b, destination, n), p.b.type);
        const Number z = decode(operand_bits(p.shape, p.c, c, destination, n), p.c.type);
        const ulong bits = encode(apply(p.operation, x, y, z), p.destination.type);
        const int at = address_of(p.shape, p.destination.view, n);
        store_bits(destination, p.destination.type, at, bits);
    }
    finish_group(stamps, group, tid);
}
