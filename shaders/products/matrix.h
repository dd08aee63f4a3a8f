// A matrix in device memory, read four columns (a quad) at a time. Past its edges it is zero.
#include "common/layout.h"
#include "common/weight_types.h"

// MLX hides a view's offset in its address, which may then be no multiple of 16 bytes.
#ifdef MR_PURE
typedef packed_float4 StoredQuad;
#else
typedef float4 StoredQuad;
#endif

// Row r is line (r / inner, r % inner) of a view with three axes. So a (T, B, I) input of any
// strides is a matrix, and so are torch's weights with each unit's gates brought together.
struct Matrix {
    device const float* data;
    View3 view;
    uint rows, columns, inner;
    // The view lacks some values of r % inner, which are rows of zeros: `gap_size` of them from
    // `gap` on, and all from `lines` on.
    uint gap, gap_size, lines;
    bool masked;
    device const int* lengths;  // if masked, rows with r / inner >= lengths[r % inner] are zero
    uint type;                  // a `WeightType`. The view counts elements of that type
    uint scales;                // in int8, where the scales start, in floats
};

inline Matrix strided_matrix(device const float* data, View3 view, uint outer, uint inner,
                             uint columns) {
    const uint rows = outer * inner;
    return Matrix{data, view, rows, columns, inner, 0, 0, inner, false, nullptr, W_WIDE, 0};
}

inline Matrix dense_matrix(device const float* data, uint offset, uint rows, uint columns,
                           uint pitch) {
    return strided_matrix(data, View3{int(offset), {int(pitch), 0, 1}}, rows, 1, columns);
}

inline bool has_row(Matrix m, uint r) {
    const uint line = r % m.inner;
    if (r >= m.rows || line - m.gap < m.gap_size || line >= m.lines) return false;
    return !m.masked || int(r / m.inner) < m.lengths[line];
}

inline bool has_aligned_rows(Matrix m) {
    const int misaligned = (m.view.offset | m.view.strides[0] | m.view.strides[1]) & 3;
    return m.view.strides[2] == 1 && misaligned == 0;
}

// Whether all quads up to that row and column can be read by `load_plain_quad`.
inline bool is_plain(Matrix m, uint rows, uint columns) {
    const bool inside = m.type == W_WIDE && rows <= m.rows && columns <= m.columns;
    return inside && has_aligned_rows(m) && m.gap_size == 0 && m.lines == m.inner && !m.masked;
}

inline float4 load_plain_quad(Matrix m, uint r, uint column) {
    const int at = address_of(m.view, r / m.inner, r % m.inner, 0) + int(column);
    return *(device const StoredQuad*)(m.data + at);
}

inline int element_address(Matrix m, uint r, uint column) {
    const uint line = r % m.inner;
    return address_of(m.view, r / m.inner, line < m.gap ? line : line - m.gap_size, column);
}

// The bits of a quad of a narrow matrix, whose columns are always adjacent.
inline uint4 load_narrow_quad(Matrix m, uint r, uint column) {
    const uint columns = has_row(m, r) ? m.columns : 0;
    const int at = element_address(m, r, column);
#ifndef MR_PURE  // see `StoredQuad`
    if (has_aligned_rows(m) && column + 4 <= columns) return narrow_quad_bits(m.data, m.type, at);
#endif
    return uint4(column < columns ? narrow_bits(m.data, m.type, at) : 0u,
                 column + 1 < columns ? narrow_bits(m.data, m.type, at + 1) : 0u,
                 column + 2 < columns ? narrow_bits(m.data, m.type, at + 2) : 0u,
                 column + 3 < columns ? narrow_bits(m.data, m.type, at + 3) : 0u);
}

// Only for int8, and then for a matrix from `by_slot` with no split gates.
inline float row_scale(Matrix m, uint r) {
    const uint stored_row = r % m.inner * (m.rows / m.inner) + r / m.inner;
    return m.type == W_INT8 && has_row(m, r) ? m.data[m.scales + stored_row] : 0.0f;
}

inline float4 load_quad(Matrix m, uint r, uint column) {
    if (m.type != W_WIDE) {
        return narrow_values(m.type, load_narrow_quad(m, r, column), row_scale(m, r));
    }
    const uint columns = has_row(m, r) ? m.columns : 0;
    const int at = element_address(m, r, column), stride = m.view.strides[2];
    if (has_aligned_rows(m) && column + 4 <= columns) {
        return *(device const StoredQuad*)(m.data + at);
    }
    return float4(column < columns ? m.data[at] : 0.0f,
                  column + 1 < columns ? m.data[at + stride] : 0.0f,
                  column + 2 < columns ? m.data[at + 2 * stride] : 0.0f,
                  column + 3 < columns ? m.data[at + 3 * stride] : 0.0f);
}

// Writes a quad to data[at], or as much of it as the `room` left in its row takes.
inline void store_quad(device float* data, uint at, uint room, float4 values) {
    if (at % 4 == 0 && room >= 4) {
        *(device float4*)(data + at) = values;
    } else {
        data[at] = values.x;
        if (room > 1) data[at + 1] = values.y;
        if (room > 2) data[at + 2] = values.z;
        if (room > 3) data[at + 3] = values.w;
    }
}

inline uint ceil_div(uint a, uint b) { return (a + b - 1) / b; }
