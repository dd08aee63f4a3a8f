// One LSTM cell update, for custom cells. A thread takes one hidden unit of one row.
#include "common/launch.h"
#include "common/layout.h"
#include "{CELL}"

struct Params {
    uint N, H;
    View2 z, c_prev, h, c;
};

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void lstm_gates(constant Params& p [[buffer(0)]],
                       device uint* stamps [[buffer(1)]],
                       device const float* z [[buffer(2)]],       // (N, 4H), before activation
                       device const float* c_prev [[buffer(3)]],  // (N, H)
                       device float* h [[buffer(4)]],             // (N, H)
                       device float* c [[buffer(5)]],             // (N, H)
                       uint tid [[thread_position_in_threadgroup]],
                       uint group [[threadgroup_position_in_grid]],
                       uint threads [[threads_per_threadgroup]]) {
    if (!begin_group(stamps, group, tid, threads)) return;
    const uint unit = group * MR_THREADS + tid, n = unit / p.H, j = unit % p.H;
    if (n < p.N) {
        float4 a;
        for (uint gate = 0; gate < 4; gate++) a[gate] = z[address_of(p.z, n, gate * p.H + j)];
        State state = {0.0f, {c_prev[address_of(p.c_prev, n, j)]}};
        cell_forward(a, float4(0.0f), state);
        h[address_of(p.h, n, j)] = state.h;
        c[address_of(p.c, n, j)] = state.c[0];
    }
    finish_group(stamps, group, tid);
}
