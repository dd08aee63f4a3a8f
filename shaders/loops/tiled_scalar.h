// The portable product of tiled.h, with no SIMD-group function. Each thread sums one quad of a band's
// columns over a part of the depth, and the parts meet in threadgroup memory.
#include "loops/blocks.h"

enum { PARTIAL_QUADS = MR_ROWS * MR_THREADS };

inline Band first_band(Product product) {
    const uint even = ceil_div(product.width, ceil_div(product.width, MR_THREADS));
    const uint quads = ceil_div(even, QUADS_A_UNIT) * QUADS_A_UNIT;  // no unit lies in two bands
    return Band{0, quads, min(MR_THREADS / quads, product.depth)};
}

// Adds quad k of the depth to each row's sums for a quad of columns.
template <uint TYPE, uint ROWS>
inline void add_trip(thread float4* sums, Product product, uint quad_at, uint k) {
    const uint pitch = product.matrix_pitch, at = block_words(TYPE) * k * pitch + quad_at;
    const Block block = load_block<TYPE>(product.matrix + at, pitch);
#pragma unroll
    for (uint r = 0; r < ROWS; r++) {
        const uint row = min(r, product.rows - 1);
        sums[r] = add_block(sums[r], block, product.vectors[row * product.vector_pitch + k]);
    }
}

// The same for one part of the depth.
template <uint TYPE, uint ROWS>
inline void add_part(thread float4* sums, Product product, uint quad_at, uint part, uint parts) {
    // With the trips counted beforehand, the compiler can start several trips' loads at once.
    const uint trips = ceil_div(product.depth - part, parts);
    if (TYPE != W_WIDE && ROWS == 1) {
        // One row mostly waits for its loads, so narrow weights gain only if more are under way.
#pragma unroll 4
        for (uint trip = 0; trip < trips; trip++) {
            add_trip<TYPE, ROWS>(sums, product, quad_at, trip * parts + part);
        }
        return;
    }
#if MR_ROWS > 4  // two trips would take so many registers that only one group fits a core
#pragma unroll 1
#else
#pragma unroll 2
#endif
    for (uint trip = 0; trip < trips; trip++) {
        add_trip<TYPE, ROWS>(sums, product, quad_at, trip * parts + part);
    }
}

// Fills `partial`, (ROWS, parts, quads), and waits until the whole group has.
template <uint ROWS = MR_ROWS>
inline void multiply_band(Product product, Band band, threadgroup float4* partial, uint tid) {
    const uint quad_at = band.first + tid % band.quads, part = tid / band.quads, parts = band.parts;
    if (quad_at < product.width && part < parts) {
        float4 sums[ROWS];
#pragma unroll
        for (uint r = 0; r < ROWS; r++) sums[r] = float4(0.0f);
        switch (product.type) {
            case W_WIDE: add_part<W_WIDE, ROWS>(sums, product, quad_at, part, parts); break;
            case W_FLOAT16: add_part<W_FLOAT16, ROWS>(sums, product, quad_at, part, parts); break;
            case W_BFLOAT16: add_part<W_BFLOAT16, ROWS>(sums, product, quad_at, part, parts); break;
            default:
                add_part<W_INT8, ROWS>(sums, product, quad_at, part, parts);
#pragma unroll
                for (uint r = 0; r < ROWS; r++) sums[r] *= product.scales[quad_at];
        }
#pragma unroll
        for (uint r = 0; r < ROWS; r++) partial[r * MR_THREADS + tid] = sums[r];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
}

// Row r's result in one column of the band, as floats, or in one quad of it, as float4s.
template <typename Value>
inline Value band_result(Band band, threadgroup const Value* partial, uint r, uint column) {
    const uint per_quad = sizeof(float4) / sizeof(Value);
    Value sum = Value(0.0f);
#pragma unroll 8
    for (uint part = 0; part < band.parts; part++) {
        sum += partial[(r * MR_THREADS + part * band.quads) * per_quad + column];
    }
    return sum;
}
