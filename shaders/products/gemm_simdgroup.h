// The arithmetic of gemm.h on 8 x 8 SIMD-group matrices, for Apple GPUs from the M1 on. Four SIMD
// groups of 32 lanes take a quarter of the tile each.

enum { BLOCKS_M = MR_TILE_M / 16, BLOCKS_N = MR_TILE_N / 16 };

inline uint row_of_block(uint i, uint tid) { return (tid / 64 * BLOCKS_M + i) * 8; }

inline uint column_of_block(uint j, uint tid) { return (tid / 32 % 2 * BLOCKS_N + j) * 8; }

struct Running {
    simdgroup_float8x8 blocks[BLOCKS_M * BLOCKS_N];
};

// The sums so far are added at the end.
inline Running resume(Sums) {
    Running own;
#pragma unroll
    for (uint n = 0; n < BLOCKS_M * BLOCKS_N; n++) {
        own.blocks[n] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
    }
    return own;
}

inline void multiply_panels(thread Running& own, threadgroup const float* panel_a,
                            threadgroup const float* panel_b, uint tid) {
#pragma unroll
    for (uint k = 0; k < MR_DEPTH; k += 8) {
        simdgroup_float8x8 a, b[BLOCKS_N];
#pragma unroll
        for (uint j = 0; j < BLOCKS_N; j++) {
            simdgroup_load(b[j], panel_b + k * PITCH_B + column_of_block(j, tid), PITCH_B);
        }
#pragma unroll
        for (uint i = 0; i < BLOCKS_M; i++) {
            threadgroup const float* transposed = panel_a + k * PITCH_A + row_of_block(i, tid);
            simdgroup_load(a, transposed, PITCH_A, ulong2(0, 0), true);
#pragma unroll
            for (uint j = 0; j < BLOCKS_N; j++) {
                const uint n = i * BLOCKS_N + j;
                simdgroup_multiply_accumulate(own.blocks[n], a, b[j], own.blocks[n]);
            }
        }
    }
}

// Which lane holds which element is unspecified, so the results go through the panels' memory.
// The tile stays there in row-major order, which loops/tiled_simdgroup.h relies on.
inline void finish(thread Sums& sums, thread const Running& own, threadgroup float4* shared,
                   uint tid) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
#pragma unroll
    for (uint n = 0; n < BLOCKS_M * BLOCKS_N; n++) {
        const uint row = row_of_block(n / BLOCKS_N, tid);
        const uint at = row * MR_TILE_N + column_of_block(n % BLOCKS_N, tid);
        simdgroup_store(own.blocks[n], (threadgroup float*)shared + at, MR_TILE_N);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
#pragma unroll
    for (uint i = 0; i < SUMS; i++) {
        sums.quads[i] += shared[(row_of_sum(i, tid) * MR_TILE_N + column_of_sum(i, tid)) / 4];
    }
}
