// The portable forward time loop. The state stays in device memory, so any size works.
//
// Phase 0 takes in the initial state. Then each step has a phase for the cell, and another for the
// projection if there is one.
#include "launch.h"
#include "forward.h"
#include "tiled.h"

struct Arrays {
    device float4* slots;
    device float* y;
    device float* h_n;
    device float* c_n;
    device float* vectors;
};

// In `vectors`: the h that enters a step, and the cell's output on its way to the projection.
// Steps take two copies of h in turn, since other threads still read one while the next is written.
inline uint h_at(Sizes n, uint row, uint step) { return (step % 2 * n.D * n.B + row) * n.padded_P; }

inline uint unprojected_at(Sizes n, uint row) {
    return 2 * n.D * n.B * n.padded_P + row * n.padded_H;
}

inline void take_initial_state(constant Params& p, Arrays a, Tile tile, device const float* h0,
                               device const float* c0, uint tid) {
    const Sizes n = p.n;
    for (uint b = tile.first_row; b < tile.first_row + tile.rows; b++) {
        const uint row = tile.d * n.B + b;
        for (uint j = tile.slice * MR_THREADS + tid; j < n.H + 3; j += tile.slices * MR_THREADS) {
            if (HAS_C && j < n.H) a.c_n[p.c_n + row * n.H + j] = or_zero(c0, p.c0, tile.d, b, j);
            // Vectors are read in whole quads, so zeros follow them.
            if (j < n.padded_P) {
                a.vectors[h_at(n, row, 0) + j] = j < n.P ? or_zero(h0, p.h0, tile.d, b, j) : 0.0f;
                a.vectors[h_at(n, row, 1) + j] = 0.0f;
            }
            if (n.projects && j < n.padded_H) a.vectors[unprojected_at(n, row) + j] = 0.0f;
        }
    }
}

// Hands on element k of a step's new h. In the padding the old one stays.
inline void emit(constant Params& p, Arrays a, Sequence q, uint step, bool reset, uint k, float h) {
    const Sizes n = p.n;
    const uint t = time_of(n, q.d, step), row = state_row(n, q), at = step_row(n, q, t) * n.P + k;
    const float old = a.vectors[h_at(n, row, step) + k], next = t < q.length ? h : old;
    a.vectors[h_at(n, row, step + 1) + k] = next;
    a.y[p.y + at] = t < q.length ? h : 0.0f;
    if (step == n.T - 1) a.h_n[p.h_n + row * n.P + k] = next;
    if (p.saved.h >= 0) ((device float*)a.slots)[p.saved.h + at] = reset ? 0.0f : old;
}

inline void update_unit(constant Params& p, Arrays a, Sequence q, uint step, bool reset, uint j,
                        float4 recurrent) {
    const Sizes n = p.n;
    const uint t = time_of(n, q.d, step), row = state_row(n, q), at = slots_at(p, q, t, j);
    const uint c_at = p.c_n + row * n.H + j;
    const float memory = reset ? 0.0f : HAS_C ? a.c_n[c_at] : a.vectors[h_at(n, row, step) + j];
    State state = {memory, memory};
    const float4 gates = cell_forward(a.slots[at], reset ? float4(0.0f) : recurrent, state);
    if (HAS_C && t < q.length) a.c_n[c_at] = state.c;
    if (p.saved.h >= 0) {
        device float* saved = (device float*)a.slots;
        a.slots[at] = gates;
        if (HAS_C) saved[p.saved.memory + at] = memory;
        if (n.projects) saved[p.saved.unprojected + at] = state.h;
    }
    if (n.projects) {
        a.vectors[unprojected_at(n, row) + j] = state.h;
    } else {
        emit(p, a, q, step, reset, j, state.h);
    }
}

inline Product product_of(Sizes n, Tile tile, uint step, bool projecting,
                          device const float* vectors, device const float4* packed) {
    const uint row = tile.d * n.B + tile.first_row;
    if (projecting) {
        return Product{(device const float4*)(vectors + unprojected_at(n, row)), n.padded_H / 4,
                       packed + packed_hr(n, tile.d), n.padded_P / 4,
                       ceil_div(n.H, 4), ceil_div(n.P, 4)};
    }
    return Product{(device const float4*)(vectors + h_at(n, row, step)), n.padded_P / 4,
                   packed + packed_hh(n, tile.d), n.padded_H, ceil_div(n.P, 4), n.H};
}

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
    const Arrays a = {slots, y, h_n, c_n, vectors};
    const Tile tile = tile_of(n, p.cut.first_group + group, p.slices);
    if (p.cut.first == 0) {
        take_initial_state(p, a, tile, h0, c0, tid);
        threadgroup_barrier(mem_flags::mem_device);
    }
    for (uint phase = max(p.cut.first, 1u); phase < p.cut.last; phase++) {
        const uint step = (phase - 1) >> n.projects, t = time_of(n, tile.d, step);
        const bool projecting = ((phase - 1) & n.projects) != 0;
        const Product product = product_of(n, tile, step, projecting, vectors, packed);
        Band band = first_band(tile, product);
        for (; band.first < product.width; band.first += tile.slices * band.quads) {
            multiply_band(tile, product, band, partial, tid);
            // A quad is one unit's slots, or four elements of the projection.
            const uint per_quad = projecting ? 4 : 1, results = per_quad * band.quads;
            for (uint i = tid; i < tile.rows * results; i += MR_THREADS) {
                const uint r = i / results, column = i % results;
                const uint j = per_quad * band.first + column;
                const Sequence q = sequence_of(n, p.steps, lengths, tile.first_row + r, tile.d);
                const bool reset = is_reset(q, p.steps, resets, t);
                if (!projecting && j < n.H) {
                    update_unit(p, a, q, step, reset, j, band_result(band, partial, r, column));
                } else if (projecting && j < n.P) {
                    threadgroup const float* floats = (threadgroup const float*)partial;
                    emit(p, a, q, step, reset, j, band_result(band, floats, r, column));
                }
            }
            threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);
        }
    }
    finish_group(stamps, group, tid);
}
