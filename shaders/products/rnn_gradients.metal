// All the products that follow the backward time loop, in one launch.
//
// The first groups compute the parameters' gradients, which are sums over all T*B rows. The rows
// come in blocks, dealt out in rounds to `splits` partial sums, which sum_splits adds up. That
// fills the GPU without atomics, and three short levels of sums stay accurate where one long sum
// would not. Any other groups compute grad_x.
#include "common/launch.h"
#include "products/gemm.h"
#include "common/layer.h"

enum { BIAS, WEIGHT_IH, WEIGHT_HH, WEIGHT_HR, KINDS };

struct Params {
    LaunchRange range;  // over rounds
    Sizes n;
    Planes saved;
    uint groups;  // their numbers wrap round, so that the host can start with the longest
    uint block, splits;
    // Of one split in one direction: where each kind starts among its groups, and in its partial
    // sums, and then where they end.
    uint first_job[KINDS + 1], first_sum[KINDS + 1];
    uint first_row, last_row;  // of grad_x
    int lengths;
    View3 x;
    int weight_ih[2];
    uint grad_x;
};

// One direction's share of a (T, B, D, pitch) plane.
inline Matrix plane(Sizes n, device const float* data, uint offset, uint d, uint columns,
                    uint pitch) {
    const View3 view = {int(offset + d * pitch), {int(n.B * n.D * pitch), int(n.D * pitch), 1}};
    return strided_matrix(data, view, n.T, n.B, columns);
}

// The same for a plane of `grads`, which needs no mask: it is zero in the padding.
inline Matrix grad_plane(Sizes n, device const float* grads, bool projected, uint d) {
    const uint pitch = projected ? n.padded_P : 4 * n.slot_quads;
    const uint offset = projected ? n.T * n.B * n.D * 4 * n.slot_quads : 0;
    const uint columns = projected ? n.P : n.H << n.slot_bits;
    return dense_matrix(grads, offset + d * pitch, n.T * n.B, columns, n.D * pitch);
}

inline Matrix without_padding(Matrix m, constant Params& p, device const int* lengths) {
    m.masked = p.lengths >= 0;
    m.lengths = lengths + max(p.lengths, 0);
    return m;
}

inline void sum_columns(constant Params& p, Matrix m, uint split, uint column, device float* sums) {
    if (column >= m.columns) return;
    for (uint round = p.range.first; round < p.range.last; round++) {
        const uint first = (round * p.splits + split) * p.block;
        const uint last = min(first + p.block, m.rows);
        float sum = 0.0f;
#pragma unroll 16
        for (uint r = first; r < last; r++) sum += m.data[address_of(m.view, r, 0, column)];
        sums[column] = round == 0 ? sum : sums[column] + sum;
    }
}

// One tile of a^T b, into partial sums whose rows are padded to whole quads.
inline void sum_products(constant Params& p, Matrix a, Matrix b, uint split, uint tile,
                         device float4* partial, threadgroup float4* shared, uint tid) {
    const uint across = ceil_div(b.columns, MR_TILE_N);
    const uint m0 = tile / across * MR_TILE_M, n0 = tile % across * MR_TILE_N;
    for (uint round = p.range.first; round < p.range.last; round++) {
        const uint first = (round * p.splits + split) * p.block;
        const uint last = min(first + p.block, a.rows);
        Sums sums = zero_sums();
        multiply_tile<OVER_ROWS, OVER_ROWS>(sums, a, b, m0, n0, first, last, shared, tid);
#pragma unroll
        for (uint i = 0; i < SUMS; i++) {
            const uint m = m0 + row_of_sum(i, tid), n = n0 + column_of_sum(i, tid);
            const uint at = m * ceil_div(b.columns, 4) + n / 4;
            if (m < a.columns && n < b.columns) {
                partial[at] = round == 0 ? sums.quads[i] : partial[at] + sums.quads[i];
            }
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
    }
}

inline void input_gradient(constant Params& p, Matrix inputs, uint tile, device const float* grads,
                           device const float* ih0, device const float* ih1, device float* grad_x,
                           threadgroup float4* shared, uint tid) {
    const Sizes n = p.n;
    const uint across = ceil_div(n.I, MR_TILE_N);
    const uint m0 = p.first_row + tile / across * MR_TILE_M, n0 = tile % across * MR_TILE_N;
    Sums sums = zero_sums();
    for (uint d = 0; d < n.D; d++) {
        Matrix a = grad_plane(n, grads, false, d);
        a.rows = p.last_row;
        const Matrix b = by_slot(n, d == 0 ? ih0 : ih1, p.weight_ih[d], n.I, false);
        multiply_tile<OVER_COLUMNS, OVER_ROWS>(sums, a, b, m0, n0, 0, a.columns, shared, tid);
        threadgroup_barrier(mem_flags::mem_threadgroup);
    }
#pragma unroll
    for (uint i = 0; i < SUMS; i++) {
        const uint m = m0 + row_of_sum(i, tid), column = n0 + column_of_sum(i, tid);
        if (m < p.last_row && column < n.I) {
            const float4 values = has_row(inputs, m) ? sums.quads[i] : float4(0.0f);
            store_quad(grad_x, p.grad_x + m * n.I + column, n.I - column, values);
        }
    }
}

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void rnn_gradients(constant Params& p [[buffer(0)]],
                          device uint* stamps [[buffer(1)]],
                          device const float* grads [[buffer(2)]],  // from the backward time loop
                          device const float* saved [[buffer(3)]],
                          device const int* lengths [[buffer(4)]],  // (B,)
                          device const float* x [[buffer(5)]],      // (T, B, I)
                          device const float* ih0 [[buffer(6)]],    // (G*H, I), each direction's
                          device const float* ih1 [[buffer(7)]],
                          device float* partial [[buffer(8)]],  // (splits, D, first_sum[KINDS])
                          device float* grad_x [[buffer(9)]],   // (T, B, I)
                          uint tid [[thread_position_in_threadgroup]],
                          uint group [[threadgroup_position_in_grid]],
                          uint threads [[threads_per_threadgroup]]) {
    threadgroup float4 shared[SHARED_QUADS];
    if (!begin_group(stamps, group, tid, threads)) return;
    const Sizes n = p.n;
    const uint index = (p.range.first_group + group) % p.groups, jobs = p.first_job[KINDS];
    const Matrix inputs = without_padding(strided_matrix(x, p.x, n.T, n.B, n.I), p, lengths);
    if (index >= p.splits * n.D * jobs) {
        const uint tile = index - p.splits * n.D * jobs;
        input_gradient(p, inputs, tile, grads, ih0, ih1, grad_x, shared, tid);
    } else {
        const uint d = index / jobs % n.D, split = index / jobs / n.D;
        uint kind = BIAS;
        while (index % jobs >= p.first_job[kind + 1]) kind++;
        const uint job = index % jobs - p.first_job[kind];
        device float* sums = partial + index / jobs * p.first_sum[KINDS] + p.first_sum[kind];
        const Matrix a = grad_plane(n, grads, kind == WEIGHT_HR, d);
        if (kind == BIAS) {
            sum_columns(p, a, split, job * MR_THREADS + tid, sums);
        } else {
            Matrix b = inputs;
            if (kind == WEIGHT_HH) b = plane(n, saved, p.saved.h, d, n.P, n.P);
            if (kind == WEIGHT_HR) b = plane(n, saved, p.saved.unprojected, d, n.H, n.H);
            b = without_padding(b, p, lengths);
            sum_products(p, a, b, split, job, (device float4*)sums, shared, tid);
        }
    }
    finish_group(stamps, group, tid);
}
