// What the backward time loops share.
#include "loops/state.h"
#include "loops/pack.h"
#include "loops/stack.h"

struct Params {
    LaunchRange range;
    Stack stack;
    Sizes n;
    uint slices;  // the groups that share a step of one tile of rows
    Planes saved;
    Boundaries bounds;
    View3 grad_y, grad_h_n, grad_c_n;
    uint grad_h0, grad_c0;
    View3 grad_every_c;
};

// Turns a kernel's arguments into those of one layer. The layers' states lie one after another.
#define SELECT_LAYER(turn)                                \
    packed = OF_LAYER(turn, packed);                      \
    saved = OF_LAYER(turn, saved);                        \
    grad_y = OF_LAYER(turn, grad_y);                      \
    grads = OF_LAYER(turn, grads);                        \
    grad_h_n += int(turn.layer) * p.grad_h_n.strides[0];  \
    grad_c_n += int(turn.layer) * p.grad_c_n.strides[0];  \
    grad_h0 += turn.layer * p.n.B * p.n.P;                \
    grad_c0 += turn.layer * p.n.B * C_STATES * p.n.H

// The gradient of a layer's output.
struct GradY {
    device const float* data;
    View3 view;
};

// The top layer's has the caller's layout, and the others' are contiguous.
inline GradY grad_y_of(constant Params& p, Turn turn, device const float* data) {
    GradY grad_y = {data, p.grad_y};
    if (turn.layer < p.stack.top) grad_y.view = View3{0, {int(p.n.B * p.n.P), int(p.n.P), 1}};
    return grad_y;
}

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
inline float grad_y_at(Sizes n, GradY grad_y, Sequence q, uint t, uint start, uint k) {
    return or_zero(grad_y.data, grad_y.view, q.starts_end == 0 ? t : start, q.b, q.d * n.P + k);
}
