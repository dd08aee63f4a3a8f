// What the forward time loops share.
#include "loops/state.h"
#include "loops/pack.h"

struct Params {
    LaunchRange range;
    Sizes n;
    uint slices;                 // the groups that share a step of one tile of rows
    Planes saved;                // negative in inference
    uint first_step, last_step;  // the window that `slots` holds
    Boundaries bounds;
    View3 h0, c0;
    uint y, h_n, c_n;
};

// Where unit j's slots for time t are. The reverse direction's window is at the other end.
inline uint slots_at(constant Params& p, Sequence q, uint t, uint j) {
    const uint origin = q.d == 0 ? p.first_step : p.n.T - p.last_step;
    return slots_index(p.n, step_row(p.n, q, t - origin), j);
}
