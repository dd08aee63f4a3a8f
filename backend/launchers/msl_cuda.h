// NVIDIA's half of msl.h. NVRTC runs with -default-device, so functions need no __device__.

typedef unsigned int uint;

#define MSL_INLINE __forceinline__
#define MSL_KERNEL static __forceinline__
#define MSL_COPY_BYTES memcpy
#define MSL_LANEWISE(a, op, b) \
    _Pragma("unroll") for (int i = 0; i < N; i++) a.all.lane[i] = a.all.lane[i] op b.all.lane[i]
#define MSL_THREADGROUP(name, shape, ...) __shared__ __align__(16) __VA_ARGS__ name shape

namespace metal {

struct Site {};  // only the emulator reports where a call was

// The driver reports failed launches itself, so what launch.h writes to the stamps is dropped.
struct DroppedStamps {
    uint unused;
    MSL_INLINE uint& operator[](uint) { return unused; }
};

// Shuffles a value one word at a time.
template <class T, class Shuffle> MSL_INLINE T by_words(T value, Shuffle shuffle) {
    uint words[(sizeof(T) + 3) / 4];
    memcpy(words, &value, sizeof value);
#pragma unroll
    for (uint& word : words) word = shuffle(word);
    memcpy(&value, words, sizeof value);
    return value;
}
template <class T> MSL_INLINE T simd_shuffle(T value, uint lane, Site = Site()) {
    return by_words(value, [=](uint word) { return __shfl_sync(~0u, word, lane); });
}
template <class T> MSL_INLINE T simd_shuffle_xor(T value, uint mask, Site = Site()) {
    return by_words(value, [=](uint word) { return __shfl_xor_sync(~0u, word, mask); });
}
template <class T> MSL_INLINE T simd_shuffle_down(T value, uint delta, Site = Site()) {
    return by_words(value, [=](uint word) { return __shfl_down_sync(~0u, word, delta); });
}
template <class T> MSL_INLINE T simd_shuffle_up(T value, uint delta, Site = Site()) {
    return by_words(value, [=](uint word) { return __shfl_up_sync(~0u, word, delta); });
}

namespace target {

template <class T, int N, int ALIGN> struct lanes {
    struct alignas(ALIGN) type { T lane[N]; };
};

MSL_INLINE unsigned short to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
MSL_INLINE float from_half(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

MSL_INLINE uint lane() { return threadIdx.x % 32; }
MSL_INLINE void group_barrier(int, Site) { __syncthreads(); }
MSL_INLINE void simd_barrier(int, Site) { __syncwarp(); }
MSL_INLINE void require_same_in_all_lanes(unsigned long, unsigned long, Site) {}

// By shuffles, in true float32: the tensor cores would round to TF32. This is for checking a
// kernel's logic, and its speed says nothing of Apple's matrix instructions.
MSL_INLINE void add_matrix_product(float a0, float a1, float b0, float b1, float& c0, float& c1,
                                   Site) {
#pragma unroll
    for (uint k = 0; k < 8; k++) {
        const float a = simd_shuffle(k % 2 ? a1 : a0, lane() / 4 * 4 + k / 2);
        c0 += a * simd_shuffle(b0, k * 4 + lane() % 4);
        c1 += a * simd_shuffle(b1, k * 4 + lane() % 4);
    }
}

}  // namespace target

MSL_INLINE float fmin(float a, float b) { return fminf(a, b); }
MSL_INLINE float fmax(float a, float b) { return fmaxf(a, b); }
MSL_INLINE float fabs(float x) { return fabsf(x); }
MSL_INLINE float floor(float x) { return floorf(x); }
MSL_INLINE float fma(float a, float b, float c) { return fmaf(a, b, c); }

namespace precise {
MSL_INLINE float divide(float a, float b) { return a / b; }
MSL_INLINE float exp(float x) { return expf(x); }
MSL_INLINE float exp2(float x) { return exp2f(x); }
MSL_INLINE float log(float x) { return logf(x); }
MSL_INLINE float sqrt(float x) { return sqrtf(x); }
MSL_INLINE float tanh(float x) { return tanhf(x); }
MSL_INLINE float sin(float x) { return sinf(x); }
MSL_INLINE float cos(float x) { return cosf(x); }
MSL_INLINE float atan(float x) { return atanf(x); }
}

// The hardware's approximations. They meet Metal's bounds for fast math, and flush subnormals as
// Metal may.
namespace fast {
MSL_INLINE float divide(float a, float b) {
    asm("div.approx.ftz.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
MSL_INLINE float exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
MSL_INLINE float exp(float x) { return exp2(x * 1.44269504f); }
MSL_INLINE float log(float x) { return __logf(x); }
}

}  // namespace metal
