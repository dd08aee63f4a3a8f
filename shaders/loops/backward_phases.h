// The phases of the portable backward loops. The state's gradient stays in device memory, in the
// outputs that it ends in, so any size works.
//
// A step's first phase brings the gradient through W_hh from the step that was undone before it.
// A second takes it through the projection, if there is one. A last phase completes grad_h0.
#include "loops/backward.h"
#include "loops/phases.h"

struct Arrays {
    device const float* saved;
    device const uchar* resets;
    GradY grad_y;
    device const float* grad_h_n;
    device const float* grad_c_n;
    device float* grad_h0;
    device float* grad_c0;
    device float4* grads;
    device const float* grad_every_c;
    // Where a phase reads `grad_h0` and `grad_c0`. Only in a pure kernel is that elsewhere.
    device const float* old_grad_h;
    device const float* old_grad_c;
};

// In `grads`, after the slots' gradients: that of each step's projected h, (T, B, D, padded_P).
inline uint projected_at(Sizes n, uint row) {
    return n.tokens * n.D * 4 * n.slot_quads + row * n.padded_P;
}

// What an element reads in a phase, apart from the product. So it can be loaded before that.
struct Inputs {
    Slots gates;
    State entering;
    float grad_y;
    State grad;
    uint reset, later_reset;
};

inline uint elements_of(Sizes n, Phase phase) { return phase.projecting ? n.H : n.P; }

inline Inputs load_inputs(constant Params& p, Arrays a, Sequence q, Phase phase, uint j) {
    const Sizes n = p.n;
    const uint done = phase.steps_before, t = time_undone(n, q.d, done), row = state_row(n, q);
    Inputs in = {zero_slots(), zero_state(), 0.0f, zero_state(), 0, 0};
    if (!phase.projecting) {
        in.grad.h = done == 0 ? or_zero(a.grad_h_n, p.grad_h_n, q.d, q.b, j)
                              : a.old_grad_h[p.grad_h0 + row * n.P + j];
        if (t < q.length) in.grad_y = grad_y_at(n, a.grad_y, q, t, start_of(q, t), j);
        const uint later = time_undone(n, q.d, done - 1);
        if (done > 0) in.later_reset = is_reset(q, p.bounds, a.resets, later);
    }
    if (done < n.T && (phase.projecting || !n.projects)) {
        if (t < q.length) {
            in.gates = ((device const Slots*)a.saved)[slots_index(n, step_row(n, q, t), j)];
            in.entering = saved_state(n, p.saved, step_row(n, q, t) * n.H + j, a.saved);
        }
        if (done == 0) take_c(in.grad, n, q, j, a.grad_c_n, p.grad_c_n);
        else load_c(in.grad, n, q, j, a.old_grad_c + p.grad_c0);
        if (t < q.length) add_grad_c(p, in.grad, a.grad_every_c, q, t, j);
        in.reset = is_reset(q, p.bounds, a.resets, t);
    } else if (ONE_STEP) {
        load_c(in.grad, n, q, j, a.old_grad_c + p.grad_c0);
    }
    return in;
}

// Takes `dh`, the gradient of unit j's output, through the cell. Returns what reaches h directly.
inline float undo_unit(constant Params& p, Arrays a, Sequence q, uint t, uint j, Inputs in,
                       float dh) {
    const Sizes n = p.n;
    State grad = in.grad;
    grad.h = dh;
    Slots grad_slots = zero_slots();
    if (t < q.length) grad_slots = cell_backward(in.gates, in.entering, grad);
    if (in.reset) grad = zero_state();
    if (t < q.stored_end) {
        device Slots* grads = (device Slots*)a.grads + slots_index(n, written_row(n, q, t), 0);
        grads[j] = grad_slots;
        // The next phase reads the row in whole quads, so zeros follow it.
        for (uint pad = n.H; j == 0 && pad % UNITS_A_QUAD != 0; pad++) grads[pad] = zero_slots();
    }
    store_c(grad, n, q, j, a.grad_c0 + p.grad_c0);
    return grad.h;
}

// Completes the gradient of element k of a step's h with `recurrent`, and takes it on.
inline void undo_h(constant Params& p, Arrays a, Sequence q, uint done, uint k, Inputs in,
                   float recurrent) {
    const Sizes n = p.n;
    float dh = in.grad.h;
    if (done > 0 && time_undone(n, q.d, done - 1) < q.length && !in.later_reset) dh += recurrent;
    if (done < n.T) {
        const uint t = time_undone(n, q.d, done);
        const bool active = t < q.length;
        if (active) dh += in.grad_y;
        if (!n.projects) {
            dh = undo_unit(p, a, q, t, k, in, dh);
        } else if (t < q.stored_end) {
            device float* projected = (device float*)a.grads + projected_at(n, step_row(n, q, t));
            projected[k] = active ? dh : 0.0f;
            // The vector is read in whole quads, so zeros follow it.
            for (uint pad = n.P; k == 0 && pad % 4 != 0; pad++) projected[pad] = 0.0f;
            if (active) dh = 0.0f;
        }
    } else if (ONE_STEP) {
        store_c(in.grad, n, q, k, a.grad_c0 + p.grad_c0);
    }
    a.grad_h0[p.grad_h0 + state_row(n, q) * n.P + k] = dh;
}

// Takes on `sum`, element j of the phase's product.
inline void undo_element(constant Params& p, Arrays a, Sequence q, Phase phase, uint j, Inputs in,
                         float sum) {
    if (phase.projecting) {
        undo_unit(p, a, q, time_undone(p.n, q.d, phase.steps_before), j, in, sum);
    } else {
        undo_h(p, a, q, phase.steps_before, j, in, sum);
    }
}

// The first phase has no terms to sum, and nor has a tile with no row left at that step.
inline Product product_of(Sizes n, Tile tile, Sequence q, Phase phase, device const float4* grads,
                          device const float4* packed) {
    const uint done = phase.steps_before;
    const uint t = time_undone(n, tile.d, phase.projecting || done == 0 ? done : done - 1);
    const uint row = ((ONE_STEP ? 0 : tokens_before(n, q, t)) + tile.first_row) * n.D + tile.d;
    const uint rows = stored_rows(n, tile, q, t);
    if (phase.projecting) {
        return Product{grads + projected_at(n, row) / 4, rows, n.D * n.padded_P / 4,
                       packed + packed_hr(n, tile.d), n.padded_H / 4,
                       rows == 0 ? 0 : ceil_div(n.P, 4), ceil_div(n.H, 4)};
    }
    return Product{grads + row * n.slot_quads, rows, n.D * n.slot_quads,
                   packed + packed_hh(n, tile.d), n.padded_P / 4,
                   done == 0 || rows == 0 ? 0 : n.slot_quads, ceil_div(n.P, 4)};
}
