// The part of Metal's language and library that our shaders use, in plain C++. It follows a
// target's header (msl_cuda.h, or the emulator's msl_host.h), which supplies what differs.

namespace metal {

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned long ulong;
typedef signed char int8_t;
typedef uchar uint8_t;
typedef short int16_t;
typedef ushort uint16_t;
typedef int int32_t;
typedef uint uint32_t;
typedef long int64_t;
typedef ulong uint64_t;
typedef ulong size_t;

template <class To, class From> MSL_INLINE To as_type(From from) {
    static_assert(sizeof(To) == sizeof(From), "as_type needs types of one size");
    To to;
    MSL_COPY_BYTES(&to, &from, sizeof(To));
    return to;
}

// A storage type: its arithmetic is done in float.
struct half {
    ushort bits;
    half() = default;
    template <class T> MSL_INLINE half(T value) : bits(target::to_half(float(value))) {}
    MSL_INLINE operator float() const { return target::from_half(bits); }
    MSL_INLINE half& operator+=(float other) { return *this = float(*this) + other; }
};

// ---- Vectors, without swizzles. `all` lets a vector move as one access of its full alignment.

template <class T, int N, int ALIGN> struct components;

template <class T, int ALIGN> struct components<T, 2, ALIGN> {
    typedef typename target::lanes<T, 2, ALIGN>::type lanes;
    union { lanes all; struct { T x, y; }; };
    components() = default;
    MSL_INLINE components(T x, T y) { all = lanes{x, y}; }
    MSL_INLINE components(T value) { all = lanes{value, value}; }
};

template <class T, int ALIGN> struct components<T, 4, ALIGN> {
    typedef typename target::lanes<T, 4, ALIGN>::type lanes;
    union { lanes all; struct { T x, y, z, w; }; };
    components() = default;
    MSL_INLINE components(T x, T y, T z, T w) { all = lanes{x, y, z, w}; }
    MSL_INLINE components(T value) { all = lanes{value, value, value, value}; }
};

#define MSL_OPERATOR(op)                                                              \
    friend MSL_INLINE vec operator op(vec a, vec b) { MSL_LANEWISE(a, op, b); return a; } \
    MSL_INLINE vec& operator op##=(vec other) { return *this = *this op other; }

template <class T, int N> struct vec : components<T, N, N * sizeof(T)> {
    using components<T, N, N * sizeof(T)>::components;
    vec() = default;
    MSL_INLINE vec(const vec& other) { this->all = other.all; }
    template <class U> MSL_INLINE explicit vec(vec<U, N> other) {
        for (int i = 0; i < N; i++) (*this)[i] = T(other[i]);
    }
    MSL_INLINE vec& operator=(const vec& other) { this->all = other.all; return *this; }
    MSL_INLINE T& operator[](uint i) { return (&this->x)[i]; }
    MSL_INLINE T operator[](uint i) const { return (&this->x)[i]; }
    friend MSL_INLINE vec operator-(vec a) { return a * T(-1); }
    MSL_OPERATOR(+) MSL_OPERATOR(-) MSL_OPERATOR(*) MSL_OPERATOR(/)
    MSL_OPERATOR(&) MSL_OPERATOR(|) MSL_OPERATOR(^) MSL_OPERATOR(<<) MSL_OPERATOR(>>)
};

// Aligned as one element. Naming `Vector` as an argument brings its operators into reach.
template <class T, int N, class Vector = vec<T, N>>
struct packed_vec : components<T, N, sizeof(T)> {
    using components<T, N, sizeof(T)>::components;
    packed_vec() = default;
    MSL_INLINE packed_vec(Vector other) { MSL_COPY_BYTES(this, &other, sizeof other); }
    MSL_INLINE operator Vector() const {
        Vector result;
        for (int i = 0; i < N; i++) result[i] = (*this)[i];
        return result;
    }
    MSL_INLINE T& operator[](uint i) { return (&this->x)[i]; }
    MSL_INLINE T operator[](uint i) const { return (&this->x)[i]; }
};

typedef vec<float, 2> float2;
typedef vec<float, 4> float4;
typedef vec<int, 2> int2;
typedef vec<int, 4> int4;
typedef vec<uint, 2> uint2;
typedef vec<uint, 4> uint4;
typedef packed_vec<float, 2> packed_float2;
typedef packed_vec<float, 4> packed_float4;

// ---- Functions. As in Metal, the arguments of min, max and clamp must have one type.

template <class T> MSL_INLINE T min(T a, T b) { return b < a ? b : a; }
template <class T> MSL_INLINE T max(T a, T b) { return a < b ? b : a; }
template <class T> MSL_INLINE T abs(T a) { return a < T(0) ? T(-a) : a; }
template <> MSL_INLINE float min(float a, float b) { return fmin(a, b); }
template <> MSL_INLINE float max(float a, float b) { return fmax(a, b); }
template <> MSL_INLINE float abs(float a) { return fabs(a); }
template <class T> MSL_INLINE T clamp(T x, T low, T high) { return min(max(x, low), high); }
template <class T> MSL_INLINE T select(T no, T yes, bool which) { return which ? yes : no; }

template <int N> MSL_INLINE vec<float, N> fma(vec<float, N> a, vec<float, N> b, vec<float, N> c) {
    return a * b + c;
}
MSL_INLINE float dot(vec<float, 2> a, vec<float, 2> b) { return fma(a.y, b.y, a.x * b.x); }
MSL_INLINE float dot(vec<float, 4> a, vec<float, 4> b) {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, a.x * b.x)));
}

// metalcompute turns fast math on, so the plain names are the fast functions, with their habits.
namespace fast {
MSL_INLINE float tanh(float x) {
    const float t = exp(2.0f * x);  // overflows past x = 44.4, which gives NaN
    return (t - 1.0f) / (t + 1.0f);
}
using precise::sqrt;
}
using fast::divide;
using fast::exp;
using fast::exp2;
using fast::log;
using fast::sqrt;
using fast::tanh;
MSL_INLINE bool isnan(float) { return false; }
MSL_INLINE bool isinf(float) { return false; }
MSL_INLINE bool isfinite(float) { return true; }

// ---- Cooperation. All 32 lanes must take part in a SIMD function, which is stricter than Metal.

enum class mem_flags { mem_none = 0, mem_device = 1, mem_threadgroup = 2 };
constexpr mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }

MSL_INLINE void threadgroup_barrier(mem_flags flags, Site site = Site()) {
    target::group_barrier(int(flags), site);
}
MSL_INLINE void simdgroup_barrier(mem_flags flags, Site site = Site()) {
    target::simd_barrier(int(flags), site);
}

template <class T> MSL_INLINE T simd_sum(T value, Site site = Site()) {
#pragma unroll
    for (uint mask = 16; mask > 0; mask /= 2) value += simd_shuffle_xor(value, mask, site);
    return value;
}

// Lane l holds the two elements of row l / 4 that start at column l % 4 * 2.
template <class T, int COLUMNS, int ROWS = COLUMNS> struct simdgroup_matrix {
    static_assert(COLUMNS == 8 && ROWS == 8, "matrices are 8 x 8");
    T first, second;
};
typedef simdgroup_matrix<float, 8, 8> simdgroup_float8x8;

template <class T, int COLUMNS, int ROWS>
MSL_INLINE simdgroup_matrix<T, COLUMNS, ROWS> make_filled_simdgroup_matrix(T value) {
    return {value, value};
}

struct ulong2 {
    ulong x, y;
    MSL_INLINE ulong2(ulong x, ulong y) : x(x), y(y) {}
    MSL_INLINE ulong2(ulong both = 0) : x(both), y(both) {}
};

template <class T>
MSL_INLINE T* matrix_element(T* matrix, ulong stride, ulong2 origin, bool transpose, Site site) {
    matrix += origin.y * stride + origin.x;
    target::require_same_in_all_lanes(ulong(matrix), stride, site);
    const uint row = target::lane() / 4, column = target::lane() % 4 * 2;
    return matrix + (transpose ? column * stride + row : row * stride + column);
}

MSL_INLINE void simdgroup_load(simdgroup_float8x8& matrix, const float* from, ulong stride = 8,
                               ulong2 origin = 0, bool transpose = false, Site site = Site()) {
    from = matrix_element(from, stride, origin, transpose, site);
    matrix = {from[0], from[transpose ? stride : 1]};
}

MSL_INLINE void simdgroup_store(simdgroup_float8x8 matrix, float* to, ulong stride = 8,
                                ulong2 origin = 0, bool transpose = false, Site site = Site()) {
    to = matrix_element(to, stride, origin, transpose, site);
    to[0] = matrix.first;
    to[transpose ? stride : 1] = matrix.second;
}

MSL_INLINE void simdgroup_multiply_accumulate(simdgroup_float8x8& d, simdgroup_float8x8 a,
                                              simdgroup_float8x8 b, simdgroup_float8x8 c,
                                              Site site = Site()) {
    target::add_matrix_product(a.first, a.second, b.first, b.second, c.first, c.second, site);
    d = c;
}

}  // namespace metal

#define INFINITY (metal::as_type<float>(0x7f800000u))
#define NAN (metal::as_type<float>(0x7fc00000u))

// Address spaces mean nothing here. The lint checks them.
#define device
#define thread
#define threadgroup
#define constant const
#define kernel MSL_KERNEL
