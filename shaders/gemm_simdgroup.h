// The arithmetic of gemm.h on 8 x 8 SIMD-group matrices, for Apple GPUs from the M1 on. Four SIMD
// groups of 32 lanes take a quarter of the tile each.

enum { BLOCKS_M = MR_TILE_M / 16, BLOCKS_N = MR_TILE_N / 16 };

inline uint row_of_block(uint i, uint tid) { return (tid / 64 * BLOCKS_M + i) * 8; }

inline uint column_of_block(uint j, uint tid) { return (tid / 32 % 2 * BLOCKS_N + j) * 8; }

struct Core {
    simdgroup_float8x8 blocks[BLOCKS_M * BLOCKS_N];

    void start(Sums) {
#pragma unroll
        for (uint n = 0; n < BLOCKS_M * BLOCKS_N; n++) {
            blocks[n] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
        }
    }

    void multiply(threadgroup const float* panel_a, threadgroup const float* panel_b, uint tid) {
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
                    simdgroup_multiply_accumulate(blocks[n], a, b[j], blocks[n]);
                }
            }
        }
    }

    // Which lane holds which element is unspecified, so the results go through the panels' memory.
    void finish(thread Sums& sums, threadgroup float4* shared, uint tid) {
        threadgroup_barrier(mem_flags::mem_threadgroup);
#pragma unroll
        for (uint n = 0; n < BLOCKS_M * BLOCKS_N; n++) {
            const uint at = row_of_block(n / BLOCKS_N, tid) * MR_TILE_N;
            threadgroup float* row = (threadgroup float*)shared + at;
            simdgroup_store(blocks[n], row + column_of_block(n % BLOCKS_N, tid), MR_TILE_N);
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
#pragma unroll
        for (uint i = 0; i < SUMS; i++) {
            sums.quads[i] += shared[(row_of_sum(i, tid) * MR_TILE_N + column_of_sum(i, tid)) / 4];
        }
    }
};
