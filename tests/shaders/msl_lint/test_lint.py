"""The lint rejects each kind of invalid Metal for the right reason, and accepts valid Metal.

These sources are invalid by the specification. None of them has been shown to Apple's compiler.
"""

import pytest

from tests.shaders.msl_lint import lint


def kernel(body="", before="", arguments=""):
    return f"""#include <metal_stdlib>
using namespace metal;
{before}
kernel void k(device float* x [[buffer(0)]], uint i [[thread_position_in_grid]]{arguments}) {{
{body}
}}
"""


INVALID = {
    "local pointer, no space": (kernel("float* p = x + i; *p = 1;"), "explicit address space"),
    "helper pointer, no space": (
        kernel("f(x);", "void f(float* p) { *p = 1; }"),
        "explicit address space",
    ),
    "helper reference, no space": (
        kernel("float a; f(a);", "void f(float& a) { a = 1; }"),
        "explicit address space",
    ),
    "struct field, no space": (kernel("", "struct S { float* p; };"), "explicit address space"),
    "returned pointer, no space": (
        kernel("", "float* f(device float* p) { return p; }"),
        "returned pointer",
    ),
    "CUDA-style cast": (kernel("x[0] = ((float4*)x)[i].x;"), "explicit address space"),
    "threadgroup to device": (
        kernel("threadgroup float t[4]; f(t);", "void f(device float* p) {}"),
        "no matching function",
    ),
    "device to thread": (kernel("f(x[i]);", "void f(thread float& a) {}"), "no matching function"),
    "device to constant": (
        kernel("f(x);", "void f(constant float* p) {}"),
        "between address spaces",
    ),
    "constant to device": (
        kernel("f(c);", "void f(const device float* p) {}", ", constant float* c [[buffer(1)]]"),
        "no matching function",
    ),
    "cast across spaces": (kernel("auto p = (threadgroup float*)x;"), "address space"),
    "mixed ternary": (kernel("threadgroup float t[4]; x[0] = *(i ? t : x);"), "error"),
    "write to constant": (
        kernel("c[0] = 1;", "", ", constant float* c [[buffer(1)]]"),
        "not assignable",
    ),
    "method on device object": (
        kernel(
            "x[0] = s->f();",
            "struct S { float a; float f() { return a; } };",
            ", device S* s [[buffer(1)]]",
        ),
        "member function",
    ),
    "double": (kernel("double d = x[i];"), "double"),
    "long long": (kernel("long long d = i;"), "long long"),
    "bfloat": (kernel("bfloat b;"), "bfloat"),
    "recursion": (
        kernel("x[0] = f(i);", "uint f(uint n) { return n ? f(n - 1) : 0; }"),
        "recursion",
    ),
    "mutual recursion": (
        kernel("g(i);", "void g(uint); void f(uint n) { g(n); } void g(uint n) { f(n); }"),
        "recursion",
    ),
    "lambda": (kernel("auto f = [](float a) { return a; }; x[i] = f(1);"), "lambda"),
    "goto": (kernel("goto e; e: x[i] = 0;"), "goto"),
    "derived class": (kernel("", "struct A {}; struct B : A {};"), "derived"),
    "virtual": (kernel("", "struct A { virtual void f(); };"), "virtual"),
    "C++17": (kernel("if constexpr (true) x[i] = 0;"), "constexpr if"),
    "std header": ("#include <cmath>\n", "not found"),
    "global const": (kernel("", "const float A = 1;"), "program-scope"),
    "global constexpr": (kernel("", "constexpr int A = 1;"), "program-scope"),
    "static member": (kernel("", "struct S { static constexpr int A = 1; };"), "program-scope"),
    "static local": (kernel("static const float a = 1;"), "static"),
    "threadgroup in helper": (
        kernel("", "void f() { threadgroup float t[4]; t[0] = 1; }"),
        "only inside a kernel",
    ),
    "threadgroup initialiser": (kernel("threadgroup float t[4] = {0};"), "error"),
    "threadgroup over 32 KB": (kernel("threadgroup float a[64][64], b[64][65];"), "32768"),
    "threadgroup argument": (
        kernel("", "", ", threadgroup float* t [[threadgroup(0)]]"),
        "cannot size",
    ),
    "variable-length array": (kernel("float a[i];"), "array"),
    "scalar and vector ids": (
        kernel("", "", ", uint3 g [[threadgroup_position_in_grid]]"),
        "all scalars",
    ),
    "signed id": (kernel("", "", ", int g [[threadgroup_position_in_grid]]"), "wrong type"),
    "attribute typo": (
        kernel("", "", ", uint g [[thread_position_in_group]]"),
        "unknown attribute",
    ),
    "scalar by value": (kernel("", "", ", uint n [[buffer(1)]]"), "by-value"),
    "buffer 31": (kernel("", "", ", device float* y [[buffer(31)]]"), "0..30"),
    "buffer twice": (kernel("", "", ", device float* y [[buffer(0)]]"), "unique"),
    "kernel returns int": ("kernel int k() { return 0; }", "void"),
    "kernel calls kernel": (kernel("j();", "kernel void j() {}"), "cannot be called"),
    "max(uint, int)": (kernel("x[0] = max(i, 1);"), "ambiguous"),
    "max(float, int)": (kernel("x[0] = max(x[0], 0);"), "ambiguous"),
    "min(half, float)": (kernel("half h = 1; x[0] = min(h, 1.0f);"), "ambiguous"),
    "sqrt(uint)": (kernel("x[0] = sqrt(i);"), "ambiguous"),
    "own tanh": (kernel("x[0] = tanh(x[0]);", "float tanh(float a) { return a; }"), "ambiguous"),
    "own address": (kernel("address(i);", "void address(uint) {}"), "ambiguous"),
    "own step": (kernel("x[step] = 0;", "enum { step };"), "ambiguous"),
    "tanhf": (kernel("x[0] = tanhf(x[0]);"), "tanhf"),
    "expm1": (kernel("x[0] = expm1(x[0]);"), "expm1"),
    "atomic_float": (kernel("", "", ", device atomic_float* a [[buffer(1)]]"), "atomic_float"),
    "simd_sum(long)": (kernel("x[0] = simd_sum(long(i));"), "no matching"),
    "variable named half": (kernel("uint half = i / 2;"), "error"),
    "variable named kernel": (kernel("uint kernel = i;"), "error"),
    "variable named quad": (kernel("uint quad = i;"), "reserved"),
    "unmarked member": (kernel("", "struct S { float f() { return 1.0f; } };"), "`thread`"),
    "variable named vertex": (kernel("uint vertex = i;"), "reserved"),
    "int4 to float4": (kernel("int4 a = 0; float4 b = a;"), "error"),
    "short constructor": (kernel("float4 b = float4(1, 2, 3);"), "number of components"),
    "2048 threads": ("[[max_total_threads_per_threadgroup(2048)]] kernel void f() {}", "1024"),
    "trailing attribute": (
        "kernel void f() [[max_total_threads_per_threadgroup(64)]] {}",
        "go before",
    ),
    "attribute after kernel": (
        "kernel [[max_total_threads_per_threadgroup(64)]] void f() {}",
        "go before",
    ),
    "restrict": (kernel("", "", ", device float* restrict y [[buffer(1)]]"), "error"),
    "as_type size": (kernel("x[0] = as_type<half>(i);"), "one size"),
}

VALID = """#include <metal_stdlib>
using namespace metal;
struct Params { uint n; long stride; };
struct Sum { float value; void add(float x) thread { value += x; } };
constant constexpr uint TILE = 16;
constant float TABLE[2] = {0.5f, 1.0f};
inline void bump(thread float& a, const device float* p) { a += *p; }

template <typename T, int N>
[[kernel, max_total_threads_per_threadgroup(N * 32)]]
void product(const device T* a [[buffer(0)]], device T* c [[buffer(1)]],
             constant Params& p [[buffer(2)]], uint2 group [[threadgroup_position_in_grid]],
             ushort2 t [[thread_position_in_threadgroup]],
             ushort lane [[thread_index_in_simdgroup]]) {
    const Params copy = p;
    const float4 wide = float4((*(const device float4*)a).xy, 1.0f, 0) * 2.0f;
    float local = TABLE[lane & 1];
    bump(local, a);
    Sum sum = {0};
    sum.add(precise::tanh(wide.x) * max(local, 0.0f) + as_type<float>(copy.n));
    threadgroup T tile[TILE][TILE + 1], flat[TILE * TILE];
    tile[t.y][t.x] = flat[t.x] = simd_sum(sum.value);
    threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);
    simdgroup_matrix<T, 8, 8> m, total = make_filled_simdgroup_matrix<T, 8, 8>(0);
#pragma unroll
    for (uint k = 0; k < 2; ++k) {
        simdgroup_load(m, flat, TILE, ulong2(0, k), true);
        simdgroup_multiply_accumulate(total, m, m, total);
    }
    simdgroup_store(total, c + group.x * p.stride, 8);
}
template [[host_name("product_float")]] kernel void product<float, 4>(
    const device float*, device float*, constant Params&, uint2, ushort2, ushort);
"""


@pytest.mark.parametrize("case", INVALID)
def test_invalid_metal_is_rejected(case):
    source, reason = INVALID[case]
    assert reason in "\n".join(lint(source))


@pytest.mark.parametrize("source", [kernel(), VALID], ids=["empty", "wide-ranging"])
def test_valid_metal_is_accepted(source):
    assert lint(source) == []


def test_an_error_names_its_file_and_line():
    errors = lint(kernel('#line 40 "cell.h"\nx[0] = 1;\nfloat* p = x;'))
    assert errors == ["cell.h:41: error: a pointer or reference needs an explicit address space"]
