// The product in a phase that is spread over the GPU. Groups cannot wait for each other, so a
// launch takes one phase. It is short, so what counts is to have many loads under way at once.
//
// A group's threads stand MR_DOWN by MR_ACROSS over its tile, PARTS deep. Each sums one quad of
// columns for MR_ROWS rows over its part of the depth, and the parts meet in threadgroup memory.
// MR_LANES neighbouring threads take neighbouring parts, as pack.h lays the weights out.
#include "loops/pack.h"
#include "loops/phases.h"

#define MR_IN_SERIES  // for launchers that can send one trip after another in bulk

enum {
    TILE_ROWS = MR_DOWN * MR_ROWS,
    PARTS = MR_THREADS / (MR_DOWN * MR_ACROSS),
    RESULTS = TILE_ROWS * MR_ACROSS,  // in quads
};

struct Position {
    uint down, across, part;
};

inline Position position_of(uint tid) {
    const uint rest = tid / MR_LANES;
    return Position{rest / MR_ACROSS % MR_DOWN, rest % MR_ACROSS,
                 rest / (MR_ACROSS * MR_DOWN) * MR_LANES + tid % MR_LANES};
}

// One thread's share of a quad of the depth.
struct Operands {
    uint4 weights[4];  // the words of a block
    float4 vectors[MR_ROWS];
};

// Past the edges a thread takes the last row or column again. Nobody reads those results.
inline uint own_quad(Tile tile, Product product, Position own) {
    return min(tile.slice * MR_ACROSS + own.across, product.width - 1);
}

template <uint TYPE>
inline Operands load_operands(Tile tile, Product product, Position own, uint k) {
    Operands operands;
    const uint at = block_at(TYPE, k, own_quad(tile, product, own), product.matrix_pitch, MR_LANES);
    load_words<TYPE>(operands.weights, product.matrix + at, product.matrix_pitch * MR_LANES);
#pragma unroll
    for (uint r = 0; r < MR_ROWS; r++) {
        const uint row = min(r * MR_DOWN + own.down, product.rows - 1);
        operands.vectors[r] = product.vectors[row * product.vector_pitch + k];
    }
    return operands;
}

// Adds a thread's part of the depth to its sums. Operands are loaded MR_AHEAD trips early.
template <uint TYPE>
inline void add_part(thread float4* sums, Tile tile, Product product, Position own) {
    Operands loaded[MR_AHEAD];
#pragma unroll
    for (uint i = 0; i < MR_AHEAD; i++) {
        const uint k = own.part + i * PARTS;
        if (k < product.depth) loaded[i] = load_operands<TYPE>(tile, product, own, k);
    }
#pragma unroll 1
    for (uint k = own.part; k < product.depth;) {
#pragma unroll
        for (uint i = 0; i < MR_AHEAD; i++) {
            if (k >= product.depth) break;
            const Block block = block_of<TYPE>(loaded[i].weights);
#pragma unroll
            for (uint r = 0; r < MR_ROWS; r++) {
                sums[r] = add_block(sums[r], block, loaded[i].vectors[r]);
            }
            const uint later = k + MR_AHEAD * PARTS;
            if (later < product.depth) loaded[i] = load_operands<TYPE>(tile, product, own, later);
            k += PARTS;
        }
    }
}

// A part's results are rotated, so that neighbouring threads write to different banks.
inline uint partial_at(uint part, uint result) {
    return part * RESULTS + (result + part % MR_LANES * (8 / MR_LANES)) % RESULTS;
}

// Fills `partial`, and waits until the whole group has.
inline void multiply_tile(Tile tile, Product product, threadgroup float4* partial, uint tid) {
    const Position own = position_of(tid);
    float4 sums[MR_ROWS];
#pragma unroll
    for (uint r = 0; r < MR_ROWS; r++) sums[r] = float4(0.0f);
    switch (product.type) {
        case W_WIDE: add_part<W_WIDE>(sums, tile, product, own); break;
        case W_FLOAT16: add_part<W_FLOAT16>(sums, tile, product, own); break;
        case W_BFLOAT16: add_part<W_BFLOAT16>(sums, tile, product, own); break;
        default: {
            const float4 scales = product.scales[own_quad(tile, product, own)];
            add_part<W_INT8>(sums, tile, product, own);
#pragma unroll
            for (uint r = 0; r < MR_ROWS; r++) sums[r] *= scales;
        }
    }
#pragma unroll
    for (uint r = 0; r < MR_ROWS; r++) {
        partial[partial_at(own.part, (r * MR_DOWN + own.down) * MR_ACROSS + own.across)] = sums[r];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
}

// One of the tile's results, which are (TILE_ROWS, MR_ACROSS) float4s or four times as many floats.
template <typename Value>
inline Value tile_result(threadgroup const Value* partial, uint index) {
    const uint per_quad = sizeof(float4) / sizeof(Value);
    Value halves[2] = {Value(0.0f), Value(0.0f)};
#pragma unroll
    for (uint part = 0; part < PARTS; part++) {
        const uint quad_at = partial_at(part, index / per_quad);
        halves[part % 2] += partial[quad_at * per_quad + index % per_quad];
    }
    return halves[0] + halves[1];
}
