// One group's tile of a matrix product: MR_TILE_M x MR_TILE_N, summed MR_DEPTH terms at a time.
// While a pair of panels is multiplied out of threadgroup memory, the next is on its way to
// registers. MR_CORE names the header that does the arithmetic.
#include "products/matrix.h"

// A panel is (MR_DEPTH, its tile size). The padding spreads transposed stores over the banks.
enum {
    PITCH_A = MR_TILE_M + 4,
    PITCH_B = MR_TILE_N + 4,
    PANELS = MR_DEPTH * (PITCH_A + PITCH_B),
    SHARED_QUADS = 2 * PANELS / 4,
};

// Threads stand MR_ACROSS to a row. Each owns blocks of 4 x 4 results, spread evenly over the tile
// so that neighbours read neighbouring quads of a panel. They fill two rows at a time, column by
// column: then any four in turn read just two quads of each panel, which can be broadcast.
enum {
    DOWN = MR_THREADS / MR_ACROSS,
    OWN_ROWS = MR_TILE_M / DOWN,
    OWN_QUADS = MR_TILE_N / 4 / MR_ACROSS,
    SUMS = OWN_ROWS * OWN_QUADS,
};

struct Sums {
    float4 quads[SUMS];
};

// Where in the tile a thread's quad i lies.
inline uint row_of_sum(uint i, uint tid) {
    const uint row = i / OWN_QUADS, down = tid / (2 * MR_ACROSS) * 2 + tid % 2;
    return (row / 4 * DOWN + down) * 4 + row % 4;
}

inline uint column_of_sum(uint i, uint tid) {
    return (i % OWN_QUADS * MR_ACROSS + tid / 2 % MR_ACROSS) * 4;
}

inline Sums zero_sums() {
    Sums sums;
#pragma unroll
    for (uint i = 0; i < SUMS; i++) sums.quads[i] = float4(0.0f);
    return sums;
}

#include "products/gemm_{CORE}.h"

// Which of an operand's axes the product sums over.
enum Summed { OVER_ROWS, OVER_COLUMNS };

// A thread's share of a panel, between device and threadgroup memory: a quad of every STEPth row.
template <uint SIZE, Summed SUMMED>
struct Share {
    enum {
        ROWS = SUMMED == OVER_ROWS ? MR_DEPTH : SIZE,
        ROW_QUADS = (SUMMED == OVER_ROWS ? SIZE : MR_DEPTH) / 4,
        STEP = MR_THREADS / ROW_QUADS,
        COUNT = ROWS / STEP,
    };
    float4 quads[COUNT];

    void fetch(Matrix m, uint origin, uint k, uint tid) thread {
        const uint top = SUMMED == OVER_ROWS ? k : origin, left = SUMMED == OVER_ROWS ? origin : k;
        const uint row = top + tid / ROW_QUADS, column = left + tid % ROW_QUADS * 4;
        // One test for the whole panel spares most panels a test for each quad.
        if (is_plain(m, top + ROWS, left + 4 * ROW_QUADS)) {
#pragma unroll
            for (uint i = 0; i < COUNT; i++) quads[i] = load_plain_quad(m, row + i * STEP, column);
        } else {
#pragma unroll
            for (uint i = 0; i < COUNT; i++) quads[i] = load_quad(m, row + i * STEP, column);
        }
    }

    void stash(threadgroup float* panel, uint pitch, uint tid) thread {
        const uint row = tid / ROW_QUADS, column = tid % ROW_QUADS * 4;
        threadgroup float* own =
            panel + (SUMMED == OVER_ROWS ? row * pitch + column : column * pitch + row);
#pragma unroll
        for (uint i = 0; i < COUNT; i++) {
            if (SUMMED == OVER_ROWS) {
                *(threadgroup float4*)(own + i * STEP * pitch) = quads[i];
            } else {
                own[i * STEP] = quads[i].x;
                own[i * STEP + pitch] = quads[i].y;
                own[i * STEP + 2 * pitch] = quads[i].z;
                own[i * STEP + 3 * pitch] = quads[i].w;
            }
        }
    }
};

// Adds the terms `first` to `last` of the tile at (m0, n0) to `sums`. `last` is the operands' edge
// or a multiple of MR_DEPTH past `first`. A barrier must come between two calls.
template <Summed A, Summed B>
inline void multiply_tile(thread Sums& sums, Matrix a, Matrix b, uint m0, uint n0, uint first,
                          uint last, threadgroup float4* shared, uint tid) {
    Share<MR_TILE_M, A> next_a;
    Share<MR_TILE_N, B> next_b;
    next_a.fetch(a, m0, first, tid);
    next_b.fetch(b, n0, first, tid);
    Running running = resume(sums);
    for (uint k = first, side = 0; k < last; k += MR_DEPTH, side ^= 1) {
        threadgroup float* panel_a = (threadgroup float*)shared + side * PANELS;
        threadgroup float* panel_b = panel_a + MR_DEPTH * PITCH_A;
        next_a.stash(panel_a, PITCH_A, tid);
        next_b.stash(panel_b, PITCH_B, tid);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        next_a.fetch(a, m0, k + MR_DEPTH, tid);
        next_b.fetch(b, n0, k + MR_DEPTH, tid);
        multiply_panels(running, panel_a, panel_b, tid);
    }
    finish(sums, running, shared, tid);
}
