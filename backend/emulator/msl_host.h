// The host's half of msl.h. It includes no system header, which keeps compiles short.

#define MSL_INLINE inline __attribute__((always_inline))
#define MSL_KERNEL static __attribute__((noinline))
#define MSL_COPY_BYTES __builtin_memcpy
#define MSL_LANEWISE(a, op, b) a.all = a.all op b.all
#define MSL_THREADGROUP(name, shape, ...)     \
    typedef __VA_ARGS__ name##_type_ shape;   \
    name##_type_& name = *(name##_type_*)emu_threadgroup(__COUNTER__, sizeof(name##_type_), #name)

template <class T> constexpr bool emu_is_writable(T*) { return true; }
template <class T> constexpr bool emu_is_writable(const T*) { return false; }

namespace metal {

namespace target {

template <class T, int N, int ALIGN> struct lanes {
    typedef T type __attribute__((vector_size(N * sizeof(T)), aligned(ALIGN)));
};

MSL_INLINE unsigned short to_half(float value) { return emu_to_half(value); }
MSL_INLINE float from_half(unsigned short bits) { return emu_from_half(bits); }
MSL_INLINE uint lane() { return emu_lane(); }
MSL_INLINE void group_barrier(int flags, Site site) { emu_group_barrier(flags, site); }
MSL_INLINE void simd_barrier(int flags, Site site) { emu_simd_barrier(flags, site); }

MSL_INLINE void require_same_in_all_lanes(unsigned long a, unsigned long b, Site site) {
    emu_require_same(a, b, site);
}

MSL_INLINE void add_matrix_product(float a0, float a1, float b0, float b1, float& c0, float& c1,
                                   Site site) {
    const Floats sum = emu_matrix_product(Floats{a0, a1, b0, b1}, c0, c1, site);
    c0 = sum[0];
    c1 = sum[1];
}

}  // namespace target

template <class T> MSL_INLINE T simd_shuffle(T value, uint lane, Site site = Site()) {
    static_assert(sizeof(T) <= sizeof(Floats), "too wide for a shuffle");
    Floats bits = {};
    __builtin_memcpy(&bits, &value, sizeof value);
    bits = emu_shuffle(bits, lane, site);
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}
template <class T> MSL_INLINE T simd_shuffle_xor(T value, uint mask, Site site = Site()) {
    return simd_shuffle(value, emu_lane() ^ mask, site);
}
template <class T> MSL_INLINE T simd_shuffle_down(T value, uint delta, Site site = Site()) {
    const uint lane = emu_lane();
    return simd_shuffle(value, lane + delta < 32 ? lane + delta : lane, site);
}
template <class T> MSL_INLINE T simd_shuffle_up(T value, uint delta, Site site = Site()) {
    const uint lane = emu_lane();
    return simd_shuffle(value, lane >= delta ? lane - delta : lane, site);
}

// Like the GPU's instructions, these two swallow a NaN.
MSL_INLINE float fmin(float a, float b) { return b < a || a != a ? b : a; }
MSL_INLINE float fmax(float a, float b) { return a < b || a != a ? b : a; }
MSL_INLINE float fabs(float x) { return __builtin_fabsf(x); }
MSL_INLINE float floor(float x) { return __builtin_floorf(x); }
MSL_INLINE float fma(float a, float b, float c) { return a * b + c; }  // fmaf may be a slow call

namespace precise {
MSL_INLINE float divide(float a, float b) { return a / b; }
MSL_INLINE float exp(float x) { return __builtin_expf(x); }
MSL_INLINE float exp2(float x) { return __builtin_exp2f(x); }
MSL_INLINE float log(float x) { return __builtin_logf(x); }
MSL_INLINE float sqrt(float x) { return __builtin_sqrtf(x); }
MSL_INLINE float tanh(float x) { return __builtin_tanhf(x); }
MSL_INLINE float sin(float x) { return __builtin_sinf(x); }
MSL_INLINE float cos(float x) { return __builtin_cosf(x); }
MSL_INLINE float atan(float x) { return __builtin_atanf(x); }
}

namespace fast {
using precise::divide;
using precise::exp;
using precise::exp2;
using precise::log;
}

}  // namespace metal

// Loops count their trips and call the runtime now and then, so that an endless one can be stopped.
#define for(...)                          \
    if (uint trips_ = 0) {} else          \
        for (__VA_ARGS__)                 \
            if (__builtin_expect(++trips_ % 1024 == 0, 0) && emu_long_loop()) {} else
#define while(...) while ((__VA_ARGS__) && !emu_long_loop())
