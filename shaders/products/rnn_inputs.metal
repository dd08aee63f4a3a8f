// All that the forward time loop needs beforehand, in one launch. The first groups compute
// W_ih x + the biases for a window of steps, in every direction. Any others pack the weights.
#include "common/launch.h"
#include "products/gemm.h"
#include "loops/pack.h"

struct Params {
    LaunchRange range;
    Sizes n;
    uint first_step, last_step;  // the window
    uint rows;                   // the most that it can have
    uint first_quad;             // where it starts in `slots`
    int starts;
    View3 x;
    int weight_ih[2], bias_ih[2], bias_hh[2];
    Packing packing;
};

// The rows of x in a direction's window. A packed x is (tokens, 1, I).
inline Matrix window_of(constant Params& p, device const float* x, device const int* starts,
                        uint d) {
    uint first = d == 0 ? p.first_step : p.n.T - p.last_step;
    uint last = first + p.last_step - p.first_step;
    if (p.starts >= 0) {
        first = starts[p.starts + first];
        last = starts[p.starts + last];
    }
    View3 window = p.x;
    window.offset = address_of(p.x, first, 0, 0);
    return strided_matrix(x, window, last - first, p.starts >= 0 ? 1 : p.n.B, p.n.I);
}

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void rnn_inputs(constant Params& p [[buffer(0)]],
                       device uint* stamps [[buffer(1)]],
                       device const float* x [[buffer(2)]],    // (T, B, I)
                       device float4* slots [[buffer(3)]],     // (the window, B, D, slot_quads)
                       device float4* packed [[buffer(4)]],
                       device const float* ih0 [[buffer(5)]],  // (G*H, I), each direction's
                       device const float* ih1 [[buffer(6)]],
                       device const float* bias_ih0 [[buffer(7)]],  // (G*H,)
                       device const float* bias_ih1 [[buffer(8)]],
                       device const float* bias_hh0 [[buffer(9)]],
                       device const float* bias_hh1 [[buffer(10)]],
                       device const float* hh0 [[buffer(11)]],  // (G*H, P)
                       device const float* hh1 [[buffer(12)]],
                       device const float* hr0 [[buffer(13)]],  // (P, H)
                       device const float* hr1 [[buffer(14)]],
                       device const int* starts [[buffer(15)]],  // (T + 1,)
                       uint tid [[thread_position_in_threadgroup]],
                       uint group [[threadgroup_position_in_grid]],
                       uint threads [[threads_per_threadgroup]]) {
    threadgroup float4 shared[SHARED_QUADS];
    if (!begin_group(stamps, group, tid, threads)) return;
    slots += p.first_quad;
    const Sizes n = p.n;
    const uint across = ceil_div(4 * n.slot_quads, MR_TILE_N);
    const uint tile = p.range.first_group + group;
    const uint tiles = ceil_div(p.rows, MR_TILE_M) * n.D * across;
    if (tile >= tiles) {
        pack_weights(n, p.packing, true, tile - tiles, tid, hh0, hh1, hr0, hr1, packed);
    } else {
        const uint n0 = tile % across * MR_TILE_N, d = tile / across % n.D;
        const uint m0 = tile / across / n.D * MR_TILE_M;
        const Matrix inputs = window_of(p, x, starts, d);
        const Matrix weights = forward_weight(n, d == 0 ? ih0 : ih1, p.weight_ih[d], n.I);
        Sums sums = zero_sums();
        const uint rows = inputs.rows, depth = m0 < rows ? n.I : 0;
        multiply_tile<OVER_COLUMNS, OVER_COLUMNS>(sums, inputs, weights, m0, n0, 0, depth, shared,
                                                  tid);

#pragma unroll
        for (uint own = 0; own < OWN_QUADS; own++) {
            const uint column = n0 + column_of_sum(own, tid);
            if (column >= 4 * n.slot_quads) break;
            float4 bias;
            bool is_gate[4];
#pragma unroll
            for (uint k = 0; k < 4; k++) {
                bias[k] = both_biases(n, d == 0 ? bias_ih0 : bias_ih1, p.bias_ih[d],
                                      d == 0 ? bias_hh0 : bias_hh1, p.bias_hh[d], column + k);
                is_gate[k] = has_row(weights, column + k);
            }
#pragma unroll
            for (uint i = own; i < SUMS; i += OWN_QUADS) {
                const uint m = m0 + row_of_sum(i, tid);
                // In a slot that is no gate, an infinite input times the zeros has left a NaN.
                const float4 all = sums.quads[i];
                const float4 sum = float4(is_gate[0] ? all.x : 0.0f, is_gate[1] ? all.y : 0.0f,
                                          is_gate[2] ? all.z : 0.0f, is_gate[3] ? all.w : 0.0f);
                if (m < rows) slots[(m * n.D + d) * n.slot_quads + column / 4] = sum + bias;
            }
        }
    }
    finish_group(stamps, group, tid);
}
