// What the time loops of a traced cell share: their arguments, and how a row begins and ends.
#include "common/launch.h"
#include "loops/scan.h"
#include "{CELL}"

typedef MR_PASS Pass;

enum { QUADS_A_UNIT = 1 };  // a band of a product may end at any quad
#include "loops/tiled.h"

struct Params {
    LaunchRange range;  // of steps; or if spread, of phases and rounds in turn
    uint T, B;
    uint runs_back, is_spread;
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
    const uint lanes = MR_THREADS / p.rows, own = group * p.rows + tid / lanes;
    const uint b = min(own, p.B - 1);
    const uint length = p.lengths < 0 ? p.T : clamp(a.lengths[p.lengths + b], 0, int(p.T));
    return Lane{group, tid, b, tid % lanes, lanes, own < p.B, length};
}

inline uint time_at(constant Params& p, uint step) { return p.runs_back ? p.T - 1 - step : step; }

// Where in `work` the step at time t finds its state.
inline uint state_at(uint t) { return t % 2 * Pass::STATE_PITCH; }

// What the loop reads of one row at one time.
struct Inputs {
    MR_NEAR const float* ends;
    MR_NEAR const float* steps;
    MR_NEAR const float* saved;
    MR_NEAR const float* grad_y;
};

inline Row row_at(constant Params& p, Buffers a, Lane own, uint t, Inputs in, MR_NEAR float* work) {
    const uint token = t * p.B + own.b;
    return Row{own.has_row && t < own.length, own.lane, own.lanes, own.tid,
               in.ends, in.steps, in.saved, in.grad_y, a.fixed + address_of(p.fixed, t, own.b, 0),
               a.result + token * Y_WIDTH, a.saved + address_of(p.saved, t, own.b, 0),
               a.result + token * GRADS_WIDTH, work + state_at(t),
               work + state_at(t + 1), work, (threadgroup float*)a.partial};
}

// Both copies of the state take the initial one, since a short row may join at any step.
inline void begin_row(constant Params& p, Buffers a, Lane own, MR_NEAR float* work) {
    for (uint j = own.lane; own.has_row && j < Pass::WORK; j += own.lanes) {
        const uint k = j % Pass::STATE_PITCH;
        const bool is_state = j < 2 * Pass::STATE_PITCH && k < Pass::STATE;
        work[j] = is_state ? a.initial[address_of(p.initial, 0, own.b, k)] : 0.0f;
    }
    wait_for_group();
}

inline void finish_row(constant Params& p, Buffers a, Lane own, MR_NEAR float* work) {
    const uint width = Pass::STATE + Pass::TOTALS;
    const uint state = state_at(p.runs_back ? 1 : own.length);
    for (uint j = own.lane; own.has_row && j < width; j += own.lanes) {
        const uint at = j < Pass::STATE ? state + j : 2 * Pass::STATE_PITCH + j - Pass::STATE;
        a.final_state[own.b * width + j] = work[at];
    }
}

inline void zero_row(Row row, device float* first, uint width) {
    for (uint j = row.lane; j < width; j += row.lanes) first[j] = 0.0f;
}

inline void finish_step(Lane own, Row row) {
    take_phase(Pass(), Pass::ROUNDS, row);
    if (!own.has_row || row.is_active) return;
    if (Pass::IS_BACKWARD) {
        zero_row(row, row.grads, GRADS_WIDTH);
    } else {
        zero_row(row, row.y, Y_WIDTH);
        zero_row(row, row.to_save, SAVED_WIDTH);
    }
}
