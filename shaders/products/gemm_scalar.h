// The portable arithmetic of gemm.h: each thread adds outer products to its own results.

typedef Sums Running;

inline Running resume(Sums sums) { return sums; }

inline void multiply_panels(thread Running& own, threadgroup const float* panel_a,
                            threadgroup const float* panel_b, uint tid) {
#pragma unroll
    for (uint k = 0; k < MR_DEPTH; k++) {
#pragma unroll
        for (uint i = 0; i < SUMS; i += 4 * OWN_QUADS) {
            const float4 a =
                *(threadgroup const float4*)(panel_a + k * PITCH_A + row_of_sum(i, tid));
#pragma unroll
            for (uint j = i; j < i + OWN_QUADS; j++) {
                const float4 b =
                    *(threadgroup const float4*)(panel_b + k * PITCH_B + column_of_sum(j, tid));
                own.quads[j] += b * a.x;
                own.quads[j + OWN_QUADS] += b * a.y;
                own.quads[j + 2 * OWN_QUADS] += b * a.z;
                own.quads[j + 3 * OWN_QUADS] += b * a.w;
            }
        }
    }
}

inline void finish(thread Sums& sums, thread const Running& own, threadgroup float4*, uint) {
    sums = own;
}
