// The time loop of a traced cell, for both passes. The products are those of the portable loops.
//
// A group takes 1 or MR_ROWS rows through every step, in one launch. With large matrices the host
// may spread the products over the GPU instead: then a launch takes one phase, or one round.
#include "common/launch.h"
#include "loops/scan.h"
#include "{CELL}"

enum { QUADS_A_UNIT = 1 };  // a band of a product may end at any quad
#include "loops/tiled.h"
#if MR_CAN_SPREAD
#include "loops/spread.h"
#endif

struct Params {
    LaunchRange range;  // of steps; or if spread, of phases and rounds in turn
    uint T, B;
    uint is_backward, runs_back, is_spread;
    uint rows;  // of a group
    int lengths;
    View3 ends, steps, fixed, initial, saved, grad_y;
};

struct Buffers {
    device const int* lengths;
    device const float* ends;
    device const float* steps;
    device const float* fixed;
    device const float* initial;
    device float* saved;
    device const float* grad_y;
    device const float4* packed;
    device float* result;
    device float* final_state;
    device float* work;
    threadgroup float4* partial;
};

// A thread, and the row that it shares with `lanes` - 1 others.
struct Lane {
    uint group, tid;
    uint b, lane, lanes;  // past the last row, b is that row again
    bool has_row;
    uint length;
};

inline Lane lane_of(constant Params& p, Buffers a, uint group, uint tid) {
    const uint lanes = MR_THREADS / p.rows, own = group * p.rows + tid / lanes, b = min(own, p.B - 1);
    const uint length = p.lengths < 0 ? p.T : clamp(a.lengths[p.lengths + b], 0, int(p.T));
    return Lane{group, tid, b, tid % lanes, lanes, own < p.B, length};
}

inline uint time_at(constant Params& p, uint step) { return p.runs_back ? p.T - 1 - step : step; }

// Where in `work` the step at time t finds its state.
template <typename Pass>
inline uint state_at(uint t) { return t % 2 * Pass::STATE_PITCH; }

template <typename Pass>
inline Row row_at(constant Params& p, Buffers a, Lane own, uint t) {
    const uint b = own.b, token = t * p.B + b;
    device float* work = a.work + b * Pass::WORK;
    return Row{own.has_row && t < own.length, own.lane, own.lanes, own.tid,
               a.steps + address_of(p.steps, t, b, 0), a.fixed + address_of(p.fixed, t, b, 0),
               a.ends + address_of(p.ends, t, b, 0), a.grad_y + address_of(p.grad_y, t, b, 0),
               a.result + token * Y_WIDTH, a.saved + address_of(p.saved, t, b, 0),
               a.result + token * GRADS_WIDTH, work + state_at<Pass>(t),
               work + state_at<Pass>(t + 1), work, (threadgroup float*)a.partial};
}

// Both copies of the state take the initial one, since a short row may join at any step.
template <typename Pass>
inline void begin_row(constant Params& p, Buffers a, Lane own) {
    for (uint j = own.lane; own.has_row && j < Pass::WORK; j += own.lanes) {
        const uint k = j % Pass::STATE_PITCH;
        const bool is_state = j < 2 * Pass::STATE_PITCH && k < Pass::STATE;
        const float value = is_state ? a.initial[address_of(p.initial, 0, own.b, k)] : 0.0f;
        a.work[own.b * Pass::WORK + j] = value;
    }
    wait_for_group();
}

template <typename Pass>
inline void finish_row(constant Params& p, Buffers a, Lane own) {
    const uint width = Pass::STATE + Pass::TOTALS, state = state_at<Pass>(p.runs_back ? 1 : own.length);
    for (uint j = own.lane; own.has_row && j < width; j += own.lanes) {
        const uint at = j < Pass::STATE ? state + j : 2 * Pass::STATE_PITCH + j - Pass::STATE;
        a.final_state[own.b * width + j] = a.work[own.b * Pass::WORK + at];
    }
}

inline void zero_row(Row row, device float* first, uint width) {
    for (uint j = row.lane; j < width; j += row.lanes) first[j] = 0.0f;
}

template <typename Pass>
inline void finish_step(constant Params& p, Lane own, Row row) {
    take_phase(Pass(), Pass::ROUNDS, row);
    if (!own.has_row || row.is_active) return;
    if (p.is_backward) {
        zero_row(row, row.grads, GRADS_WIDTH);
    } else {
        zero_row(row, row.y, Y_WIDTH);
        zero_row(row, row.saved, SAVED_WIDTH);
    }
}

// Some rows' share of a multiplication at time t.
template <typename Pass>
inline Product product_of(Buffers a, Multiplication m, uint t, uint first_row, uint rows) {
    const uint left = first_row * Pass::WORK + (m.from_state ? state_at<Pass>(t) : 0) + m.left;
    return Product{(device const float4*)(a.work + left), rows, Pass::WORK / 4,
                   a.packed + m.matrix, m.width, m.depth, m.width, W_WIDE, nullptr};
}

template <typename Pass>
inline device float4* result_of(Buffers a, Multiplication m, uint b) {
    return (device float4*)(a.work + b * Pass::WORK + m.out);
}

template <typename Pass>
inline void multiply_here(constant Params& p, Buffers a, Lane own, Multiplication m, uint t) {
    const uint first_row = own.group * p.rows, rows = min(p.rows, p.B - first_row);
    const Product product = product_of<Pass>(a, m, t, first_row, rows);
    for (Band band = first_band(product); band.first < m.width; band.first += band.quads) {
        if (p.rows == 1) multiply_band<1>(product, band, a.partial, own.tid);
        else multiply_band(product, band, a.partial, own.tid);
        const uint r = own.b - first_row, floats = 4 * min(band.quads, m.width - band.first);
        device float* out = (device float*)(result_of<Pass>(a, m, own.b) + band.first);
        for (uint j = own.lane; own.has_row && j < floats; j += own.lanes) {
            out[j] = band_result(band, (threadgroup const float*)a.partial, r, j);
        }
        wait_for_group();
    }
}

template <typename Pass>
inline void take_steps(constant Params& p, Buffers a, Lane own) {
    if (p.range.first == 0) begin_row<Pass>(p, a, own);
    for (uint step = p.range.first; step < p.range.last; step++) {
        const uint t = time_at(p, step);
        const Row row = row_at<Pass>(p, a, own, t);
        for (uint phase = 0; phase < Pass::ROUNDS; phase++) {
            take_phase(Pass(), phase, row);
            for (uint index = 0; index < Pass::PRODUCTS; index++) {
                const Multiplication m = multiplication(Pass(), index);
                if (m.round == phase) multiply_here<Pass>(p, a, own, m, t);
            }
        }
        finish_step<Pass>(p, own, row);
    }
    if (p.range.last == p.T) finish_row<Pass>(p, a, own);
}

#if MR_CAN_SPREAD
// The tiles of a round's products are numbered on from one to the next. A group takes its own.
template <typename Pass>
inline void multiply_spread(constant Params& p, Buffers a, Lane own, uint phase, uint t) {
    uint earlier = 0;
    for (uint index = 0; index < Pass::PRODUCTS; index++) {
        const Multiplication m = multiplication(Pass(), index);
        const uint slices = ceil_div(m.width, MR_ACROSS), number = own.group - earlier;
        const uint tiles = m.round == phase ? ceil_div(p.B, TILE_ROWS) * slices : 0;
        earlier += tiles;
        if (number >= tiles) continue;
        const uint first_row = number / slices * TILE_ROWS;
        const Tile tile = {number % slices, slices, 0, first_row, min(p.B - first_row, uint(TILE_ROWS))};
        multiply_tile(tile, product_of<Pass>(a, m, t, first_row, tile.rows), a.partial, own.tid);
        const uint r = own.tid / MR_ACROSS, quad_at = tile.slice * MR_ACROSS + own.tid % MR_ACROSS;
        if (r < tile.rows && quad_at < m.width) {
            result_of<Pass>(a, m, first_row + r)[quad_at] = tile_result(a.partial, own.tid);
        }
    }
}

// A step's last phase shares its launch with the next step's first.
template <typename Pass>
inline void take_spread_trip(constant Params& p, Buffers a, Lane own) {
    const uint rounds = max(uint(Pass::ROUNDS), 1u);
    const uint step = p.range.first / 2 / rounds, phase = p.range.first / 2 % rounds;
    if (p.range.first % 2 == 1) return multiply_spread<Pass>(p, a, own, phase, time_at(p, step));
    if (own.group * p.rows >= p.B) return;
    if (p.range.first == 0) begin_row<Pass>(p, a, own);
    else if (phase == 0) finish_step<Pass>(p, own, row_at<Pass>(p, a, own, time_at(p, step - 1)));
    if (step == p.T) finish_row<Pass>(p, a, own);
    else take_phase(Pass(), phase, row_at<Pass>(p, a, own, time_at(p, step)));
}
#endif

template <typename Pass>
inline void take_trips(constant Params& p, Buffers a, Lane own) {
#if MR_CAN_SPREAD
    if (p.is_spread) return take_spread_trip<Pass>(p, a, own);
#endif
    take_steps<Pass>(p, a, own);
}

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void scan(constant Params& p [[buffer(0)]],
                 device uint* stamps [[buffer(1)]],
                 device const int* lengths [[buffer(2)]],    // (B,)
                 device const float* ends [[buffer(3)]],     // these are (T, B, ...), as in a `Row`
                 device const float* steps [[buffer(4)]],
                 device const float* fixed [[buffer(5)]],
                 device const float* initial [[buffer(6)]],  // (B, STATE)
                 device float* saved [[buffer(7)]],          // the backward pass only reads it
                 device const float* grad_y [[buffer(8)]],
                 device const float4* packed [[buffer(9)]],  // each matrix in whole quads
                 device float* result [[buffer(10)]],        // y, or `grads`
                 device float* final_state [[buffer(11)]],   // (B, STATE + TOTALS)
                 device float* work [[buffer(12)]],          // (B, WORK), also between launches
                 uint tid [[thread_position_in_threadgroup]],
                 uint group [[threadgroup_position_in_grid]],
                 uint threads [[threads_per_threadgroup]]) {
    threadgroup float4 partial[MR_ROWS * MR_THREADS];
    if (!begin_group(stamps, group, tid, threads)) return;
    const Buffers a = {lengths, ends,   steps,  fixed,       initial, saved,
                       grad_y,  packed, result, final_state, work,    partial};
    const Lane own = lane_of(p, a, p.range.first_group + group, tid);
    if (MR_TRAINS && p.is_backward) take_trips<Backward>(p, a, own);
    else take_trips<Forward>(p, a, own);
    finish_group(stamps, group, tid);
}
