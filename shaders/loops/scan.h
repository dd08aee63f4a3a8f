// What the text of a traced cell builds on. backend/traced/metal.py writes that text. For each of
// the two structs `Forward` and `Backward`, it defines the sizes of a `Pass` (code.py there), and:
//
//   Multiplication multiplication(Pass, uint index)
//   void take_phase(Pass, uint phase, Row row)
//     All the work on a row before the products of the round `phase`, or after the last round.
//     Every thread of the group must call it, since it has barriers.
#include "common/functions.h"

// The memory that a step works in.
#ifdef MR_KEPT
#define MR_NEAR threadgroup
inline void wait_for_group() { threadgroup_barrier(mem_flags::mem_threadgroup); }
#else
#define MR_NEAR device
inline void wait_for_group() {
    threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);
}
#endif

// One row of the batch at one step. `lanes` neighbouring threads share its columns.
struct Row {
    bool is_active;  // false in the padding, and past the last row
    uint lane, lanes, tid;
    MR_NEAR const float* ends;   // 1 if the state that this step leaves is reset
    MR_NEAR const float* steps;  // what was computed for all steps before the loop
    MR_NEAR const float* saved;  // by the forward pass
    MR_NEAR const float* grad_y;
    device const float* fixed;   // what holds for the whole call
    device float* y;
    device float* to_save;       // for the backward pass
    device float* grads;         // of `steps` and of the products
    MR_NEAR const float* state;  // as it enters the step; in the backward pass, its gradient
    MR_NEAR float* next;         // as it leaves
    MR_NEAR float* work;         // what one stage leaves to another
    threadgroup float* partial;  // (4, MR_THREADS)
};

// work[out:] = (state or work)[left:] @ matrix.
struct Multiplication {
    uint round;
    bool from_state;
    uint left, out;             // in floats
    uint matrix, depth, width;  // in quads
};

struct Sum {
    float value = 0.0f;
    void take(float x) thread { value += x; }
};

struct Largest {
    float value = -3.40282347e38f;
    void take(float x) thread { value = is_nan(x) || is_less(value, x) != 0.0f ? x : value; }
};

// A reduction along a row takes three steps, and no SIMD-group function. Each thread shares its
// part. Eight threads collect those into `work`. Whoever needs the result finishes it from there.
enum { COLLECTORS = 8 };

template <typename Reduction>
inline float reduced(float4 a) {
    Reduction low = {a.x}, high = {a.z};
    low.take(a.y);
    high.take(a.w);
    low.take(high.value);
    return low.value;
}

inline void share(Row row, uint index, float part) {
    row.partial[index * MR_THREADS + row.tid] = part;
}

template <typename Reduction>
inline void collect(Row row, uint index, uint offset) {
    if (!row.is_active || row.lane >= COLLECTORS) return;
    threadgroup const float4* parts = (threadgroup const float4*)row.partial;
    parts += (index * MR_THREADS + row.tid - row.lane) / 4;
    Reduction own;
#pragma unroll 8
    for (uint i = 0; i < row.lanes / 4; i += COLLECTORS) {
        own.take(reduced<Reduction>(parts[i + row.lane]));
    }
    row.work[offset + row.lane] = own.value;
}

template <typename Reduction>
inline float collected(Row row, uint offset) {
    MR_NEAR const float4* parts = (MR_NEAR const float4*)(row.work + offset);
    Reduction all = {reduced<Reduction>(parts[0])};
    all.take(reduced<Reduction>(parts[1]));
    return all.value;
}
