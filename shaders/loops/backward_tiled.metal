// The backward time loop for any size, in which a group takes some rows through every phase.
#include "common/launch.h"
#include "loops/backward_phases.h"
#include "loops/tiled.h"

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void backward_tiled(constant Params& p [[buffer(0)]],
                           device uint* stamps [[buffer(1)]],
                           device const float4* packed [[buffer(2)]],
                           device const float* saved [[buffer(3)]],
                           device const int* lengths [[buffer(4)]],     // (B,)
                           device const uchar* resets [[buffer(5)]],    // (T, B)
                           device const int* starts [[buffer(6)]],      // (T + 1,)
                           device const float* grad_y [[buffer(7)]],    // (T, B, D*P)
                           device const float* grad_h_n [[buffer(8)]],  // (D, B, P)
                           device const float* grad_c_n [[buffer(9)]],  // (D, B, C_STATES * H)
                           device float* grad_h0 [[buffer(10)]],        // (D, B, P)
                           device float* grad_c0 [[buffer(11)]],        // (D, B, C_STATES * H)
                           device float4* grads [[buffer(12)]],  // (T, B, D, H): of the slots
                           device const float* grad_every_c [[buffer(13)]],
#include "loops/backward_layers.h"
                           uint tid [[thread_position_in_threadgroup]],
                           uint group [[threadgroup_position_in_grid]],
                           uint threads [[threads_per_threadgroup]]) {
    threadgroup float4 partial[PARTIAL_QUADS];
    if (!begin_group(stamps, group, tid, threads)) return;
    const Turn turn = turn_of(p.range, p.stack, group, true);
    SELECT_LAYER(turn);
    const Sizes n = p.n;
    const Arrays a = {saved, resets, grad_y_of(p, turn, grad_y), grad_h_n, grad_c_n,
                      grad_h0, grad_c0, grads, grad_every_c, grad_h0, grad_c0};
    const Tile tile = tile_of(n, turn.group, p.slices, MR_ROWS);
    const Sequence first = sequence_of(n, p.bounds, lengths, starts, tile.first_row, tile.d);
    for (uint trip = turn.first; trip < turn.last; trip++) {
        const Phase phase = phase_of(n, trip);
        const Product product = product_of(n, tile, first, phase, grads, packed);
        Band band = first_own_band(product, tile);
        for (; band.first < product.width; band.first += tile.slices * band.quads) {
            multiply_band(product, band, partial, tid);
            const uint results = 4 * band.quads;
            for (uint i = tid; i < tile.rows * results; i += MR_THREADS) {
                const uint r = i / results, column = i % results, j = 4 * band.first + column;
                if (j >= elements_of(n, phase)) continue;
                const uint b = tile.first_row + r;
                const Sequence q = sequence_of(n, p.bounds, lengths, starts, b, tile.d);
                const Inputs inputs = load_inputs(p, a, q, phase, j);
                const float sum = band_result(band, (threadgroup const float*)partial, r, column);
                undo_element(p, a, q, phase, j, inputs, sum);
            }
            threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);
        }
    }
    finish_group(stamps, group, tid);
}
