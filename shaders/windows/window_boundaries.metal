// A window's own lengths, and its own resets if it is reversed. One thread takes a step of a row.
#include "common/launch.h"
#include "windows/window.h"

struct Params {
    uint first_group, size;
    Window window;
    View2 resets;  // its offset is negative if the window needs none of its own
};

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void window_boundaries(constant Params& p [[buffer(0)]],
                              device uint* stamps [[buffer(1)]],
                              device int* own_lengths [[buffer(2)]],    // (rows,)
                              device uchar* own_resets [[buffer(3)]],   // (steps, rows)
                              device const int* lengths [[buffer(4)]],  // (B,)
                              device const uchar* resets [[buffer(5)]], // (T, B)
                              uint tid [[thread_position_in_threadgroup]],
                              uint group [[threadgroup_position_in_grid]],
                              uint threads [[threads_per_threadgroup]]) {
    if (!begin_group(stamps, group, tid, threads)) return;
    const uint n = (p.first_group + group) * MR_THREADS + tid;
    if (n < p.size) {
        const Window w = p.window;
        const uint b = n % w.rows, step = w.first + n / w.rows, length = length_of(w, lengths, b);
        if (w.lengths >= 0 && n < w.rows) own_lengths[b] = int(length) - int(w.first);
        // The step is at time t = length - 1 - step, and a reset at t + 1 cuts just before it.
        if (p.resets.offset >= 0) {
            const bool is_inside = 0 < step && step < length;
            own_resets[n] = is_inside ? resets[address_of(p.resets, length - step, b)] : uchar(0);
        }
    }
    finish_group(stamps, group, tid);
}
