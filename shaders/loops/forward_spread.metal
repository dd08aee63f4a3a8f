// One trip of the portable forward time loop, spread over the whole GPU.
#define MR_SPREAD
#include "common/launch.h"
#include "loops/forward_phases.h"
#include "loops/spread.h"

// The tile's results for one of its (TILE_ROWS, units) hidden units.
inline Slots tile_slots(threadgroup const float4* partial, uint unit) {
    threadgroup const Piece* sums = (threadgroup const Piece*)partial;
    Slots slots;
    for (uint i = 0; i < PIECES; i++) piece_of(slots, i) = tile_result(sums, unit * PIECES + i);
    return slots;
}

// After the product, a thread takes on one quad of one row: four projected elements, or the units
// whose slots start in it.
inline void take_phase(constant Params& p, Arrays a, Tile tile, Phase phase,
                       device const int* lengths, device const int* starts,
                       device const float4* packed, threadgroup float4* partial, uint tid) {
    const Sizes n = p.n;
    const uint step = phase.steps_before;
    const uint r = tid / MR_ACROSS, quad_at = tile.slice * MR_ACROSS + tid % MR_ACROSS;
    const uint b = tile.first_row + min(r, tile.rows - 1);
    const Sequence q = sequence_of(n, p.bounds, lengths, starts, b, tile.d);
    const Product product = product_of(n, tile, q, phase, a.old_vectors, packed);
    const bool has_result = r < tile.rows && quad_at < product.width;
    const bool has_units = has_result && !phase.projecting && quad_at % QUADS_A_UNIT == 0;
    const uint j = quad_at * UNITS_A_QUAD / QUADS_A_UNIT;
    Inputs inputs[UNITS_A_QUAD];
#pragma unroll
    for (uint u = 0; u < UNITS_A_QUAD; u++) {
        if (has_units && j + u < n.H) inputs[u] = load_inputs(p, a, q, step, j + u);
    }
    multiply_tile(tile, product, partial, tid);
    if (has_result && phase.projecting) {
        const float4 sum = tile_result(partial, tid);
        emit_projected(p, a, q, step, 4 * quad_at, sum.x);
        emit_projected(p, a, q, step, 4 * quad_at + 1, sum.y);
        emit_projected(p, a, q, step, 4 * quad_at + 2, sum.z);
        emit_projected(p, a, q, step, 4 * quad_at + 3, sum.w);
    }
#pragma unroll
    for (uint u = 0; u < UNITS_A_QUAD; u++) {
        if (has_units && j + u < n.H) {
            const Slots recurrent = tile_slots(partial, tid * UNITS_A_QUAD / QUADS_A_UNIT + u);
            update_unit(p, a, q, step, j + u, inputs[u], recurrent);
        }
    }
}

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void forward_spread(constant Params& p [[buffer(0)]],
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
    threadgroup float4 partial[PARTS * RESULTS];
    if (!begin_group(stamps, group, tid, threads)) return;
    const Turn turn = turn_of(p.range, p.stack, group, false);
    SELECT_LAYER(turn);
    vectors += turn.layer * vectors_size(p.n);
    const Arrays a = {resets, slots, y, h_n, c_n, vectors, every_c,
                      ON_ENTRY(slots), ON_ENTRY(c_n), ON_ENTRY(vectors)};
    const Tile tile = tile_of(p.n, turn.group, p.slices, TILE_ROWS);
    if (turn.first == 0) {
        take_initial_state(p, a, tile, h0, c0, tid);
    } else if (turn.first < turn.last) {
        take_phase(p, a, tile, phase_of(p.n, turn.first - 1), lengths, starts, packed, partial, tid);
    }
    finish_group(stamps, group, tid);
}
