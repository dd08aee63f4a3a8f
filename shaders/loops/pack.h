// Copies the recurrent weights to where a time loop reads them in whole, aligned quads.
//
// Each direction gets W_hh by slot, (S padded_H, padded_P), then W_hr, (padded_P, padded_H), both
// padded with zeros, and transposed for the forward pass. So in both passes a step multiplies a row
// vector by a packed matrix.
#include "common/layer.h"

struct Packing {
    int weight_hh[2], weight_hr[2];
    uint parts;  // this many threads share each quad of columns, and take four rows each in turn
};

// In quads: where a direction's W_hh starts, and its W_hr.
inline uint packed_hh(Sizes n, uint d) {
    return d * ((1u << n.slot_bits) + n.projects) * (n.padded_H * n.padded_P / 4);
}

inline uint packed_hr(Sizes n, uint d) {
    return packed_hh(n, d) + (n.padded_H * n.padded_P / 4 << n.slot_bits);
}

// Copies one block of 4 x 4 of a matrix that is `width` quads wide once packed.
inline void pack_block(Matrix m, bool transpose, uint block, uint width, uint parts,
                       device float4* packed) {
    const uint quad_at = block % width, band = block / width;
    const uint row = 4 * (transpose ? quad_at : band), column = 4 * (transpose ? band : quad_at);
    const float4 a = load_quad(m, row, column), b = load_quad(m, row + 1, column);
    const float4 c = load_quad(m, row + 2, column), d = load_quad(m, row + 3, column);
    // The parts are interleaved, so that neighbouring threads read neighbouring quads.
    const uint pitch = width * parts;
    const uint at = band / parts * 4 * pitch + quad_at * parts + band % parts;
    packed[at] = transpose ? float4(a.x, b.x, c.x, d.x) : a;
    packed[at + pitch] = transpose ? float4(a.y, b.y, c.y, d.y) : b;
    packed[at + 2 * pitch] = transpose ? float4(a.z, b.z, c.z, d.z) : c;
    packed[at + 3 * pitch] = transpose ? float4(a.w, b.w, c.w, d.w) : d;
}

// One thread's block. `group` counts the groups that pack, which take the directions in turn.
inline void pack_weights(Sizes n, constant Packing& p, bool forward, uint group, uint tid,
                         device const float* hh0, device const float* hh1,
                         device const float* hr0, device const float* hr1, device float4* packed) {
    const uint d = group % n.D, block = group / n.D * MR_THREADS + tid;
    const uint hr_blocks = n.padded_H * n.padded_P / 16, hh_blocks = hr_blocks << n.slot_bits;
    if (block < hh_blocks) {
        // The forward pass gets the recurrent sum of gate g in slot g, split or not.
        const Matrix m = by_slot(n, d == 0 ? hh0 : hh1, p.weight_hh[d], n.P, !forward);
        const uint width = (forward ? n.padded_H << n.slot_bits : n.padded_P) / 4;
        pack_block(m, forward, block, width, p.parts, packed + packed_hh(n, d));
    } else if (block < hh_blocks + n.projects * hr_blocks) {
        const Matrix m = dense_matrix(d == 0 ? hr0 : hr1, p.weight_hr[d], n.P, n.H, n.H);
        const uint width = (forward ? n.padded_P : n.padded_H) / 4;
        pack_block(m, forward, block - hh_blocks, width, p.parts, packed + packed_hr(n, d));
    }
}
