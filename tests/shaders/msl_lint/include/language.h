// What the Metal compiler knows before any #include, mapped onto C++ for OpenCL.
// An unqualified pointer becomes __generic, which rules.py then rejects.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define __METAL_MACOS__ 1
#define device __attribute__((opencl_global_device))
#define constant const __global   /* not __constant: that would forbid copying a struct out of it */
#define threadgroup __local
#define thread __private

// Keywords and built-in types of OpenCL that are ordinary names in MSL.
#define local local_
#define global global_
#define generic generic_
#define pipe pipe_
#define read_only read_only_
#define write_only write_only_
#define read_write read_write_
#define atomic_int atomic_int_
#define atomic_uint atomic_uint_
#define atomic_float atomic_float_   /* left undeclared: MSL 3.0 */
#define atomic_long atomic_long_
#define atomic_ulong atomic_ulong_

typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long ulong, uint64_t, size_t;
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t, ptrdiff_t;

#if __METAL_VERSION__ >= 310
struct bfloat { ushort bits; };
#endif

// A vector's constructor becomes a call that counts its components.
template <class T, int N> using __vec = T __attribute__((ext_vector_type(N)));
template <class T> struct __lanes { enum { n = 1 }; };
template <class T, int N> struct __lanes<T __attribute__((ext_vector_type(N)))> {
  enum { n = N };
};
template <class... A> struct __count { enum { n = 0 }; };
template <class A, class... B> struct __count<A, B...> {
  enum { n = __lanes<A>::n + __count<B...>::n };
};
template <class V, class... A> constexpr V __make(A...) {
  static_assert(__count<A...>::n <= 1 || int(__count<A...>::n) == int(__lanes<V>::n),
                "wrong number of components in vector constructor");
  return V{};
}

#define __V(T)                               \
  typedef __vec<T, 2> T##2, packed_##T##2;   \
  typedef __vec<T, 3> T##3;                  \
  typedef __vec<T, 4> T##4, packed_##T##4;
__V(char) __V(uchar) __V(short) __V(ushort) __V(int) __V(uint) __V(long) __V(ulong)
__V(half) __V(float)
typedef int2 bool2; typedef int3 bool3; typedef int4 bool4;  // OpenCL comparisons give int vectors

template <class To, class From> To as_type(From) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs types of one size");
  return To{};
}
struct __threadgroup { template <class T> operator __local T&() const; };

#define bool2(...) __make<bool2>(__VA_ARGS__)
#define bool4(...) __make<bool4>(__VA_ARGS__)
#define char2(...) __make<char2>(__VA_ARGS__)
#define char4(...) __make<char4>(__VA_ARGS__)
#define uchar2(...) __make<uchar2>(__VA_ARGS__)
#define uchar4(...) __make<uchar4>(__VA_ARGS__)
#define short2(...) __make<short2>(__VA_ARGS__)
#define short4(...) __make<short4>(__VA_ARGS__)
#define ushort2(...) __make<ushort2>(__VA_ARGS__)
#define ushort4(...) __make<ushort4>(__VA_ARGS__)
#define int2(...) __make<int2>(__VA_ARGS__)
#define int3(...) __make<int3>(__VA_ARGS__)
#define int4(...) __make<int4>(__VA_ARGS__)
#define uint2(...) __make<uint2>(__VA_ARGS__)
#define uint3(...) __make<uint3>(__VA_ARGS__)
#define uint4(...) __make<uint4>(__VA_ARGS__)
#define long2(...) __make<long2>(__VA_ARGS__)
#define long4(...) __make<long4>(__VA_ARGS__)
#define ulong2(...) __make<ulong2>(__VA_ARGS__)
#define ulong4(...) __make<ulong4>(__VA_ARGS__)
#define half2(...) __make<half2>(__VA_ARGS__)
#define half4(...) __make<half4>(__VA_ARGS__)
#define float2(...) __make<float2>(__VA_ARGS__)
#define float3(...) __make<float3>(__VA_ARGS__)
#define float4(...) __make<float4>(__VA_ARGS__)
#define packed_half2(...) __make<half2>(__VA_ARGS__)
#define packed_half4(...) __make<half4>(__VA_ARGS__)
#define packed_float2(...) __make<float2>(__VA_ARGS__)
#define packed_float4(...) __make<float4>(__VA_ARGS__)
