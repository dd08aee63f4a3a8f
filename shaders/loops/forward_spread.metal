// One trip of the portable forward time loop, spread over the whole GPU.
#include "common/launch.h"
#include "loops/forward_phases.h"
#include "loops/spread.h"

// After the product, a thread takes on one quad of one row: a unit's slots, or projected elements.
inline void take_phase(constant Params& p, Arrays a, Tile tile, device const int* lengths,
                       device const float4* packed, threadgroup float4* partial, uint tid) {
    const Sizes n = p.n;
    const Phase phase = phase_of(n, p.range.first - 1);
    const Product product = product_of(n, tile, phase, a.vectors, packed);
    const uint step = phase.steps_before;
    const uint r = tid / MR_ACROSS, j = tile.slice * MR_ACROSS + tid % MR_ACROSS;
    const bool has_result = r < tile.rows && j < product.width;
    const uint b = tile.first_row + min(r, tile.rows - 1);
    const Sequence q = sequence_of(n, p.bounds, lengths, b, tile.d);
    Inputs inputs;
    if (has_result && !phase.projecting) inputs = load_inputs(p, a, q, step, j);
    multiply_tile(tile, product, partial, tid);
    if (!has_result) return;
    const float4 sum = tile_result(partial, tid);
    if (phase.projecting) {
        emit_projected(p, a, q, step, 4 * j, sum.x);
        emit_projected(p, a, q, step, 4 * j + 1, sum.y);
        emit_projected(p, a, q, step, 4 * j + 2, sum.z);
        emit_projected(p, a, q, step, 4 * j + 3, sum.w);
    } else {
        update_unit(p, a, q, step, j, inputs, sum);
    }
}

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void forward_spread(constant Params& p [[buffer(0)]],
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
    threadgroup float4 partial[PARTS * RESULTS];
    if (!begin_group(stamps, group, tid, threads)) return;
    const Arrays a = {resets, slots, y, h_n, c_n, vectors};
    const Tile tile = tile_of(p.n, p.range.first_group + group, p.slices, TILE_ROWS);
    if (p.range.first == 0) {
        take_initial_state(p, a, tile, h0, c0, tid);
    } else {
        take_phase(p, a, tile, lengths, packed, partial, tid);
    }
    finish_group(stamps, group, tid);
}
