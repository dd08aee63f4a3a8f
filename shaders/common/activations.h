// Activations that are right under fast math, which metalcompute always turns on. There exp may
// not overflow, tanh is NaN past 44, and isnan may fold to false. So only exp of a bounded
// negative number is taken, and a NaN is recognised by its bits.

constant float LOG2_E = 1.44269504f;

inline bool is_nan(float x) { return (as_type<uint>(x) & 0x7fffffffu) > 0x7f800000u; }

// min(|x|, limit), on the bits so that infinity is safe. A NaN gives `limit`.
inline float bounded_abs(float x, float limit) {
    return as_type<float>(min(as_type<uint>(x) & 0x7fffffffu, as_type<uint>(limit)));
}

inline bool is_negative(float x) { return (as_type<uint>(x) & 0x80000000u) != 0; }

// A saturated gate is exactly 0 or 1. Anything less would let a huge input through to a gradient.
// Each choice is between values that are already computed, so that it compiles to no branch.
inline float safe_sigmoid(float x) {
    const float limit = 87.3f;  // exp(-limit) is about the smallest normal number
    const float a = bounded_abs(x, limit), e = fast::exp2(-LOG2_E * a);
    const float y = fast::divide(is_negative(x) ? e : 1.0f, 1.0f + e);
    const float saturated = is_nan(x) ? x : is_negative(x) ? 0.0f : 1.0f;
    return a < (is_negative(x) ? limit : 17.0f) ? y : saturated;  // past 17 it rounds to 1
}

inline float safe_tanh(float x) {
    const float limit = 9.0f;  // past it, tanh rounds to 1
    const float a = bounded_abs(x, limit), e = fast::exp2(-2.0f * LOG2_E * a), a2 = a * a;
    // 1 - e cancels near 0, where the series keeps the relative accuracy.
    const float series = a + a * a2 * (-1.0f / 3.0f + a2 * (2.0f / 15.0f));
    const float quotient = fast::divide(1.0f - e, 1.0f + e);
    const float y = a < 0.1f ? series : a < limit ? quotient : 1.0f;
    return is_nan(x) ? x : is_negative(x) ? -y : y;
}

inline float safe_relu(float x) { return is_negative(x) && !is_nan(x) ? 0.0f : x; }
