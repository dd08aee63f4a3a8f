// The portable forward time loop in one launch: a group takes some rows through every phase.
#include "common/launch.h"
#include "loops/forward_phases.h"
#include "loops/tiled.h"

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void forward_tiled(constant Params& p [[buffer(0)]],
                          device uint* stamps [[buffer(1)]],
                          device const float4* packed [[buffer(2)]],
                          device float4* slots [[buffer(3)]],  // from rnn_inputs; or `saved`
                          device const int* lengths [[buffer(4)]],   // (B,)
                          device const uchar* resets [[buffer(5)]],  // (T, B)
                          device const float* h0 [[buffer(6)]],      // (D, B, P)
                          device const float* c0 [[buffer(7)]],      // (D, B, H)
                          device float* y [[buffer(8)]],             // (T, B, D, P)
                          device float* h_n [[buffer(9)]],           // (D, B, P)
                          device float* c_n [[buffer(10)]],          // (D, B, H): the running c
                          device float* vectors [[buffer(11)]],
                          uint tid [[thread_position_in_threadgroup]],
                          uint group [[threadgroup_position_in_grid]],
                          uint threads [[threads_per_threadgroup]]) {
    threadgroup float4 partial[MR_ROWS * MR_THREADS];
    if (!begin_group(stamps, group, tid, threads)) return;
    const Sizes n = p.n;
    const Arrays a = {resets, slots, y, h_n, c_n, vectors};
    const Tile tile = tile_of(n, p.range.first_group + group, 1, MR_ROWS);
    if (p.range.first == 0) {
        take_initial_state(p, a, tile, h0, c0, tid);
        threadgroup_barrier(mem_flags::mem_device);
    }
    for (uint trip = max(p.range.first, 1u); trip < p.range.last; trip++) {
        const Phase phase = phase_of(n, trip - 1);
        const uint step = phase.steps_before;
        const Product product = product_of(n, tile, phase, vectors, packed);
        Band band = first_band(product);
        for (; band.first < product.width; band.first += band.quads) {
            multiply_band(tile, product, band, partial, tid);
            // A quad is one unit's slots, or four elements of the projection.
            const uint per_quad = phase.projecting ? 4 : 1, results = per_quad * band.quads;
            for (uint i = tid; i < tile.rows * results; i += MR_THREADS) {
                const uint r = i / results, column = i % results;
                const uint j = per_quad * band.first + column;
                const Sequence q = sequence_of(n, p.bounds, lengths, tile.first_row + r, tile.d);
                if (phase.projecting) {
                    threadgroup const float* floats = (threadgroup const float*)partial;
                    emit_projected(p, a, q, step, j, band_result(band, floats, r, column));
                } else if (j < n.H) {
                    const Inputs inputs = load_inputs(p, a, q, step, j);
                    update_unit(p, a, q, step, j, inputs, band_result(band, partial, r, column));
                }
            }
            threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);
        }
    }
    finish_group(stamps, group, tid);
}
