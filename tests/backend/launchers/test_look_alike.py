"""The emulator has metalcompute's quirks, so that code which relies on their absence fails here.

On a Mac, the tests that take `module` run on the real metalcompute too. The others are about what
Metal leaves undefined.
"""

import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import metalrnn as mr
from metalrnn.backend import emulator

SOURCE = """#include <metal_stdlib>
using namespace metal;

[[max_total_threads_per_threadgroup(70)]]
kernel void count(device uint* out [[buffer(0)]], uint i [[thread_position_in_grid]]) {
    out[i] += 1;
}

kernel void size(device uint* out [[buffer(0)]], uint threads [[threads_per_threadgroup]],
                 uint i [[thread_position_in_grid]]) {
    if (i == 0) out[0] = threads;
}

kernel void fetch(device uint* out [[buffer(0)]], const device uint* in [[buffer(1)]],
                  uint i [[thread_position_in_grid]]) {
    if (i == 0) out[0] = in[1] + 7;
}

kernel void habits(device float* x [[buffer(0)]], uint i [[thread_position_in_grid]]) {
    if (i == 0) x[0] = tanh(x[0]);
    if (i == 1) x[1] = precise::tanh(x[1]);
    if (i == 2) x[2] = float(isnan(x[2]));
    if (i == 3) x[3] = clamp(x[3], -1.0f, 1.0f);
}
"""


@pytest.fixture(params=[name for name in ("emulator", "metal") if name in mr.devices()])
def module(request):
    return emulator if request.param == "emulator" else sys.modules["metalcompute"]


@pytest.fixture
def mc(request):
    has_module = "module" in request.fixturenames
    return (request.getfixturevalue("module") if has_module else emulator).Device()


@pytest.fixture
def function(mc):
    return mc.kernel(SOURCE).function


def words(buffer):
    return np.frombuffer(buffer, np.uint32)


def test_a_count_is_rounded_up_to_whole_groups_of_whole_simd_groups(module, mc, function):
    out = mc.buffer(4 * 200)
    function("count")(65, out)
    assert_array_equal(words(out), np.arange(200) < 128)


def test_a_kernel_without_a_limit_gets_the_largest_groups(module, mc, function):
    out = mc.buffer(4)
    function("size")(1, out)
    assert words(out)[0] == 1024


def test_writes_to_an_argument_that_is_not_a_buffer_are_lost(module, mc, function):
    array, out = np.array([1, 2], np.uint32), mc.buffer(4)
    function("size")(1, array)
    function("fetch")(1, out, array)
    assert array.tolist() == [1, 2]
    assert words(out)[0] == 9


def test_an_integer_argument_becomes_that_many_zero_bytes(module, mc, function):
    out = mc.buffer(4)
    function("fetch")(1, out, 8)
    assert words(out)[0] == 7


def test_dropping_a_handle_finishes_the_earlier_launches_too(module, mc, function):
    out = mc.buffer(4 * 64)
    first = function("count")(1, out)
    function("fetch")(1, mc.buffer(4), out)
    assert words(out)[0] == 1
    del first


def test_work_is_finished_in_order_and_only_when_its_handle_is_dropped(mc, function):
    out = mc.buffer(4 * 64)
    first = function("size")(1, out)
    second = function("count")(1, out)
    assert words(out)[0] == 0
    del second
    assert words(out)[0] == 1025
    del first
    assert words(out)[0] == 1025


def test_a_fault_looks_like_success(mc, function):
    out = mc.buffer(4)
    function("fetch")(1, out, 4)
    assert words(out)[0] == 0
    with pytest.raises(emulator.error, match="out-of-bounds"):
        mc.raise_failure()


def test_fast_math_overflows_tanh_and_hides_nan(mc, function):
    x = mc.buffer(np.array([45, 45, np.nan, np.nan], np.float32))
    function("habits")(4, x)
    assert_array_equal(np.frombuffer(x, np.float32), [np.nan, 1, 0, -1])


def test_it_refuses_what_metalcompute_refuses(module, mc, function):
    with pytest.raises(module.error, match="Could not make buffer"):
        mc.buffer(0)
    with pytest.raises(module.error, match="Unsupported input format"):
        mc.buffer(np.ones((3, 3)).T)
    with pytest.raises(module.error, match="Function not found"):
        function("missing")
    with pytest.raises(module.error, match="Buffer not found"):
        function("size")(1)
