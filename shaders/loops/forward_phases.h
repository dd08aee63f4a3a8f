// The phases of the portable forward loops. The state stays in device memory, so any size works.
//
// Trip 0 takes in the initial state. Then each step has a phase for the cell, and another for the
// projection if there is one.
#include "loops/forward.h"
#include "loops/phases.h"

struct Arrays {
    device const uchar* resets;
    device Slots* slots;
    device float* y;
    device float* h_n;
    device float* c_n;
    device float* vectors;
    device float* every_c;
    // Where a step reads `slots`, `c_n` and `vectors`. Only in a pure kernel is that elsewhere.
    device const Slots* old_slots;
    device const float* old_c;
    device const float* old_vectors;
};

// The planes of `slots`, as this launch writes them.
inline Planes written_planes(constant Params& p) {
    static_assert(!ONE_STEP || C_STATES <= 1, "`saved_c_index` counts the tokens of all steps");
    const int parts = ONE_STEP ? p.n.T : 1;
    return Planes{p.saved.c / parts, p.saved.h / parts, p.saved.unprojected / parts};
}

// In `vectors`: the h that enters a step, and the cell's output on its way to the projection.
// Steps take two copies of h in turn, since other threads still read one while the next is written.
inline uint h_at(Sizes n, uint row, uint step) { return (step % 2 * n.D * n.B + row) * n.padded_P; }

inline uint unprojected_at(Sizes n, uint row) {
    return 2 * n.D * n.B * n.padded_P + row * n.padded_H;
}

inline uint vectors_size(Sizes n) { return unprojected_at(n, n.projects * n.D * n.B); }

inline void take_initial_state(constant Params& p, Arrays a, Tile tile, device const float* h0,
                               device const float* c0, uint tid) {
    const Sizes n = p.n;
    for (uint b = tile.first_row; b < tile.first_row + tile.rows; b++) {
        const uint row = tile.d * n.B + b;
        for (uint j = tile.slice * MR_THREADS + tid; j < n.H + 3; j += tile.slices * MR_THREADS) {
            if (j < n.H) {
                const Sequence q = {b, tile.d, 0, 0, 0, 0, nullptr};
                State state;
                take_c(state, n, q, j, c0, p.c0);
                store_c(state, n, q, j, a.c_n + p.c_n);
            }
            // Vectors are read in whole quads, so zeros follow them.
            if (j < n.padded_P) {
                a.vectors[h_at(n, row, 0) + j] = j < n.P ? or_zero(h0, p.h0, tile.d, b, j) : 0.0f;
                a.vectors[h_at(n, row, 1) + j] = 0.0f;
            }
            if (n.projects && j < n.padded_H) a.vectors[unprojected_at(n, row) + j] = 0.0f;
        }
    }
}

// Hands on element k of a step's new h. In the padding the `old` one stays.
inline void emit(constant Params& p, Arrays a, Sequence q, uint step, uint reset, uint k, float old,
                 float h) {
    const Sizes n = p.n;
    const uint t = time_of(n, q.d, step), row = state_row(n, q);
    const float next = t < q.length ? h : old;
    a.vectors[h_at(n, row, step + 1) + k] = next;
    for (uint pad = n.P; ONE_STEP && k == 0 && pad % 4 != 0; pad++) {
        a.vectors[h_at(n, row, step + 1) + pad] = 0.0f;
    }
    if (step == n.T - 1) a.h_n[p.h_n + row * n.P + k] = next;
    if (t >= q.stored_end) return;
    const uint at = written_row(n, q, t) * n.P + k;
    a.y[p.y + at] = t < q.length ? h : 0.0f;
    if (p.saved.h >= 0) ((device float*)a.slots)[written_planes(p).h + at] = reset ? 0.0f : old;
}

inline void emit_projected(constant Params& p, Arrays a, Sequence q, uint step, uint k, float h) {
    const Sizes n = p.n;
    if (k >= n.P) return;
    const uint reset = is_reset(q, p.bounds, a.resets, time_of(n, q.d, step));
    emit(p, a, q, step, reset, k, a.vectors[h_at(n, state_row(n, q), step) + k], h);
}

// What a unit reads for a step, apart from the product. So it can be loaded before that.
struct Inputs {
    Slots slots;
    State state;
    uint reset;
};

inline Inputs load_inputs(constant Params& p, Arrays a, Sequence q, uint step, uint j) {
    const Sizes n = p.n;
    const uint t = time_of(n, q.d, step), row = state_row(n, q);
    State state = zero_state();
    if (!n.projects) state.h = a.old_vectors[h_at(n, row, step) + j];
    load_c(state, n, q, j, a.old_c + p.c_n);
    const Slots slots = t < q.stored_end ? a.old_slots[slots_at(p, q, t, j)] : zero_slots();
    return Inputs{slots, state, is_reset(q, p.bounds, a.resets, t)};
}

inline void update_unit(constant Params& p, Arrays a, Sequence q, uint step, uint j, Inputs inputs,
                        Slots recurrent) {
    const Sizes n = p.n;
    const uint t = time_of(n, q.d, step), row = state_row(n, q);
    State state = inputs.state;
    if (inputs.reset) {
        state = zero_state();
        recurrent = zero_slots();
    }
    const State entering = state;
    const Slots gates = cell_forward(inputs.slots, recurrent, state);
    if (t < q.length) store_c(state, n, q, j, a.c_n + p.c_n);
    else if (ONE_STEP) store_c(inputs.state, n, q, j, a.c_n + p.c_n);
    emit_c(p, state, t < q.length, written_row(n, q, t), j, a.every_c);
    if (p.saved.h >= 0 && t < q.stored_end) {
        device float* saved = (device float*)a.slots;
        const uint unit = written_row(n, q, t) * n.H + j;
        a.slots[ONE_STEP ? slots_index(n, written_row(n, q, t), j) : slots_at(p, q, t, j)] = gates;
        save_c(entering, n, written_planes(p), unit, saved);
        if (n.projects) saved[p.saved.unprojected + unit] = state.h;
    }
    if (n.projects) {
        a.vectors[unprojected_at(n, row) + j] = state.h;
    } else {
        emit(p, a, q, step, inputs.reset, j, inputs.state.h, state.h);
    }
}

// A tile that has no row left at this step has no terms to sum.
inline Product product_of(Sizes n, Tile tile, Sequence q, Phase phase, device const float* vectors,
                          device const float4* packed) {
    const uint row = tile.d * n.B + tile.first_row;
    const uint rows = stored_rows(n, tile, q, time_of(n, tile.d, phase.steps_before));
    if (phase.projecting) {
        return Product{(device const float4*)(vectors + unprojected_at(n, row)), rows,
                       n.padded_H / 4, packed + packed_hr(n, tile.d), n.padded_P / 4,
                       rows == 0 ? 0 : ceil_div(n.H, 4), ceil_div(n.P, 4), W_WIDE, nullptr};
    }
    return Product{(device const float4*)(vectors + h_at(n, row, phase.steps_before)), rows,
                   n.padded_P / 4, packed + packed_hh(n, tile.d), n.padded_H * MR_SLOTS / 4,
                   rows == 0 ? 0 : ceil_div(n.P, 4), n.slot_quads, n.packed_type,
                   packed + packed_scales(n, tile.d)};
}
