"""What the C++ headers stand in for means the same on every GPU device."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from tests.backend.launchers.kernels import THREADS, launcher_of, probe, run

VECTORS = probe("""
    const float4 a = ((const device float4*)x)[i];
    const float4 b = *(const device packed_float4*)(x + 4 * i + 1);
    float4 c = fma(a, b, float4(1.0f)) - a / 2.0f;
    c += -b * 3.0f;
    c[i % 4] = dot(a, b);
    c.w += float2(a.x, b.y).y + float4(uint4(1, 2, 3, i) + uint4(1)).w;
    *(device packed_float4*)(y + 4 * i + 1) = c;
""")

HALVES = probe("""
    device half* halves = (device half*)y;
    halves[4 * i] = half(x[i]);
    halves[4 * i + 1] = as_type<half>(ushort(i));
    y[2 * i + 1] = float(as_type<half>(ushort(i)));
""")

FUNCTIONS = probe("""
    const float v = x[i], size = abs(v) + 0.5f;
    device float* out = y + 10 * i;
    out[0] = exp(v);
    out[1] = precise::exp(v);
    out[2] = log(size);
    out[3] = sqrt(size);
    out[4] = floor(v);
    out[5] = precise::tanh(v);
    out[6] = fast::divide(v, size);
    out[7] = clamp(v, -1.0f, 0.5f);
    out[8] = select(min(v, 0.25f), max(v, 0.75f), i % 2 == 0);
    out[9] = float(long(char(200 + i % 2)) * (long(1) << 33) >> 32);
""")

SHUFFLES = probe("""
    device float* out = y + 6 * i;
    out[0] = simd_shuffle(x[i], ushort(31 - lane));
    out[1] = simd_shuffle_xor(float4(x[i]), ushort(5)).z;
    out[2] = simd_shuffle_down(x[i], ushort(3));
    out[3] = simd_shuffle_up(x[i], ushort(2));
    out[4] = simd_sum(x[i]);
    out[5] = float(simd_sum(simd));
""")

MATRICES = probe("""
    threadgroup float b[8][16];
    b[tid / 8][tid % 8 + 8] = x[128 + tid];
    threadgroup_barrier(mem_flags::mem_threadgroup);
    simdgroup_float8x8 left, right, sum = make_filled_simdgroup_matrix<float, 8, 8>(0.5f);
    simdgroup_load(left, x + 64 * simd, 8);
    simdgroup_load(right, &b[0][0], 16, ulong2(8, 0), true);
    simdgroup_multiply_accumulate(sum, left, right, sum);
    simdgroup_store(sum, y + 8 * simd, 16);
""")

ALL = [VECTORS, HALVES, FUNCTIONS, SHUFFLES, MATRICES]


def test_vectors_work_aligned_and_packed(gpu, rng):
    x = rng.standard_normal(4 * THREADS + 4).astype(np.float32)
    a, b = x[:-4].reshape(-1, 4), x[1:-3].reshape(-1, 4)
    i = np.arange(THREADS)
    want = a * b + 1 - a / 2 - 3 * b
    want[i, i % 4] = (a * b).sum(axis=1)
    want[:, 3] += b[:, 1] + i + 1
    assert_allclose(run(launcher_of(gpu), VECTORS, x)[1:-3], want.ravel(), rtol=1e-5, atol=1e-5)


def test_every_half_converts_as_in_numpy(gpu):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    finite = np.isfinite(halves)
    floats = np.where(finite, halves, 0).astype(np.float32)
    ties = (floats + np.roll(floats, -1)) / 2
    ties[~finite] = np.resize([65519.9, 65520, 1e9, -np.inf, 2e-8, 3.1e-8], (~finite).sum())
    y = run(launcher_of(gpu), HALVES, ties, size=2**17, groups=2**16 // THREADS)
    with np.errstate(over="ignore"):
        assert_array_equal(y.view(np.float16)[::4], ties.astype(np.float16))
    assert_array_equal(y.view(np.uint16)[1::4][finite], halves.view(np.uint16)[finite])
    assert_array_equal(y[1::2][finite], floats[finite])
    assert_array_equal(np.isnan(y[1::2]), np.isnan(halves))


def test_scalar_functions_match_numpy(gpu, rng):
    v = (2 * rng.standard_normal(THREADS)).astype(np.float32)
    size, odd = np.abs(v) + 0.5, np.arange(THREADS) % 2
    want = [np.exp(v), np.exp(v), np.log(size), np.sqrt(size), np.floor(v), np.tanh(v), v / size]
    want += [np.clip(v, -1, 0.5), np.where(odd, v.clip(max=0.25), v.clip(min=0.75)), 2 * odd - 112]
    got = run(launcher_of(gpu), FUNCTIONS, v, size=10 * THREADS).reshape(-1, 10)
    assert_allclose(got.T, want, rtol=1e-5, atol=1e-6)


def test_shuffles_stay_within_their_simd_group(gpu, rng):
    x = rng.integers(100, size=(2, 32))
    lane = np.arange(32)
    sources = [31 - lane, lane ^ 5, np.where(lane < 29, lane + 3, lane)]
    sources.append(np.where(lane >= 2, lane - 2, lane))
    got = run(launcher_of(gpu), SHUFFLES, x, size=6 * THREADS).reshape(2, 32, 6)
    assert_array_equal(got[..., :4], np.stack([x[:, source] for source in sources], axis=-1))
    assert (got[..., 4] == x.sum(axis=1, keepdims=True)).all()
    assert (got[..., 5] == [[0], [32]]).all()


def test_simdgroup_matrices_multiply(gpu, rng):
    x = rng.integers(-9, 9, size=(3, 8, 8))
    got = run(launcher_of(gpu), MATRICES, x, size=128).reshape(8, 16)
    assert_array_equal(got, np.hstack(x[:2] @ x[2].T + 0.5))
