// A block is four rows of one quad of a packed matrix's columns. It takes four words of 16 bytes
// in float32, two in a 16-bit type, and one in int8. This is how pack.h writes a narrow block, and
// how the time loops read any.
#include "common/weight_types.h"

inline uint block_words(uint type) { return type == W_WIDE ? 4 : type == W_INT8 ? 1 : 2; }

// In int8 a block holds each whole number plus 128, and gives it times 2^-24. So its sums cannot
// overflow before they are scaled, even for a huge input. The packed scales make up for that.
enum { INT8_HEADROOM = 1 << 24 };

// Word i of the block whose columns have the bits a, b, c and d.
inline uint4 narrow_word(uint type, uint4 a, uint4 b, uint4 c, uint4 d, uint i) {
    if (type == W_INT8) {
        return (a | b << uint4(8) | c << uint4(16) | d << uint4(24)) ^ uint4(0x80808080u);
    }
    const uint4 left = a | b << uint4(16), right = c | d << uint4(16);
    if (i == 0) return uint4(left.x, right.x, left.y, right.y);
    return uint4(left.z, right.z, left.w, right.w);
}

// Each byte goes into the digits of a power of two, where its last bit is worth 2^-24. That power
// and the 128 are then taken off. It is quicker than converting an integer.
inline float4 row_of_bytes(uint bytes) {
    const uint high = bytes >> 16;
    const uint4 digits = uint4(bytes & 0xffu, bytes & 0xff00u, high & 0xffu, high & 0xff00u);
    const uint4 powers = uint4(0x3f000000u, 0x3b000000u, 0x3f000000u, 0x3b000000u);
    const uint4 middles = uint4(0x80u, 0x8000u, 0x80u, 0x8000u);
    return as_type<float4>(powers | digits) - as_type<float4>(powers | middles);
}

inline float4 row_of_halves(uint type, uint left, uint right) {
    return float4(half_value(type, left), half_value(type, left >> 16), half_value(type, right),
                  half_value(type, right >> 16));
}

struct Block {
    float4 a, b, c, d;  // its rows
};

template <uint TYPE>
inline Block block_of(thread const uint4* w) {
    if (TYPE == W_WIDE) {
        return Block{as_type<float4>(w[0]), as_type<float4>(w[1]), as_type<float4>(w[2]),
                     as_type<float4>(w[3])};
    }
    if (TYPE == W_INT8) {
        return Block{row_of_bytes(w[0].x), row_of_bytes(w[0].y), row_of_bytes(w[0].z),
                     row_of_bytes(w[0].w)};
    }
    return Block{row_of_halves(TYPE, w[0].x, w[0].y), row_of_halves(TYPE, w[0].z, w[0].w),
                 row_of_halves(TYPE, w[1].x, w[1].y), row_of_halves(TYPE, w[1].z, w[1].w)};
}

// A block's words lie `pitch` apart.
template <uint TYPE>
inline void load_words(thread uint4* words, device const float4* first, uint pitch) {
#pragma unroll
    for (uint i = 0; i < block_words(TYPE); i++) words[i] = ((device const uint4*)first)[i * pitch];
}

template <uint TYPE>
inline Block load_block(device const float4* first, uint pitch) {
    uint4 words[4];
    load_words<TYPE>(words, first, pitch);
    return block_of<TYPE>(words);
}

inline float4 add_block(float4 sum, Block w, float4 v) {
    return sum + w.a * v.x + w.b * v.y + w.c * v.z + w.d * v.w;
}
