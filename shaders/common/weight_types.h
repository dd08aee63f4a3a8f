// The types that weights can have, as in backend/weight_types.py. A type is a run-time value. All
// threads of a launch take the same branches on it, so one variant can serve every type.

enum WeightType { W_WIDE, W_FLOAT16, W_BFLOAT16, W_INT8 };

// The bits of element i of a narrow array.
inline uint narrow_bits(device const float* data, uint type, int i) {
    if (type == W_INT8) return ((device const uchar*)data)[i];
    return ((device const ushort*)data)[i];
}

// Those of four elements, from an i that is a multiple of four.
inline uint4 narrow_quad_bits(device const float* data, uint type, int i) {
    if (type == W_INT8) {
        const uint all = ((device const uint*)data)[i / 4];
        return uint4(all & 0xffu, all >> 8 & 0xffu, all >> 16 & 0xffu, all >> 24);
    }
    const uint2 pairs = ((device const uint2*)data)[i / 4];
    return uint4(pairs.x & 0xffffu, pairs.x >> 16, pairs.y & 0xffffu, pairs.y >> 16);
}

// The number in the low 16 bits.
inline float half_value(uint type, uint bits) {
    return type == W_FLOAT16 ? float(as_type<half>(ushort(bits))) : as_type<float>(bits << 16);
}

// Element i of a bias, which is never in int8.
inline float bias_value(device const float* data, uint type, int i) {
    return type == W_WIDE ? data[i] : half_value(type, ((device const ushort*)data)[i]);
}

// `scale` counts only in int8.
inline float4 narrow_values(uint type, uint4 bits, float scale) {
    if (type == W_INT8) return (float4(bits ^ uint4(0x80u)) - float4(128.0f)) * scale;
    return float4(half_value(type, bits.x), half_value(type, bits.y), half_value(type, bits.z),
                  half_value(type, bits.w));
}
