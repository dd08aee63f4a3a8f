// The portable backward time loop. The state's gradient stays in device memory, in the outputs that
// it ends in, so any size works.
//
// A step's first phase brings the gradient through W_hh from the step that was undone before it.
// A second takes it through the projection, if there is one. A last phase completes grad_h0.
#include "launch.h"
#include "backward.h"
#include "tiled.h"

struct Arrays {
    device const float* saved;
    device const uchar* resets;
    device const float* grad_y;
    device const float* grad_h_n;
    device const float* grad_c_n;
    device float* grad_h0;
    device float* grad_c0;
    device float4* grads;
};

// In `grads`, after the slots' gradients: that of each step's projected h, (T, B, D, padded_P).
inline uint projected_at(Sizes n, uint row) { return n.T * n.B * n.D * 4 * n.H + row * n.padded_P; }

// Takes `dh`, the gradient of unit j's output, through the cell. Returns what reaches h directly.
inline float undo_unit(constant Params& p, Arrays a, Sequence q, uint done, uint j, float dh) {
    const Sizes n = p.n;
    const uint t = time_undone(n, q.d, done), at = step_row(n, q, t) * n.H + j;
    const uint c_at = p.grad_c0 + state_row(n, q) * n.H + j;
    State grad = {dh, 0.0f};
    if (HAS_C) grad.c = done == 0 ? or_zero(a.grad_c_n, p.grad_c_n, q.d, q.b, j) : a.grad_c0[c_at];
    float4 grad_slots = float4(0.0f);
    if (t < q.length) {
        const float4 gates = ((device const float4*)a.saved)[at];
        grad_slots = cell_backward(gates, a.saved[p.saved.memory + at], grad);
    }
    if (is_reset(q, p.steps, a.resets, t)) grad = State{0.0f, 0.0f};
    a.grads[at] = grad_slots;
    if (HAS_C) a.grad_c0[c_at] = grad.c;
    return grad.h;
}

// Completes the gradient of element k of a step's h with `recurrent`, and takes it on.
inline void undo_h(constant Params& p, Arrays a, Sequence q, uint done, uint k, float recurrent) {
    const Sizes n = p.n;
    const uint h_at = p.grad_h0 + state_row(n, q) * n.P + k;
    float dh = done == 0 ? or_zero(a.grad_h_n, p.grad_h_n, q.d, q.b, k) : a.grad_h0[h_at];
    if (done > 0) {
        const uint later = time_undone(n, q.d, done - 1);
        if (later < q.length && !is_reset(q, p.steps, a.resets, later)) dh += recurrent;
    }
    if (done < n.T) {
        const uint t = time_undone(n, q.d, done);
        const bool active = t < q.length;
        if (active) dh += or_zero(a.grad_y, p.grad_y, t, q.b, q.d * n.P + k);
        if (n.projects) {
            device float* projected = (device float*)a.grads + projected_at(n, step_row(n, q, t));
            projected[k] = active ? dh : 0.0f;
            // The vector is read in whole quads, so zeros follow it.
            for (uint pad = n.P; k == 0 && pad % 4 != 0; pad++) projected[pad] = 0.0f;
            if (active) dh = 0.0f;
        } else {
            dh = undo_unit(p, a, q, done, k, dh);
        }
    }
    a.grad_h0[h_at] = dh;
}

inline Product product_of(Sizes n, Tile tile, uint done, bool projecting,
                          device const float4* grads, device const float4* packed) {
    const uint t = time_undone(n, tile.d, projecting || done == 0 ? done : done - 1);
    const uint row = (t * n.B + tile.first_row) * n.D + tile.d;
    if (projecting) {
        return Product{grads + projected_at(n, row) / 4, n.D * n.padded_P / 4,
                       packed + packed_hr(n, tile.d), n.padded_H / 4,
                       ceil_div(n.P, 4), ceil_div(n.H, 4)};
    }
    return Product{grads + row * n.H, n.D * n.H, packed + packed_hh(n, tile.d), n.padded_P / 4,
                   done == 0 ? 0 : n.H, ceil_div(n.P, 4)};
}

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void backward_tiled(constant Params& p [[buffer(0)]],
                           device uint* stamps [[buffer(1)]],
                           device const float4* packed [[buffer(2)]],
                           device const float* saved [[buffer(3)]],
                           device const int* lengths [[buffer(4)]],     // (B,)
                           device const uchar* resets [[buffer(5)]],    // (T, B)
                           device const float* grad_y [[buffer(6)]],    // (T, B, D*P)
                           device const float* grad_h_n [[buffer(7)]],  // (D, B, P)
                           device const float* grad_c_n [[buffer(8)]],  // (D, B, H)
                           device float* grad_h0 [[buffer(9)]],         // (D, B, P)
                           device float* grad_c0 [[buffer(10)]],        // (D, B, H)
                           device float4* grads [[buffer(11)]],  // (T, B, D, H): of the slots
                           uint tid [[thread_position_in_threadgroup]],
                           uint group [[threadgroup_position_in_grid]],
                           uint threads [[threads_per_threadgroup]]) {
    threadgroup float4 partial[MR_ROWS * MR_THREADS];
    if (!begin_group(stamps, group, tid, threads)) return;
    const Sizes n = p.n;
    const Arrays a = {saved, resets, grad_y, grad_h_n, grad_c_n, grad_h0, grad_c0, grads};
    const Tile tile = tile_of(n, p.cut.first_group + group, p.slices);
    for (uint phase = p.cut.first; phase < p.cut.last; phase++) {
        const uint done = phase >> n.projects;
        const bool projecting = (phase & n.projects) != 0;
        const Product product = product_of(n, tile, done, projecting, grads, packed);
        Band band = first_band(tile, product);
        for (; band.first < product.width; band.first += tile.slices * band.quads) {
            multiply_band(tile, product, band, partial, tid);
            const uint results = 4 * band.quads;
            for (uint i = tid; i < tile.rows * results; i += MR_THREADS) {
                const uint r = i / results, column = i % results, j = 4 * band.first + column;
                if (j >= (projecting ? n.H : n.P)) continue;
                const Sequence q = sequence_of(n, p.steps, lengths, tile.first_row + r, tile.d);
                const float sum = band_result(band, (threadgroup const float*)partial, r, column);
                if (projecting) {
                    undo_unit(p, a, q, done, j, sum);
                } else {
                    undo_h(p, a, q, done, j, sum);
                }
            }
            threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);
        }
    }
    finish_group(stamps, group, tid);
}
