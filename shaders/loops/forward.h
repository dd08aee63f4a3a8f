// What the forward time loops share.
#include "loops/state.h"
#include "loops/pack.h"
#include "loops/stack.h"

struct Params {
    LaunchRange range;
    Stack stack;
    Sizes n;
    uint slices;                 // the groups that share a step of one tile of rows
    Planes saved;                // negative in inference
    uint first_step, last_step;  // the window that `slots` holds
    Boundaries bounds;
    View3 h0, c0;
    uint y, h_n, c_n;
    int every_c;
};

// Turns a kernel's arguments into those of one layer. The layers' states lie one after another.
#define SELECT_LAYER(turn)                        \
    packed = OF_LAYER(turn, packed);              \
    slots = OF_LAYER(turn, slots);                \
    y = OF_LAYER(turn, y);                        \
    h0 += int(turn.layer) * p.h0.strides[0];      \
    c0 += int(turn.layer) * p.c0.strides[0];      \
    h_n += turn.layer * p.n.B * p.n.P;            \
    c_n += turn.layer * p.n.B * C_STATES * p.n.H

// The rows of slots that come before the window. The reverse direction's is at the other end.
inline uint rows_before_window(constant Params& p, Sequence q) {
    return p.n.D * tokens_before(p.n, q, q.d == 0 ? p.first_step : p.n.T - p.last_step);
}

// Only a pure kernel can give each step's c, so that the others lose no time by asking.
inline void emit_c(constant Params& p, State state, bool active, uint row, uint j,
                   device float* every_c) {
    if (!PURE || p.every_c < 0) return;
    for (uint m = 0; m < C_STATES; m++) {
        every_c[p.every_c + (row * C_STATES + m) * p.n.H + j] = active ? state.c[m] : 0.0f;
    }
}

// Where unit j's slots for time t are.
inline uint slots_at(constant Params& p, Sequence q, uint t, uint j) {
    return slots_index(p.n, step_row(p.n, q, t) - rows_before_window(p, q), j);
}
