"""Finding a compiler, and keeping what it builds."""

import logging
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import metalrnn as mr
from metalrnn.backend.emulator import compiler
from metalrnn.backend.launchers import emulator
from metalrnn.backend.resources.compile_cache import cached
from tests.backend.launchers.kernels import THREADS, launcher_of, probe, run


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("METALRNN_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_opening_the_emulator_compiles_nothing(cache):
    emulator.open_launcher()
    assert not list(cache.iterdir())


def test_only_a_new_source_is_compiled_and_announced(cache, caplog):
    launcher = launcher_of("emulator")
    launcher.compile(probe("y[i] = 0;"))
    with caplog.at_level(logging.INFO, "metalrnn.compile"):
        for value in (1, 2, 1, 2):
            assert (run(launcher, probe(f"y[i] = {value};")) == value).all()
    assert caplog.messages == ["compiling probe for device 'emulator'"] * 2


@pytest.mark.parametrize("suffix", [".bin", ".sha256"])
@pytest.mark.parametrize("damage", [lambda file: file.write_bytes(b"\0"), os.unlink])
def test_a_damaged_entry_is_built_again(cache, suffix, damage):
    damage(cached("topic", "it", ["source"], lambda: b"old").with_suffix(suffix))
    assert cached("topic", "it", ["source"], lambda: b"new").read_bytes() == b"new"


def build_slowly(folder):
    def build():
        (folder / f"built by {os.getpid()}").touch()
        time.sleep(0.3)
        return b"code"

    return cached("topic", "it", ["source"], build).read_bytes()


def test_processes_that_want_one_file_build_it_once(cache):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes:
        assert list(processes.map(build_slowly, [cache] * 2)) == [b"code"] * 2
    assert len(list(cache.glob("built by *"))) == 1


def test_cxx_chooses_the_compiler_and_its_options(monkeypatch):
    zig, clang = compiler.zig_compiler().compile
    monkeypatch.setenv("CXX", f"'{zig}' {clang} -DANSWER=42")
    assert compiler.find_compiler().compile == (zig, clang, "-DANSWER=42")
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(mr.DeviceError, match="no-such-compiler.*unset CXX"):
        emulator.open_launcher()


def test_a_missing_compiler_is_explained_with_its_fix(monkeypatch, tmp_path):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(compiler, "zig_compiler", lambda: None)
    with pytest.raises(mr.DeviceError, match=r"pip install 'metalrnn\[emulator\]'"):
        emulator.open_launcher()


def test_every_form_of_threadgroup_variable_is_shared(gpu):
    shader = probe("""
        threadgroup float one, two[MR_THREADS / 32][2];  // threadgroup float commented;
        threadgroup vec<float, 4> three[1];
        threadgroup float* pointer;
        pointer = &two[simd][1];
        if (tid == 9) { one = 1.0f; three[0] = float4(100.0f); }
        if (lane == 3) *pointer = float(10 * simd);
        threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);
        y[i] = one + *pointer + three[0].w;
    """)
    assert_array_equal(run(launcher_of(gpu), shader), 101 + np.arange(THREADS) // 32 * 10)
