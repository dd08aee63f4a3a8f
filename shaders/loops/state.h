// Where a hidden unit's slots and state lie, for the time loops.
#include "{CELL}"
#include "common/layer.h"

// The index of unit j's slots in a row of slots. Rows are padded to whole quads.
inline uint slots_index(Sizes n, uint row, uint j) {
    return row * (UNITS_A_QUAD * ceil_div(n.H, UNITS_A_QUAD)) + j;
}

// The states besides h are side by side in one (D, B, C_STATES * H) array. This is the m-th's.
inline uint c_index(Sizes n, Sequence q, uint m, uint j) {
    return (state_row(n, q) * C_STATES + m) * n.H + j;
}

// Reads them from the caller's array, which has any strides, and is zero if it was not given.
inline void take_c(thread State& state, Sizes n, Sequence q, uint j, device const float* c,
                   View3 view) {
    for (uint m = 0; m < C_STATES; m++) state.c[m] = or_zero(c, view, q.d, q.b, m * n.H + j);
}

inline void load_c(thread State& state, Sizes n, Sequence q, uint j, device const float* c) {
    for (uint m = 0; m < C_STATES; m++) state.c[m] = c[c_index(n, q, m, j)];
}

inline void store_c(State state, Sizes n, Sequence q, uint j, device float* c) {
    for (uint m = 0; m < C_STATES; m++) c[c_index(n, q, m, j)] = state.c[m];
}

// In `saved`. `unit` is an index into (T, B, D, H).
inline uint saved_c_index(Sizes n, Planes planes, uint m, uint unit) {
    return planes.c + m * n.tokens * n.D * n.H + unit;
}

inline void save_c(State state, Sizes n, Planes planes, uint unit, device float* saved) {
    for (uint m = 0; m < C_STATES; m++) saved[saved_c_index(n, planes, m, unit)] = state.c[m];
}

// The state that entered a step. The compiler drops the loads that the cell has no use for.
inline State saved_state(Sizes n, Planes planes, uint unit, device const float* saved) {
    State state = zero_state();
    if (!n.projects) state.h = saved[planes.h + unit];
    for (uint m = 0; m < C_STATES; m++) state.c[m] = saved[saved_c_index(n, planes, m, unit)];
    return state;
}
