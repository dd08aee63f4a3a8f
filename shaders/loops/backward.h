// What the backward time loops share.
#include "loops/state.h"
#include "loops/pack.h"

struct Params {
    LaunchRange range;
    Sizes n;
    uint slices;  // the groups that share a step of one tile of rows
    Planes saved;
    Boundaries bounds;
    View3 grad_y, grad_h_n, grad_c_n;
    uint grad_h0, grad_c0;
    View3 grad_every_c;
};

// The time of the step that is undone after `done` others.
inline uint time_undone(Sizes n, uint d, uint done) { return time_of(n, 1 - d, done); }

// Adds what reaches unit j's c at time t from the caller. See `emit_c` in forward.h.
inline void add_grad_c(constant Params& p, thread State& grad, device const float* grad_every_c,
                       Sequence q, uint t, uint j) {
    for (uint m = 0; PURE && m < C_STATES; m++) {
        const uint column = (q.d * C_STATES + m) * p.n.H + j;
        grad.c[m] += or_zero(grad_every_c, p.grad_every_c, t, q.b, column);
    }
}

// Element k of the gradient of a step's output. A packed array has one stride for its first two axes.
inline float grad_y_at(constant Params& p, device const float* grad_y, Sequence q, uint t,
                       uint start, uint k) {
    return or_zero(grad_y, p.grad_y, q.starts_end == 0 ? t : start, q.b, q.d * p.n.P + k);
}
