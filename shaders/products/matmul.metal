// out = a b, for a batch of matrices of any strides. A long sum is taken in blocks of terms, one
// to a launch, which keeps the sum accurate and the launches short.
#include "common/launch.h"
#include "common/range.h"
#include "products/gemm.h"

struct Params {
    LaunchRange range;  // over blocks
    uint M, N, K, block;
    View3 a, b;
    uint out;
};

inline Matrix batch_item(device const float* data, View3 v, uint item, uint rows, uint columns) {
    const View3 view = {address_of(v, item, 0, 0), {v.strides[1], 0, v.strides[2]}};
    return strided_matrix(data, view, rows, 1, columns);
}

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void matmul(constant Params& p [[buffer(0)]],
                   device uint* stamps [[buffer(1)]],
                   device const float* a [[buffer(2)]],  // (batch, M, K)
                   device const float* b [[buffer(3)]],  // (batch, K, N)
                   device float* out [[buffer(4)]],      // (batch, M, N)
                   uint tid [[thread_position_in_threadgroup]],
                   uint group [[threadgroup_position_in_grid]],
                   uint threads [[threads_per_threadgroup]]) {
    threadgroup float4 shared[SHARED_QUADS];
    if (!begin_group(stamps, group, tid, threads)) return;
    const uint tile = p.range.first_group + group;
    const uint across = ceil_div(p.N, MR_TILE_N), down = ceil_div(p.M, MR_TILE_M);
    const uint n0 = tile % across * MR_TILE_N, m0 = tile / across % down * MR_TILE_M;
    const uint item = tile / across / down;
    const Matrix left = batch_item(a, p.a, item, p.M, p.K);
    const Matrix right = batch_item(b, p.b, item, p.K, p.N);
    const Matrix so_far = dense_matrix(out, p.out + item * p.M * p.N, p.M, p.N, p.N);

    const uint first = p.range.first * p.block, last = min(first + p.block, p.K);
    Sums sums = zero_sums();
    multiply_tile<OVER_COLUMNS, OVER_ROWS>(sums, left, right, m0, n0, first, last, shared, tid);
#pragma unroll
    for (uint i = 0; i < SUMS; i++) {
        const uint m = m0 + row_of_sum(i, tid), n = n0 + column_of_sum(i, tid);
        if (first > 0) sums.quads[i] += load_quad(so_far, m, n);
        if (m < p.M && n < p.N) {
            store_quad(out, address_of(so_far.view, m, 0, n), p.N - n, sums.quads[i]);
        }
    }
    finish_group(stamps, group, tid);
}
