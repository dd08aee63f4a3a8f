// Copies a window out of a sequence, or copies or adds it back. One thread takes an element.
#include "common/launch.h"
#include "windows/window.h"

enum { COPY_OUT, COPY_BACK, ADD_BACK };

struct Params {
    uint first_group, size, F, how;
    Window window;
    int starts;  // the offset; negative unless the sequence is packed
    int own;     // the offset of the window's own array, which is contiguous (steps, rows, F)
    View3 sequence;
};

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void window_copy(constant Params& p [[buffer(0)]],
                        device uint* stamps [[buffer(1)]],
                        device float* destination [[buffer(2)]],
                        device const float* source [[buffer(3)]],
                        device const int* lengths [[buffer(4)]],  // (B,)
                        device const int* starts [[buffer(5)]],   // (T + 1,)
                        uint tid [[thread_position_in_threadgroup]],
                        uint group [[threadgroup_position_in_grid]],
                        uint threads [[threads_per_threadgroup]]) {
    if (!begin_group(stamps, group, tid, threads)) return;
    const uint n = (p.first_group + group) * MR_THREADS + tid;
    if (n < p.size) {
        const Window w = p.window;
        const uint row = n / p.F, b = row % w.rows, step = w.first + row / w.rows;
        const uint length = length_of(w, lengths, b);
        const uint t = w.reverse && step < length ? length - 1 - step : step;
        const bool is_packed = p.starts >= 0;
        if (!is_packed || step < length) {  // packed input stores no padding
            const int at = address_of(p.sequence, is_packed ? starts[p.starts + t] : t, b, n % p.F);
            if (p.how == COPY_OUT) destination[p.own + n] = source[at];
            if (p.how == COPY_BACK) destination[at] = source[p.own + n];
            if (p.how == ADD_BACK) destination[at] += source[p.own + n];
        } else if (p.how == COPY_OUT) {
            destination[p.own + n] = 0.0f;
        }
    }
    finish_group(stamps, group, tid);
}
