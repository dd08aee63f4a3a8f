// Declarations of the part of MSL 2.3's library that a compute kernel needs. It is an allow-list:
// add a name only after finding it in the specification. Plain overloads, not templates, are used
// wherever that decides whether a call is ambiguous.
#include "language.h"

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define FLT_MAX 3.402823466e38f
#define INT_MAX 2147483647
#define UINT_MAX 4294967295u

namespace metal {

template <class T, int N> using vec = __vec<T, N>;

#define __EACH(M, T) M(T) M(T##2) M(T##3) M(T##4)
#define __MATH(T)                                                                     \
  T exp(T); T exp2(T); T log(T); T log2(T); T sqrt(T); T rsqrt(T); T tanh(T);         \
  T sin(T); T cos(T); T atan(T);                                                      \
  T fabs(T); T abs(T); T floor(T); T ceil(T); T trunc(T); T rint(T); T round(T);      \
  T pow(T, T); T fmod(T, T); T divide(T, T); T copysign(T, T); T fma(T, T, T);        \
  T fmin(T, T); T fmax(T, T); T min(T, T); T max(T, T); T clamp(T, T, T);
__EACH(__MATH, float) __EACH(__MATH, half)
namespace fast { __EACH(__MATH, float) }
namespace precise { __EACH(__MATH, float) }

#define __INTEGER(T) \
  T abs(T); T min(T, T); T max(T, T); T clamp(T, T, T); T clz(T); T popcount(T); T mulhi(T, T);
__INTEGER(char) __INTEGER(uchar) __INTEGER(short) __INTEGER(ushort) __INTEGER(long) __INTEGER(ulong)
__EACH(__INTEGER, int) __EACH(__INTEGER, uint)

float dot(float2, float2); float dot(float3, float3); float dot(float4, float4);

#define __TESTS(T, B) B isnan(T); B isinf(T); B isfinite(T); B signbit(T);
__TESTS(float, bool) __TESTS(half, bool) __TESTS(float2, bool2) __TESTS(float4, bool4)

#define __SELECT(T) \
  T select(T, T, bool); T##2 select(T##2, T##2, bool2); T##4 select(T##4, T##4, bool4);
__SELECT(float) __SELECT(half) __SELECT(int) __SELECT(uint)

enum class mem_flags { mem_none = 0, mem_device = 1, mem_threadgroup = 2 };
mem_flags operator|(mem_flags, mem_flags);
void threadgroup_barrier(mem_flags);
void simdgroup_barrier(mem_flags);

// SIMD functions take neither bool nor 64-bit integers.
template <class T> struct __lane_type { typedef T type; };
template <> struct __lane_type<bool> {};
template <> struct __lane_type<long> {};
template <> struct __lane_type<ulong> {};
#define __SIMD(name, ...) template <class T> typename __lane_type<T>::type name(T, ##__VA_ARGS__);
__SIMD(simd_sum) __SIMD(simd_min) __SIMD(simd_max) __SIMD(simd_broadcast, ushort)
__SIMD(simd_shuffle, ushort) __SIMD(simd_shuffle_xor, ushort)
__SIMD(simd_shuffle_up, ushort) __SIMD(simd_shuffle_down, ushort)

template <class T, int C, int R = C> struct simdgroup_matrix {
  static_assert(C == 8 && R == 8 && __is_floating_point(T), "only 8x8 half or float");
  simdgroup_matrix() = default;
  explicit simdgroup_matrix(T diagonal);
};
#define __M(T) simdgroup_matrix<T, 8>
typedef __M(float) simdgroup_float8x8;
template <class T, int C, int R = C, class U>
simdgroup_matrix<T, C, R> make_filled_simdgroup_matrix(U);
// The references name no space, since a member is `thread` in Metal but generic in OpenCL.
#define __MOVES(SPACE, T)                                                                    \
  void simdgroup_load(__M(T)&, const SPACE T*, ulong = 8, ulong2 = 0, bool = false);         \
  void simdgroup_store(__M(T), SPACE T*, ulong = 8, ulong2 = 0, bool = false);
__MOVES(device, float) __MOVES(device, half) __MOVES(threadgroup, float) __MOVES(threadgroup, half)
template <class D, class A, class B, class C>
void simdgroup_multiply_accumulate(__M(D)&, __M(A), __M(B), __M(C));

// Names that we do not use. Under `using namespace metal` they clash with a global of ours.
enum class address; enum class s_address; enum class t_address; enum class r_address;
enum class filter; enum class min_filter; enum class mag_filter; enum class mip_filter;
enum class coord; enum class compare_func; enum class border_color; enum class access;
enum class component; enum class topology;
struct sampler; struct level; struct bias; struct gradient2d; struct simd_vote; struct quad_vote;
template <class T, size_t N> struct array;
template <class T, int C, int R> struct matrix;
template <class T> struct atomic;
template <class T> struct numeric_limits;
template <class T> struct uniform;
#if __METAL_VERSION__ >= 320
struct os_log; enum thread_scope {};
#endif
#if __METAL_VERSION__ >= 400
template <class T> struct tensor;
template <class T> struct cooperative_tensor;
template <class T> struct extents;
template <class T> struct dextents;
#endif
#define __TAKEN(name) template <class... A> void name(A...) = delete;
__TAKEN(all) __TAKEN(any) __TAKEN(sign) __TAKEN(step) __TAKEN(mix) __TAKEN(saturate) __TAKEN(fract)
__TAKEN(length) __TAKEN(distance) __TAKEN(normalize) __TAKEN(cross) __TAKEN(reflect)
__TAKEN(rotate) __TAKEN(transpose) __TAKEN(determinant)

}  // namespace metal
