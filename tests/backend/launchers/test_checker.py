"""The emulator reports each planted fault, and passes the same kernel without it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import metalrnn as mr
from metalrnn.backend import emulator
from metalrnn.backend.emulator import machine
from metalrnn.backend.gpu.runtime import pack
from tests.backend.launchers.kernels import COPY, THREADS, launcher_of, probe, run

ROOT = Path(__file__).parents[3]

TILE = "threadgroup float t[64];\n"
BYTES = "device uchar* bytes = (device uchar*)y;\n"
MATRIX = "simdgroup_float8x8 m = make_filled_simdgroup_matrix<float, 8, 8>(1.0f);\n"


def barrier(right, wrong, scope="threadgroup"):
    return f"{scope}_barrier(p.n ? mem_flags::mem_{wrong} : mem_flags::mem_{right});"


# Each kernel is right with p.n = 0 and faulty with p.n = 1. It runs two groups of 64 threads.
FAULTS = {
    "read past the end": ("y[i] = x[i + p.n];", "out-of-bounds read at byte 512 of buffer 'x'"),
    "write past the end": ("y[i + p.n] = 1;", "out-of-bounds write at byte 512 of buffer 'y'"),
    "read before the start": ("y[i] = x[int(i - p.n)];", "out-of-bounds read at byte -4 "),
    "wild write": ("y[i + p.n * 0xf0000000u] = 1;", "out-of-bounds write"),
    "threadgroup pointer overrun": (
        TILE + "threadgroup float* q = t; q[tid + p.n] = 1;",
        "out-of-bounds write at byte 256 of threadgroup array 't'",
    ),
    "local array overrun": (
        "float a[2] = {1, 2}; y[i] = a[i % 2 + p.n];",
        "out-of-bounds array index 2 at body:1",
    ),
    "unwritten threadgroup memory": (
        TILE + "if (tid >= p.n) t[tid] = 1; threadgroup_barrier(mem_flags::mem_threadgroup);"
        "y[i] = t[63 - tid];",
        "uninitialised read at byte 0 of threadgroup array 't'",
    ),
    "an earlier group's threadgroup memory": (
        TILE + "if (!(group && p.n)) t[tid] = 1; threadgroup_barrier(mem_flags::mem_threadgroup);"
        "y[i] = t[tid];",
        r"uninitialised read .*\(threadgroup 1, thread 0\)",
    ),
    "accumulating into garbage": (
        "if (p.n) y[i] += x[i]; else y[i] = x[i];",
        "uninitialised read at byte 0 of buffer 'y'",
    ),
    "a word with one byte unwritten": (
        BYTES + "for (uint k = p.n; k < 4; k++) bytes[4 * i + 3 - k] = 0;"
        "threadgroup_barrier(mem_flags::mem_none); y[i] += 1;",
        "uninitialised read at byte 3 of buffer 'y'",
    ),
    "two writers": ("y[i >> p.n] = x[i];", "race: a write .* follows a write by thread 0"),
    "missing barrier after a write": (
        TILE + "t[tid] = 1; if (!p.n) threadgroup_barrier(mem_flags::mem_threadgroup);"
        "y[i] = t[tid / 2];",
        "race: a read of byte 0 of threadgroup array 't' follows a write by thread 0",
    ),
    "missing barrier after reads": (
        TILE + "t[tid] = 1; threadgroup_barrier(mem_flags::mem_threadgroup); y[i] = t[63];"
        "if (!p.n) threadgroup_barrier(mem_flags::mem_threadgroup); t[tid] = 2;",
        "race: a write .* follows a read by several threads",
    ),
    "barrier without mem_threadgroup": (
        TILE + f"t[tid] = 1; {barrier('threadgroup', 'device')} y[i] = t[63 - tid];",
        "race: a read .* threadgroup array",
    ),
    "barrier without mem_device": (
        f"y[i] = 1; {barrier('device', 'threadgroup')} y[i ^ 63] += 1;",
        "race: a read .* buffer 'y'",
    ),
    "reading another group's output": (
        "y[i] = 1; threadgroup_barrier(mem_flags::mem_device); y[p.n ? tid : i] += 1;",
        "race: a read .* by another threadgroup",
    ),
    "two writers of one byte": (BYTES + "bytes[i >> p.n] = 1;", "race: a write of byte 0 "),
    "a short over a neighbour's byte": (
        BYTES + "if (i % 2) ((device ushort*)y)[i - p.n] = 1; else bytes[2 * i + 1] = 1;",
        "race: a write of byte 1 ",
    ),
    "a word over a neighbour's byte": (
        BYTES + "if (i % 2) y[i - p.n] = 1; else bytes[4 * i + 2] = 1;",
        "race: a write of byte 2 ",
    ),
    "SIMD barrier without mem_threadgroup": (
        TILE + f"t[tid] = 1; {barrier('threadgroup', 'none', 'simdgroup')} y[i] = t[tid ^ 1];",
        "race: a read",
    ),
    "SIMD barrier between SIMD groups": (
        TILE + "t[tid] = 1; simdgroup_barrier(mem_flags::mem_threadgroup);"
        "y[i] = t[p.n ? lane : tid ^ 1];",
        r"race: a read .*thread 32\)",
    ),
    "a barrier that one thread skips": (
        "if (tid != 5 || !p.n) threadgroup_barrier(mem_flags::mem_none);",
        "divergent barrier: .* thread 0 reached a barrier at body:1",
    ),
    "early return of a SIMD group": (
        "if (simd && p.n) return;",
        "divergent barrier: this thread reached the kernel's end",
    ),
    "a shuffle that some lanes skip": (
        "if (lane < 32 - p.n) y[i] = simd_shuffle_xor(x[i], ushort(1));",
        "divergent SIMD group",
    ),
    "a shuffle from no lane": ("y[i] = simd_shuffle(x[i], ushort(lane + p.n));", "from lane 32"),
    "a matrix that some lanes skip": (
        MATRIX + "if (lane >= p.n) simdgroup_multiply_accumulate(m, m, m, m);",
        "divergent SIMD group",
    ),
    "lanes that load different matrices": (
        MATRIX + "simdgroup_load(m, x + lane * p.n, 8);",
        "lanes name different matrices at body:2",
    ),
    "a matrix past the end": (
        MATRIX + "if (i < 32) simdgroup_store(m, y + 64 + p.n, 8);",
        "out-of-bounds write at byte 512",
    ),
    "over 32 KB": (
        "threadgroup float4 a[1024], b[32][32];\nif (p.n) { threadgroup uchar c[1]; c[0] = 1; }",
        "more than 32 KB of threadgroup memory",
    ),
    "misaligned vector read": (
        "const float4 v = *(const device float4*)(x + p.n); y[i] = dot(v, v);",
        "misaligned access of 16 bytes at byte 4 of buffer 'x'",
    ),
    "misaligned vector write": (
        "if (i == 0) *(device float4*)(y + 2 * p.n) = float4(x[0]);",
        "misaligned access of 16 bytes at byte 8 of buffer 'y'",
    ),
    "write to an input": ("if (p.n) ((device float*)x)[i] = 1;", "write to read-only buffer 'x'"),
    "division by zero": ("y[i] = float(i % (1 - p.n));", "division by zero at body:1"),
}


@pytest.fixture
def launcher():
    return launcher_of("emulator")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_reported(launcher, fault):
    body, report = FAULTS[fault]
    with pytest.raises(mr.DeviceError, match=rf"kernel probe\[test\] .*{report}"):
        run(launcher, probe(body), groups=2, n=1)
    run(launcher, probe(body), groups=2, n=0)
    assert_array_equal(run(launcher, COPY, n=2), 2 + np.arange(THREADS))


def test_a_written_buffer_may_not_be_bound_twice(launcher):
    both = launcher.upload(np.ones(THREADS), np.dtype(np.float32))
    with pytest.raises(mr.DeviceError, match="bound twice, as 'x' and 'y'"):
        launcher.launch(launcher.compile(COPY), 1, pack(0), [both, both])


def test_a_slot_left_out_or_empty_cannot_be_used(launcher):
    pipeline, x = launcher.compile(COPY), launcher.upload(np.ones(THREADS), np.dtype(np.float32))
    with pytest.raises(mr.DeviceError, match="no buffer is bound to 'y'"):
        launcher.launch(pipeline, 1, pack(0), [x])
    with pytest.raises(mr.DeviceError, match="buffer 'y', which has 0 bytes"):
        launcher.launch(pipeline, 1, pack(0), [x, None])


def test_a_pooled_buffer_is_as_new(launcher):
    pipeline = launcher.compile(COPY)
    old = launcher.upload(np.ones(THREADS), np.dtype(np.float32))
    memory = old.block
    del old
    reused = launcher.allocate(4 * THREADS - 4)
    assert reused.block is memory
    assert np.isnan(launcher.read(reused, 0, 8).view(np.float32)).all()
    x = launcher.upload(np.ones(THREADS), np.dtype(np.float32))
    with pytest.raises(mr.DeviceError, match="uninitialised read"):
        launcher.launch(pipeline, 1, pack(0), [reused, x])
    with pytest.raises(mr.DeviceError, match="out-of-bounds write"):
        launcher.launch(pipeline, 1, pack(0), [x, reused])


def test_constant_tables_and_private_arrays_can_be_passed_by_pointer(launcher):
    helpers = """constant float TABLE[3] = {5.0f, 6.0f, 7.0f};
        __attribute__((noinline)) void pick(thread float* to, constant float* from, uint k) {
            to[k % 2] = from[k % 3];
        }"""
    shader = probe("float mine[2]; pick(mine, TABLE, i); y[i] = mine[i % 2];", helpers)
    assert_array_equal(run(launcher, shader), 5 + np.arange(THREADS) % 3)


ENDLESS = [
    "uint sum = 0; for (uint k = 0; k < 9; k += p.n) sum = sum * 3 + k; y[i] = sum;",
    "while (p.n == 0) threadgroup_barrier(mem_flags::mem_none);",
]


@pytest.mark.parametrize("body", ENDLESS)
def test_the_watchdog_stops_an_endless_kernel(launcher, monkeypatch, body):
    monkeypatch.setattr(emulator, "WATCHDOG_SECONDS", 0.02)
    with pytest.raises(mr.DeviceError, match="probe.*watchdog"):
        run(launcher, probe(body))
    assert_array_equal(run(launcher, COPY), np.arange(THREADS))


def test_ctrl_c_stops_an_endless_kernel(launcher):
    launcher.compile(probe(ENDLESS[0]))
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.3)
    try:
        with pytest.raises(KeyboardInterrupt):
            run(launcher, probe(ENDLESS[0]))
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert_array_equal(run(launcher, COPY), np.arange(THREADS))


def test_a_launch_that_ctrl_c_stops_before_it_starts_never_runs(launcher, monkeypatch):
    pipeline = launcher.compile(COPY)
    x, y = (launcher.upload(np.full(THREADS, n), np.dtype(np.float32)) for n in (3, 5))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(launcher._device, "_finish", lambda _: signal.default_int_handler(2, None))
        launcher.launch(pipeline, 2, pack(0), [x, y])
    assert_array_equal(run(launcher, COPY), np.arange(THREADS))
    assert_array_equal(launcher.read(y, 0, 4 * THREADS).view(np.float32), 5)


def test_ziglang_finds_the_same_faults_where_there_is_no_system_compiler(tmp_path):
    script = f"""
from tests.backend.launchers.kernels import launcher_of
from {__name__} import FAULTS, test_a_planted_fault_is_reported as check
launcher = launcher_of("emulator")
assert "ziglang" in launcher.description
for fault in FAULTS:
    check(launcher, fault)
"""
    environment = {**os.environ, "PATH": str(tmp_path), "CXX": ""}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=ROOT, check=True)


def test_loads_and_barriers_are_counted():
    body = TILE + "t[tid] = x[i];\n" + barrier("threadgroup", "none") + "y[i] = t[0] + t[63 - tid];"
    before = machine.counts()
    run(launcher_of("emulator"), probe(body), groups=2)
    made = np.subtract(machine.counts(), before)
    assert_array_equal(
        made, [2 * THREADS * 4, 2 * THREADS * 8, 2 * 2]
    )  # `finish_group` has one too
