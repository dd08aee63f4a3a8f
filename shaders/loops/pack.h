// Copies the recurrent weights to where a time loop reads them in whole, aligned quads.
//
// Each direction gets W_hh by slot, (S padded_H, padded_P), then W_hr, (padded_P, padded_H), both
// padded with zeros, and transposed for the forward pass. So in both passes a step multiplies a row
// vector by a packed matrix. A narrow W_hh can stay narrow; in int8 its scales follow it.
#include "common/layer.h"
#include "loops/blocks.h"

struct Packing {
    int weight_hh[2], weight_hr[2];
    uint parts;  // this many threads share each quad of columns, and take four rows each in turn
};

// In words of 16 bytes: the size of a direction's W_hh without any scales, and with them.
inline uint hh_words(Sizes n) {
    return (n.padded_H * n.padded_P / 16 << n.slot_bits) * block_words(n.packed_type);
}

inline uint scaled_hh_words(Sizes n) {
    return hh_words(n) + (n.packed_type == W_INT8 ? (n.padded_H << n.slot_bits) / 4 : 0);
}

// Where a direction's W_hh starts, the scales of its columns, and its W_hr.
inline uint packed_hh(Sizes n, uint d) {
    return d * (scaled_hh_words(n) + n.projects * (n.padded_H * n.padded_P / 4));
}

inline uint packed_scales(Sizes n, uint d) { return packed_hh(n, d) + hh_words(n); }
inline uint packed_hr(Sizes n, uint d) { return packed_hh(n, d) + scaled_hh_words(n); }

// The first word of a block. The parts are interleaved, so that neighbouring threads read
// neighbouring words, and the block's next word is `width * parts` further on.
inline uint block_at(uint type, uint band, uint quad_at, uint width, uint parts) {
    return (band / parts * block_words(type) * width + quad_at) * parts + band % parts;
}

// Copies one block of 4 x 4 of a matrix that is `width` quads wide once packed.
inline void pack_block(Matrix m, bool transpose, uint block, uint width, uint parts,
                       device float4* packed) {
    const uint quad_at = block % width, band = block / width;
    const uint row = 4 * (transpose ? quad_at : band), column = 4 * (transpose ? band : quad_at);
    const float4 a = load_quad(m, row, column), b = load_quad(m, row + 1, column);
    const float4 c = load_quad(m, row + 2, column), d = load_quad(m, row + 3, column);
    const uint pitch = width * parts, at = block_at(W_WIDE, band, quad_at, width, parts);
    packed[at] = transpose ? float4(a.x, b.x, c.x, d.x) : a;
    packed[at + pitch] = transpose ? float4(a.y, b.y, c.y, d.y) : b;
    packed[at + 2 * pitch] = transpose ? float4(a.z, b.z, c.z, d.z) : c;
    packed[at + 3 * pitch] = transpose ? float4(a.w, b.w, c.w, d.w) : d;
}

// The same for the forward pass, keeping a narrow matrix's bits.
inline void pack_narrow_block(Matrix m, uint block, uint width, uint parts, device float4* packed,
                              device float4* scales) {
    const uint quad_at = block % width, band = block / width, row = 4 * quad_at, column = 4 * band;
    const uint4 a = load_narrow_quad(m, row, column), b = load_narrow_quad(m, row + 1, column);
    const uint4 c = load_narrow_quad(m, row + 2, column), d = load_narrow_quad(m, row + 3, column);
    device uint4* words = (device uint4*)packed + block_at(m.type, band, quad_at, width, parts);
    for (uint i = 0; i < block_words(m.type); i++) {
        words[i * width * parts] = narrow_word(m.type, a, b, c, d, i);
    }
    if (m.type == W_INT8 && band == 0) {
        const float4 own = float4(row_scale(m, row), row_scale(m, row + 1), row_scale(m, row + 2),
                                  row_scale(m, row + 3));
        scales[quad_at] = own * float(INT8_HEADROOM);
    }
}

// One thread's block. `group` counts the groups that pack, which take the directions in turn.
inline void pack_weights(Sizes n, constant Packing& p, bool forward, uint group, uint tid,
                         device const float* hh0, device const float* hh1,
                         device const float* hr0, device const float* hr1, device float4* packed) {
    const uint d = group % n.D, block = group / n.D * MR_THREADS + tid;
    const uint hr_blocks = n.padded_H * n.padded_P / 16, hh_blocks = hr_blocks << n.slot_bits;
    if (block < hh_blocks) {
        // The forward pass gets the recurrent sum of gate g in slot g, split or not.
        device const float* hh = d == 0 ? hh0 : hh1;
        const Matrix m = forward ? forward_weight(n, hh, p.weight_hh[d], n.P)
                                 : by_slot(n, hh, p.weight_hh[d], n.P, true);
        const uint width = (forward ? n.padded_H << n.slot_bits : n.padded_P) / 4;
        device float4* out = packed + packed_hh(n, d);
        if (forward && n.packed_type != W_WIDE) {
            pack_narrow_block(m, block, width, p.parts, out, packed + packed_scales(n, d));
        } else {
            pack_block(m, forward, block, width, p.parts, out);
        }
    } else if (block < hh_blocks + n.projects * hr_blocks) {
        Matrix m = dense_matrix(d == 0 ? hr0 : hr1, p.weight_hr[d], n.P, n.H, n.H);
        if (forward) m.type = n.other_type;
        const uint width = (forward ? n.padded_P : n.padded_H) / 4;
        pack_block(m, forward, block - hh_blocks, width, p.parts, packed + packed_hr(n, d));
    }
}
