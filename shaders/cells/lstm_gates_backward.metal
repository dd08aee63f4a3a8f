// The gradient of lstm_gates. A thread takes one hidden unit of one row.
#include "common/launch.h"
#include "common/layout.h"
#include "{CELL}"

struct Params {
    uint N, H;
    uint has_grad_h, has_grad_c;
    View2 z, c_prev, grad_h, grad_c, grad_z, grad_c_prev;
};

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void lstm_gates_backward(constant Params& p [[buffer(0)]],
                                device uint* stamps [[buffer(1)]],
                                device const float* z [[buffer(2)]],       // (N, 4H)
                                device const float* c_prev [[buffer(3)]],  // (N, H)
                                device const float* grad_h [[buffer(4)]],  // (N, H)
                                device const float* grad_c [[buffer(5)]],  // (N, H)
                                device float* grad_z [[buffer(6)]],        // (N, 4H)
                                device float* grad_c_prev [[buffer(7)]],   // (N, H)
                                uint tid [[thread_position_in_threadgroup]],
                                uint group [[threadgroup_position_in_grid]],
                                uint threads [[threads_per_threadgroup]]) {
    if (!begin_group(stamps, group, tid, threads)) return;
    const uint unit = group * MR_THREADS + tid, n = unit / p.H, j = unit % p.H;
    if (n < p.N) {
        float4 a;
        for (uint gate = 0; gate < 4; gate++) a[gate] = z[address_of(p.z, n, gate * p.H + j)];
        const State entering = {0.0f, {c_prev[address_of(p.c_prev, n, j)]}};
        State state = entering;
        const float4 gates = cell_forward(a, float4(0.0f), state);

        State grad = {p.has_grad_h ? grad_h[address_of(p.grad_h, n, j)] : 0.0f,
                      {p.has_grad_c ? grad_c[address_of(p.grad_c, n, j)] : 0.0f}};
        const float4 da = cell_backward(gates, entering, grad);
        for (uint gate = 0; gate < 4; gate++) grad_z[address_of(p.grad_z, n, gate * p.H + j)] = da[gate];
        grad_c_prev[address_of(p.grad_c_prev, n, j)] = grad.c[0];
    }
    finish_group(stamps, group, tid);
}
