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
};

// The time of the step that is undone after `done` others.
inline uint time_undone(Sizes n, uint d, uint done) { return time_of(n, 1 - d, done); }
