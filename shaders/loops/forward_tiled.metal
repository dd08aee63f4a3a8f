// The forward time loop for any size, in which a group takes some rows through every phase.
#include "common/launch.h"
#include "loops/forward_phases.h"
#include "loops/tiled.h"

// Row r's results for one unit of the band.
inline Slots band_slots(Band band, threadgroup const float4* partial, uint r, uint unit) {
    threadgroup const Piece* sums = (threadgroup const Piece*)partial;
    Slots slots;
    for (uint i = 0; i < PIECES; i++) {
        piece_of(slots, i) = band_result(band, sums, r, unit * PIECES + i);
    }
    return slots;
}

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void forward_tiled(constant Params& p [[buffer(0)]],
                          device uint* stamps [[buffer(1)]],
                          device const float4* packed [[buffer(2)]],
                          device Slots* slots [[buffer(3)]],  // from rnn_inputs; or `saved`
                          device const int* lengths [[buffer(4)]],   // (B,)
                          device const uchar* resets [[buffer(5)]],  // (T, B)
                          device const int* starts [[buffer(6)]],    // (T + 1,)
                          device const float* h0 [[buffer(7)]],      // (D, B, P)
                          device const float* c0 [[buffer(8)]],      // (D, B, C_STATES * H)
                          device float* y [[buffer(9)]],             // (T, B, D, P)
                          device float* h_n [[buffer(10)]],          // (D, B, P)
                          device float* c_n [[buffer(11)]],          // as c0: the running c
                          device float* every_c [[buffer(12)]],  // (T, B, D, C_STATES * H)
#include "loops/forward_layers.h"
                          device float* vectors [[buffer(22)]],
                          uint tid [[thread_position_in_threadgroup]],
                          uint group [[threadgroup_position_in_grid]],
                          uint threads [[threads_per_threadgroup]]) {
    threadgroup float4 partial[PARTIAL_QUADS];
    if (!begin_group(stamps, group, tid, threads)) return;
    const Turn turn = turn_of(p.range, p.stack, group, false);
    SELECT_LAYER(turn);
    vectors += turn.layer * vectors_size(p.n);
    const Sizes n = p.n;
    const Arrays a = {resets, slots, y, h_n, c_n, vectors, every_c, ON_ENTRY(slots), c_n, vectors};
    const Tile tile = tile_of(n, turn.group, p.slices, MR_ROWS);
    const Sequence first = sequence_of(n, p.bounds, lengths, starts, tile.first_row, tile.d);
    if (turn.first == 0) {
        take_initial_state(p, a, tile, h0, c0, tid);
        threadgroup_barrier(mem_flags::mem_device);
    }
    for (uint trip = max(turn.first, 1u); trip < turn.last; trip++) {
        const Phase phase = phase_of(n, trip - 1);
        const uint step = phase.steps_before;
        const Product product = product_of(n, tile, first, phase, vectors, packed);
        Band band = first_own_band(product, tile);
        for (; band.first < product.width; band.first += tile.slices * band.quads) {
            multiply_band(product, band, partial, tid);
            // A result is one unit's slots, or one element of the projection.
            const uint floats = phase.projecting ? 1 : MR_SLOTS, results = 4 * band.quads / floats;
            for (uint i = tid; i < tile.rows * results; i += MR_THREADS) {
                const uint r = i / results, column = i % results;
                const uint j = 4 * band.first / floats + column;
                const uint b = tile.first_row + r;
                const Sequence q = sequence_of(n, p.bounds, lengths, starts, b, tile.d);
                if (phase.projecting) {
                    threadgroup const float* sums = (threadgroup const float*)partial;
                    emit_projected(p, a, q, step, j, band_result(band, sums, r, column));
                } else if (j < n.H) {
                    const Inputs inputs = load_inputs(p, a, q, step, j);
                    update_unit(p, a, q, step, j, inputs, band_slots(band, partial, r, column));
                }
            }
            threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);
        }
    }
    finish_group(stamps, group, tid);
}
