// The product in a step of the resident time loops, where a group runs one row of the batch with up
// to MR_SIZE hidden units of 1 or 4 slots, MR_LANES threads to a unit, and no projection.
//
// PARTS neighbouring threads share a quad of the packed matrix's columns. Each keeps its first
// MR_KEPT words of weights in registers for the whole launch, and reads any others at every step.
// A word has 4 weights in float32, and 8 or 16 in the narrow types that MR_NARROW is for.
#include "loops/blocks.h"
#include "loops/stack.h"

enum { OWN_BANDS = MR_SIZE * MR_SLOTS / MR_LANES / 16 };

// Were float32 weights kept as bits too, NVIDIA's compiler would take a step's sums one by one.
#ifdef MR_NARROW
typedef uint4 Word;
#else
typedef float4 Word;

template <uint TYPE>
inline Block block_of(thread const float4* w) {
    return Block{w[0], w[1], w[2], w[3]};
}
#endif

template <uint PARTS>
struct Weights {
    Word kept[MR_KEPT];
    device const float4* own;
    uint bands;  // how many bands of four rows are not all padding

    // The matrix without its padding has 4 * depth rows, and `width` quads of columns.
    void find(device const float4* matrix, uint depth, uint width, uint tid) thread {
        own = matrix + tid;
        bands = tid / PARTS < width ? ceil_div(depth, PARTS) : 0;
    }

    void keep(uint type) thread {
        const uint last = OWN_BANDS * block_words(type) - 1;  // int8 may not fill the registers
#pragma unroll
        for (uint i = 0; i < MR_KEPT; i++) {
            kept[i] = ((device const Word*)own)[min(i, last) * MR_THREADS];
        }
    }

    // This thread's part of the sum at time t. In int8 it lacks the scales.
    template <uint TYPE>
    float4 times(threadgroup const float4* vector, uint t, uint tid) thread {
        const uint words = block_words(TYPE), kept_bands = min(MR_KEPT / words, uint(OWN_BANDS));
        float4 sum = float4(0.0f);
#pragma unroll
        for (uint i = 0; i < kept_bands; i++) {
            sum = add_block(sum, block_of<TYPE>(kept + words * i), vector[i * PARTS + tid % PARTS]);
        }
        if (kept_bands == OWN_BANDS) return sum;
        // Weights that outgrow the core's cache are read to and fro, so that each step starts with
        // those that are still in it.
        const bool backwards = MR_SIZE > 128 && t % 2 == 1;
#ifdef MR_NARROW  // as many bytes are under way as in float32
#pragma unroll 4
#else
#pragma unroll 2
#endif
        for (uint band = kept_bands; band < bands; band++) {
            const uint i = backwards ? bands - 1 + kept_bands - band : band;
            const Block block = load_block<TYPE>(own + words * i * MR_THREADS, MR_THREADS);
            sum = add_block(sum, block, vector[i * PARTS + tid % PARTS]);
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

inline Steps stored_steps(Sizes n, Turn turn, Sequence q, uint d) {
    const uint first = max(turn.first, d == 0 ? 0 : n.T - q.stored_end);
    const uint last = min(turn.last, d == 0 ? q.stored_end : n.T);
    return Steps{first, max(first, last) - first};
}
