// One phase of the portable backward time loop, spread over the whole GPU.
#define MR_SPREAD
#include "common/launch.h"
#include "loops/backward_phases.h"
#include "loops/spread.h"

// After the product, a thread takes on one element of one row.
inline void undo_phase(constant Params& p, Arrays a, Tile tile, Phase phase,
                       device const int* lengths, device const int* starts,
                       device const float4* old_grads, device const float4* packed,
                       threadgroup float4* partial, uint tid) {
    const Sizes n = p.n;
    const uint across = 4 * MR_ACROSS, r = tid / across, j = tile.slice * across + tid % across;
    const bool has_result = r < tile.rows && j < elements_of(n, phase);
    const uint b = tile.first_row + min(r, tile.rows - 1);
    const Sequence q = sequence_of(n, p.bounds, lengths, starts, b, tile.d);
    Inputs inputs;
    if (has_result) inputs = load_inputs(p, a, q, phase, j);
    multiply_tile(tile, product_of(n, tile, q, phase, old_grads, packed), partial, tid);
    if (has_result) {
        const float sum = tile_result((threadgroup const float*)partial, tid);
        undo_element(p, a, q, phase, j, inputs, sum);
    }
}

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void backward_spread(constant Params& p [[buffer(0)]],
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
    threadgroup float4 partial[PARTS * RESULTS];
    if (!begin_group(stamps, group, tid, threads)) return;
    const Turn turn = turn_of(p.range, p.stack, group, true);
    SELECT_LAYER(turn);
    const Sizes n = p.n;
    const Arrays a = {saved, resets, grad_y_of(p, turn, grad_y), grad_h_n, grad_c_n,
                      grad_h0, grad_c0, grads, grad_every_c, ON_ENTRY(grad_h0), ON_ENTRY(grad_c0)};
    const Tile tile = tile_of(n, turn.group, p.slices, TILE_ROWS);
    if (turn.first < turn.last) {
        undo_phase(p, a, tile, phase_of(n, turn.first), lengths, starts, ON_ENTRY(grads), packed,
                   partial, tid);
    }
    finish_group(stamps, group, tid);
}
