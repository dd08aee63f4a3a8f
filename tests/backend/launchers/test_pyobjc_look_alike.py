"""The look-alike of PyObjC's Metal behaves as Metal does, and refuses what Metal would not forgive.

On a Mac, the tests that take `modules` run on the real PyObjC too.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import metalrnn as mr
from metalrnn.backend.emulator import pyobjc
from metalrnn.backend.emulator.pyobjc import Misuse

SOURCE = """#include <metal_stdlib>
using namespace metal;

[[max_total_threads_per_threadgroup(64)]]
kernel void shift_in(constant uint& digit [[buffer(0)]], device uint* out [[buffer(1)]],
                     const device uint* base [[buffer(2)]], uint i [[thread_position_in_grid]]) {
    out[i] = base[0] * out[i] + digit;
}
"""


class Gpu:
    """A device, a queue, the kernel above and buffers for it."""

    def __init__(self, metal):
        self.metal, self.device = metal, metal.MTLCreateSystemDefaultDevice()
        self.queue = self.device.newCommandQueue()
        self.library, _ = self.compile(SOURCE)
        function = self.library.newFunctionWithName_("shift_in")
        self.state, _ = self.device.newComputePipelineStateWithFunction_error_(function, None)
        (self.out, self.out_words), (self.base, self.base_words) = self.buffer(128), self.buffer(1)
        self.base_words[0] = 10

    def compile(self, source):
        options = self.metal.MTLCompileOptions.alloc().init()
        options.setFastMathEnabled_(True)
        options.setLanguageVersion_(self.metal.MTLLanguageVersion2_3)
        return self.device.newLibraryWithSource_options_error_(source, options, None)

    def buffer(self, words):
        shared = self.metal.MTLResourceStorageModeShared
        buffer = self.device.newBufferWithLength_options_(4 * words, shared)
        return buffer, np.frombuffer(buffer.contents().as_buffer(4 * words), np.uint32)

    def encoder(self):
        command_buffer = self.queue.commandBuffer()
        encoder = command_buffer.computeCommandEncoder()
        encoder.setComputePipelineState_(self.state)
        encoder.setBuffer_offset_atIndex_(self.out, 0, 1)
        encoder.setBuffer_offset_atIndex_(self.base, 0, 2)
        return command_buffer, encoder

    def encode(self, *digits, groups=1):
        command_buffer, encoder = self.encoder()
        for digit in digits:
            encoder.setBytes_length_atIndex_(np.uint32(digit).tobytes(), 4, 0)
            encoder.dispatchThreadgroups_threadsPerThreadgroup_((groups, 1, 1), (64, 1, 1))
        encoder.endEncoding()
        return command_buffer


@pytest.fixture(params=[name for name in mr.devices() if name.endswith("-direct")])
def modules(request):
    is_real = request.param == "metal-direct"
    return (sys.modules["Metal"], sys.modules["objc"]) if is_real else (pyobjc, pyobjc)


@pytest.fixture
def mac(request):
    has_modules = "modules" in request.fixturenames
    metal, objc = request.getfixturevalue("modules") if has_modules else (pyobjc, pyobjc)
    with objc.autorelease_pool():
        yield Gpu(metal)


def test_dispatches_run_in_order_and_keep_what_is_bound(modules, mac):
    first, second = mac.encode(1, 2, 3), mac.encode(4, groups=2)
    assert first.status() == mac.metal.MTLCommandBufferStatusNotEnqueued
    assert not mac.out_words.any()
    for command_buffer in (first, second):
        command_buffer.commit()
    for command_buffer in (first, second):
        command_buffer.waitUntilCompleted()
        assert command_buffer.status() == mac.metal.MTLCommandBufferStatusCompleted
        assert command_buffer.error() is None
        assert command_buffer.GPUEndTime() >= command_buffer.GPUStartTime()
    assert_array_equal(mac.out_words, np.repeat([1234, 4], 64))


def test_the_kernels_attribute_limits_its_threadgroups(modules, mac):
    assert mac.state.maxTotalThreadsPerThreadgroup() == 64


def test_errors_are_returned_and_not_raised(modules, mac):
    library, error = mac.compile(SOURCE.replace("+ digit", "+ no_such_name"))
    assert library is None and "no_such_name" in error.localizedDescription()
    assert mac.library.newFunctionWithName_("missing") is None


def test_results_are_poison_until_the_last_writer_has_been_waited_for(mac):
    first, second = mac.encode(1), mac.encode(2)
    first.commit()
    second.commit()
    assert np.isnan(mac.out_words.view(np.float32)).all() and mac.base_words[0] == 10
    first.waitUntilCompleted()
    assert second.status() == pyobjc.MTLCommandBufferStatusCommitted
    assert np.isnan(mac.out_words.view(np.float32)).all()
    second.waitUntilCompleted()
    assert_array_equal(mac.out_words, np.repeat([12, 0], 64))


def test_a_fault_fails_its_own_command_buffer_only(mac):
    faulty, sound = mac.encode(0, groups=3), mac.encode(5)
    faulty.commit()
    sound.commit()
    sound.waitUntilCompleted()
    assert faulty.status() == pyobjc.MTLCommandBufferStatusError
    assert "out-of-bounds" in faulty.error().localizedDescription()
    assert (sound.status(), mac.out_words[0]) == (pyobjc.MTLCommandBufferStatusCompleted, 5)


def in_flight(mac):
    command_buffer = mac.encode(1)
    command_buffer.commit()
    return command_buffer


def write_in_flight(mac, words):
    command_buffer = in_flight(mac)
    words[0] = 3
    command_buffer.waitUntilCompleted()


def on_another_thread(function):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(function).result()


def dispatch(encoder, threads):
    encoder.dispatchThreadgroups_threadsPerThreadgroup_((1, 1, 1), (threads, 1, 1))


MISUSES = [
    ("open encoder", lambda mac: mac.encoder()[0].commit()),
    ("open encoder", lambda mac: mac.encoder()[0].computeCommandEncoder()),
    ("left open", lambda mac: [mac.encoder(), mac.encoder()]),
    ("has ended", lambda mac: [e.endEncoding() for e in mac.encoder()[1:] * 2]),
    ("autorelease pool", lambda mac: on_another_thread(mac.queue.commandBuffer)),
    ("4 KB", lambda mac: mac.encoder()[1].setBytes_length_atIndex_(bytes(4097), 4097, 0)),
    ("fewer bytes", lambda mac: mac.encoder()[1].setBytes_length_atIndex_(bytes(4), 8, 0)),
    ("slot 31", lambda mac: mac.encoder()[1].setBuffer_offset_atIndex_(mac.out, 0, 31)),
    ("too large", lambda mac: dispatch(mac.encoder()[1], 96)),
    ("never end", lambda mac: mac.encode(1).waitUntilCompleted()),
    ("already committed", lambda mac: in_flight(mac).commit()),
    ("would block", lambda mac: [in_flight(mac) for _ in range(65)]),
    ("host wrote", lambda mac: write_in_flight(mac, mac.out_words)),
    ("host wrote", lambda mac: write_in_flight(mac, mac.base_words)),
    ("reused", lambda mac: [in_flight(mac), mac.out.reset(4, filled=True)]),
    ("0 bytes", lambda mac: mac.buffer(0)),
]


@pytest.mark.parametrize(("rule", "misuse"), MISUSES, ids=[rule for rule, _ in MISUSES])
def test_a_misuse_is_an_error(mac, rule, misuse):
    with pytest.raises(Misuse, match=rule):
        misuse(mac)
