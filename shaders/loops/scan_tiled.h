// The time loop of a traced cell of any size. The products are those of the portable loops.
//
// A group takes 1 or MR_ROWS rows through every step, in one launch. With large matrices the host
// may spread the products over the GPU instead: then a launch takes one phase, or one round.
#include "loops/scan_rows.h"
#if MR_CAN_SPREAD
#include "loops/spread.h"
#endif

enum { SHARED_QUADS = PARTIAL_QUADS };

inline device float* work_of(Buffers a, Lane own) { return a.work + own.b * Pass::WORK; }

inline Row row_at(constant Params& p, Buffers a, Lane own, uint t) {
    const Inputs in = {a.ends + address_of(p.ends, t, own.b, 0),
                       a.steps + address_of(p.steps, t, own.b, 0),
                       a.saved + address_of(p.saved, t, own.b, 0),
                       a.grad_y + address_of(p.grad_y, t, own.b, 0)};
    return row_at(p, a, own, t, in, work_of(a, own));
}

// Some rows' share of a multiplication at time t.
inline Product product_of(Buffers a, Multiplication m, uint t, uint first_row, uint rows) {
    const uint left = first_row * Pass::WORK + (m.from_state ? state_at(t) : 0) + m.left;
    return Product{(device const float4*)(a.work + left), rows, Pass::WORK / 4,
                   a.packed + m.matrix, m.width, m.depth, m.width, W_WIDE, nullptr};
}

inline device float4* result_of(Buffers a, Multiplication m, uint b) {
    return (device float4*)(a.work + b * Pass::WORK + m.out);
}

inline void multiply_here(constant Params& p, Buffers a, Lane own, Multiplication m, uint t) {
    const uint first_row = own.group * p.rows, rows = min(p.rows, p.B - first_row);
    const Product product = product_of(a, m, t, first_row, rows);
    for (Band band = first_band(product); band.first < m.width; band.first += band.quads) {
        if (p.rows == 1) multiply_band<1>(product, band, a.partial, own.tid);
        else multiply_band(product, band, a.partial, own.tid);
        const uint r = own.b - first_row, floats = 4 * min(band.quads, m.width - band.first);
        device float* out = (device float*)(result_of(a, m, own.b) + band.first);
        for (uint j = own.lane; own.has_row && j < floats; j += own.lanes) {
            out[j] = band_result(band, (threadgroup const float*)a.partial, r, j);
        }
        wait_for_group();
    }
}

inline void take_steps(constant Params& p, Buffers a, Lane own) {
    if (p.range.first == 0) begin_row(p, a, own, work_of(a, own));
    for (uint step = p.range.first; step < p.range.last; step++) {
        const uint t = time_at(p, step);
        const Row row = row_at(p, a, own, t);
        for (uint phase = 0; phase < Pass::ROUNDS; phase++) {
            take_phase(Pass(), phase, row);
            for (uint index = 0; index < Pass::PRODUCTS; index++) {
                const Multiplication m = multiplication(Pass(), index);
                if (m.round == phase) multiply_here(p, a, own, m, t);
            }
        }
        finish_step(own, row);
    }
    if (p.range.last == p.T) finish_row(p, a, own, work_of(a, own));
}

#if MR_CAN_SPREAD
// The tiles of a round's products are numbered on from one to the next. A group takes its own.
inline void multiply_spread(constant Params& p, Buffers a, Lane own, uint phase, uint t) {
    uint earlier = 0;
    for (uint index = 0; index < Pass::PRODUCTS; index++) {
        const Multiplication m = multiplication(Pass(), index);
        const uint slices = ceil_div(m.width, MR_ACROSS), number = own.group - earlier;
        const uint tiles = m.round == phase ? ceil_div(p.B, TILE_ROWS) * slices : 0;
        earlier += tiles;
        if (number >= tiles) continue;
        const uint first_row = number / slices * TILE_ROWS;
        const uint rows = min(p.B - first_row, uint(TILE_ROWS));
        const Tile tile = {number % slices, slices, 0, first_row, rows};
        multiply_tile(tile, product_of(a, m, t, first_row, tile.rows), a.partial, own.tid);
        const uint r = own.tid / MR_ACROSS, quad_at = tile.slice * MR_ACROSS + own.tid % MR_ACROSS;
        if (r < tile.rows && quad_at < m.width) {
            result_of(a, m, first_row + r)[quad_at] = tile_result(a.partial, own.tid);
        }
    }
}

// A step's last phase shares its launch with the next step's first.
inline void take_spread_trip(constant Params& p, Buffers a, Lane own) {
    const uint rounds = max(uint(Pass::ROUNDS), 1u);
    const uint step = p.range.first / 2 / rounds, phase = p.range.first / 2 % rounds;
    if (p.range.first % 2 == 1) return multiply_spread(p, a, own, phase, time_at(p, step));
    if (own.group * p.rows >= p.B) return;
    if (p.range.first == 0) begin_row(p, a, own, work_of(a, own));
    else if (phase == 0) finish_step(own, row_at(p, a, own, time_at(p, step - 1)));
    if (step == p.T) finish_row(p, a, own, work_of(a, own));
    else take_phase(Pass(), phase, row_at(p, a, own, time_at(p, step)));
}
#endif

inline void take_trips(constant Params& p, Buffers a, Lane own) {
#if MR_CAN_SPREAD
    if (p.is_spread) return take_spread_trip(p, a, own);
#endif
    take_steps(p, a, own);
}
