// The product of tiled.h on 8 x 8 SIMD-group matrices: a band is one tile of gemm.h, with MR_ROWS
// rows of the batch. The packed matrix is in float32.
#define MR_TILE_M MR_ROWS
#include "products/gemm.h"

enum { PARTIAL_QUADS = SHARED_QUADS };

inline Band first_band(Product) { return Band{0, MR_TILE_N / 4, 1}; }

// Fills `partial`, (MR_ROWS, quads), and waits until the whole group has.
inline void multiply_band(Product product, Band band, threadgroup float4* partial, uint tid) {
    const uint depth = 4 * product.depth;
    const Matrix vectors = dense_matrix((device const float*)product.vectors, 0, product.rows, depth,
                                        4 * product.vector_pitch);
    const Matrix weights = dense_matrix((device const float*)product.matrix, 0, depth,
                                        4 * product.width, 4 * product.matrix_pitch);
    Sums unused = zero_sums();  // the core leaves the whole tile in `partial` as well
    multiply_tile<OVER_COLUMNS, OVER_ROWS>(unused, vectors, weights, 0, 4 * band.first, 0, depth,
                                           partial, tid);
}

// Row r's result in one column of the band, as floats, or in one quad of it, as float4s.
template <typename Value>
inline Value band_result(Band, threadgroup const Value* partial, uint r, uint column) {
    const uint per_quad = sizeof(float4) / sizeof(Value);
    return partial[r * (MR_TILE_N / 4) * per_quad + column];
}
