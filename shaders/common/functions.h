// The functions of traced cells that Metal lacks, or that fast math would get wrong.
#include "common/activations.h"

// Comparisons give 1 or 0. Fast math may take `a < b` for `!(a >= b)`, which is wrong for a NaN.
inline bool are_numbers(float a, float b) { return !is_nan(a) && !is_nan(b); }

inline float is_less(float a, float b) { return are_numbers(a, b) && a < b ? 1.0f : 0.0f; }

inline float is_at_most(float a, float b) { return are_numbers(a, b) && a <= b ? 1.0f : 0.0f; }

inline float is_equal(float a, float b) { return are_numbers(a, b) && a == b ? 1.0f : 0.0f; }

// Each of these cancels near 0, where a series keeps the relative accuracy. The usual corrections
// for rounding would not survive fast math, which may reorder a sum.

inline float safe_expm1(float x) {
    const float tail = 1.0f / 24.0f + x * (1.0f / 120.0f + x * (1.0f / 720.0f));
    const float series = x + x * x * (0.5f + x * (1.0f / 6.0f + x * tail));
    return bounded_abs(x, 1.0f) < 0.25f ? series : precise::exp(x) - 1.0f;
}

inline float safe_log1p(float x) {
    const float s = precise::divide(x, 2.0f + x), s2 = s * s;  // log(1 + x) = 2 atanh(s)
    const float series = 2.0f * s * (1.0f + s2 * (1.0f / 3.0f + s2 * (0.2f + s2 * (1.0f / 7.0f))));
    return bounded_abs(x, 1.0f) < 0.25f ? series : precise::log(1.0f + x);
}

// Away from 0 this is formula 7.1.26 of Abramowitz and Stegun, which is off by at most 1.5e-7.
inline float safe_erf(float x) {
    const float a = bounded_abs(x, 5.0f), a2 = a * a, t = fast::divide(1.0f, 1.0f + 0.3275911f * a);
    const float series = 1.12837917f * a * (1.0f - a2 * (1.0f / 3.0f - a2 * (0.1f - a2 / 42.0f)));
    const float high = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
    const float rest = t * (0.254829592f + t * (-0.284496736f + t * high)) * fast::exp(-a2);
    const float y = a < 0.25f ? series : 1.0f - rest;
    return is_nan(x) ? x : is_negative(x) ? -y : y;
}
