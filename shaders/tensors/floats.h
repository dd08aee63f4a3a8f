// Arithmetic in float32. Fast math promises nothing about NaN, infinity, subnormal numbers or the
// direction of rounding, so conversions and comparisons work on the bits.
#include "common/activations.h"
#include "tensors/elements.h"
#include "tensors/operations.h"

typedef float Number;

inline uint magnitude_bits(float x) { return as_type<uint>(x) & 0x7fffffffu; }

inline float from_float16(uint bits) {
    const uint sign = (bits & 0x8000u) << 16, magnitude = bits & 0x7fffu;
    const uint subnormal = as_type<uint>(float(magnitude) * (1.0f / 16777216.0f));
    const uint rebias = magnitude >= 0x7c00u ? 0x70000000u : 0x38000000u;
    return as_type<float>(sign | (magnitude < 0x400u ? subnormal : (magnitude << 13) + rebias));
}

// Rounds to nearest, ties to even.
inline uint to_float16(float x) {
    const uint sign = as_type<uint>(x) >> 16 & 0x8000u, magnitude = magnitude_bits(x);
    if (is_nan(x)) return sign | 0x7c00u | max(magnitude >> 13 & 0x3ffu, 1u);
    if (magnitude >= 0x47800000u) return sign | 0x7c00u;  // 2^16
    if (magnitude < 0x33000000u) return sign;             // 2^-25
    const bool normal = magnitude >= 0x38800000u;         // 2^-14
    const uint digits = normal ? magnitude - 0x38000000u : (magnitude & 0x7fffffu) | 0x800000u;
    const uint shift = normal ? 13u : 126u - (magnitude >> 23);
    return sign | (digits + (1u << (shift - 1)) - 1 + (digits >> shift & 1u)) >> shift;
}

inline Number decode(ulong bits, uint type) {
    if (type == T_FLOAT32) return as_type<float>(uint(bits));
    if (type == T_FLOAT16) return from_float16(uint(bits));
    return float(integer_value(bits, type));
}

inline ulong encode(Number x, uint type) {
    if (type == T_FLOAT32) return as_type<uint>(x);
    if (type == T_FLOAT16) return to_float16(x);
    if (type == T_BOOL) return magnitude_bits(x) != 0;
    return magnitude_bits(x) < 0x5f000000u ? ulong(long(x)) : ulong(1) << 63;  // 2^63
}

// An integer that orders as the float does, with both zeros equal.
inline int order_key(float x) {
    return is_negative(x) ? -int(magnitude_bits(x)) : int(magnitude_bits(x));
}

inline float not_a_number() { return as_type<float>(0x7fc00000u); }

inline bool is_probability(float p) { return order_key(p) >= 0 && order_key(p) <= 0x3f800000; }

// As in torch, a logarithm is at least -100, so that a saturated sigmoid gives a finite loss.
inline float clamped_log(float x) {
    return magnitude_bits(x) < 0x00800000u ? -100.0f : precise::log(x);
}

inline float cross_entropy(float p, float target) {
    if (!is_probability(p)) return not_a_number();
    return -target * clamped_log(p) - (1.0f - target) * clamped_log(1.0f - p);
}

inline float cross_entropy_backward(float p, float target, float count) {
    if (!is_probability(p)) return not_a_number();
    return (p - target) / (max(p * (1.0f - p), 1e-12f) * count);
}

inline Number apply(uint operation, Number a, Number b, Number c) {
    switch (operation) {
        case OP_COPY: return a;
        case OP_ADD: return a + b;
        case OP_SUBTRACT: return a - b;
        case OP_MULTIPLY: return a * b;
        case OP_DIVIDE: return precise::divide(a, b);
        case OP_SIGMOID: return safe_sigmoid(a);
        case OP_TANH: return safe_tanh(a);
        case OP_SIGMOID_BACKWARD: return a * (b * (1.0f - b));
        case OP_TANH_BACKWARD: return a * (1.0f - b * b);
        case OP_CROSS_ENTROPY: return cross_entropy(a, b);
        case OP_CROSS_ENTROPY_BACKWARD: return cross_entropy_backward(a, b, c);
        default:
            if (is_nan(a) || is_nan(b)) return float(operation == OP_NOT_EQUAL);
            return float(compare(operation, order_key(a), order_key(b)));
    }
}
