// The product in a step of the resident time loops, where a group runs one row of the batch with up
// to MR_SIZE hidden units of 1 or 4 slots, MR_LANES threads to a unit, and no projection.
//
// PARTS neighbouring threads share a quad of the packed matrix's columns. Each keeps its first
// MR_KEPT quads of weights in registers for the whole launch, and reads any others at every step.

enum { OWN_BANDS = MR_SIZE * MR_SLOTS / MR_LANES / 16, KEPT_BANDS = MR_KEPT / 4 };

template <uint PARTS>
struct Weights {
    float4 kept[MR_KEPT];
    device const float4* own;
    uint bands;  // how many bands of four rows are not all padding

    // The matrix without its padding has 4 * depth rows, and `width` quads of columns.
    void load(device const float4* matrix, uint depth, uint width, uint tid) thread {
        own = matrix + tid;
        bands = tid / PARTS < width ? ceil_div(depth, PARTS) : 0;
#pragma unroll
        for (uint i = 0; i < MR_KEPT; i++) kept[i] = own[i * MR_THREADS];
    }

    // This thread's part of the sum at time t.
    float4 times(threadgroup const float4* vector, uint t, uint tid) thread {
        float4 sum = float4(0.0f);
#pragma unroll
        for (uint i = 0; i < KEPT_BANDS; i++) {
            const float4 v = vector[i * PARTS + tid % PARTS];
            sum = sum + kept[4 * i] * v.x + kept[4 * i + 1] * v.y;
            sum = sum + kept[4 * i + 2] * v.z + kept[4 * i + 3] * v.w;
        }
        if (uint(KEPT_BANDS) == OWN_BANDS) return sum;
        // Weights that outgrow the core's cache are read to and fro, so that each step starts with
        // those that are still in it.
        const bool backwards = MR_SIZE > 128 && t % 2 == 1;
#pragma unroll 2
        for (uint band = KEPT_BANDS; band < bands; band++) {
            const uint i = backwards ? bands - 1 + KEPT_BANDS - band : band;
            const float4 v = vector[i * PARTS + tid % PARTS];
            device const float4* w = own + 4 * i * MR_THREADS;
            sum = sum + w[0] * v.x + w[MR_THREADS] * v.y;
            sum = sum + w[2 * MR_THREADS] * v.z + w[3 * MR_THREADS] * v.w;
        }
        return sum;
    }
};

// The sum over the threads of one unit.
inline float unit_sum(float value) {
#pragma unroll
    for (ushort lane = 1; lane < MR_LANES; lane *= 2) value += simd_shuffle_xor(value, lane);
    return value;
}

// The threads of four units each hold a part of all four's sums. Returns that of unit j: at each
// exchange a thread keeps the half that has its own unit, and sends the other.
inline float own_sum(float4 part, uint j) {
    const bool upper = (j & 2) != 0, odd = (j & 1) != 0;
    const ushort pair = 2 * MR_LANES, unit = MR_LANES;
    const float a = (upper ? part.z : part.x) + simd_shuffle_xor(upper ? part.x : part.z, pair);
    const float b = (upper ? part.w : part.y) + simd_shuffle_xor(upper ? part.y : part.w, pair);
    return unit_sum((odd ? b : a) + simd_shuffle_xor(odd ? a : b, unit));
}

// The steps of a launch at which a sequence is stored, counted in the direction `d`.
struct Steps {
    uint first, count;
};

inline Steps stored_steps(Sizes n, LaunchRange range, Sequence q, uint d) {
    const uint first = max(range.first, d == 0 ? 0 : n.T - q.stored_end);
    const uint last = min(range.last, d == 0 ? q.stored_end : n.T);
    return Steps{first, max(first, last) - first};
}
