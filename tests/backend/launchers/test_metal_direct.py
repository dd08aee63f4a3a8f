"""The direct launcher, on the strict look-alike of PyObjC's Metal."""

import gc
import os
import signal
import sys
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import metalrnn as mr
from metalrnn.backend.emulator import pyobjc
from metalrnn.backend.gpu.runtime import pack
from metalrnn.backend.launchers import apple, emulator_direct, metal_direct
from metalrnn.backend.resources import macos
from tests.backend.launchers.kernels import COPY, THREADS, probe, run

FLOAT = np.dtype(np.float32)
ADD = probe("y[i] += float(p.n);")
FAULTY = probe("y[i + 9999] = 1;")


@pytest.fixture
def launcher():
    return emulator_direct.open_launcher()


@pytest.fixture
def installed(monkeypatch):
    for name in ("Metal", "objc"):
        monkeypatch.setitem(sys.modules, name, pyobjc)


@pytest.fixture
def command_buffers(monkeypatch):
    """The number of dispatches in each command buffer that is committed."""
    sizes, commit = [], pyobjc.MTLCommandBuffer.commit

    def counting(self):
        sizes.append(len(self.dispatches))
        commit(self)

    monkeypatch.setattr(pyobjc.MTLCommandBuffer, "commit", counting)
    return sizes


def filled(launcher, value):
    return launcher.upload(np.full(THREADS, value), FLOAT)


def values(launcher, buffer):
    return set(launcher.read(buffer, 0, 4 * THREADS).view(FLOAT))


def test_it_opens_wherever_pyobjc_does(installed, monkeypatch):
    monkeypatch.setattr(macos, "gpu_cores", lambda: 38)
    launcher = metal_direct.open_launcher()
    assert (launcher.name, launcher.cores) == ("metal-direct", 38)
    assert_array_equal(run(launcher, COPY, groups=3, n=5), 5 + np.arange(3 * THREADS))


def test_a_missing_module_is_explained_with_its_fix(monkeypatch):
    monkeypatch.setitem(sys.modules, "Metal", None)
    with pytest.raises(mr.DeviceError, match="pip install 'pyobjc-framework-Metal"):
        metal_direct.open_launcher()


def test_a_missing_gpu_is_explained(installed, monkeypatch):
    monkeypatch.setattr(pyobjc, "MTLCreateSystemDefaultDevice", lambda: None)
    with pytest.raises(mr.DeviceError, match="no GPU"):
        metal_direct.open_launcher()


def test_a_forked_child_is_refused(installed, monkeypatch):
    launcher = metal_direct.open_launcher()
    pipeline, y = launcher.compile(ADD), filled(launcher, 0)
    monkeypatch.setattr(apple, "_user", os.getppid())
    uses = [metal_direct.open_launcher, launcher.synchronize, lambda: filled(launcher, 0)]
    uses += [lambda: values(launcher, y), lambda: launcher.launch(pipeline, 1, pack(1), [None, y])]
    for use in uses:
        with pytest.raises(mr.DeviceError, match="'metal-direct' cannot be used.*forked"):
            use()


def test_launches_share_a_command_buffer_and_only_the_first_read_waits(launcher, command_buffers):
    pipeline, y, z = launcher.compile(ADD), filled(launcher, 1), filled(launcher, 2)
    with mr.profile() as p:
        launcher.launch_each(pipeline, [(1, pack(n)) for n in range(100)], [None, y])
        launcher.launch(pipeline, 1, pack(7), [None, z])
        assert (p.commits, p.waits, p.gpu_seconds) == (0, 0, 0)
        assert (values(launcher, y), values(launcher, z)) == ({4951}, {9})
    assert (command_buffers, p.commits, p.waits) == ([101], 1, 1)
    assert p.gpu_seconds > 0


def test_a_command_buffer_ends_before_the_watchdog_without_a_wait(launcher, command_buffers):
    pipeline, y = launcher.compile(ADD), filled(launcher, 0)
    with mr.profile() as p:
        for share in (0.3, 0.3, 0.3, 0.3, 2, 0.1, 0.1):
            launcher.launch(pipeline, 1, pack(1), [None, y], share * apple.COMMAND_BUFFER_SECONDS)
        assert p.waits == 0
    assert values(launcher, y) == {7}
    assert command_buffers == [3, 1, 1, 2]


def test_a_buffer_in_flight_is_not_reused_until_it_has_landed(launcher, monkeypatch):
    monkeypatch.setattr(apple, "MAX_DISPATCHES", 2)
    pipeline, results, inputs = launcher.compile(COPY), [], set()
    for n in range(5):  # two command buffers are committed, and one is open
        x, y = filled(launcher, n), launcher.allocate(4 * THREADS)
        inputs.add(x.lease.block.buffer)
        launcher.launch(pipeline, 1, pack(10), [x, y])
        results.append(y)
        del x
    assert len(inputs) == 5
    assert [values(launcher, y) for y in results] == [{10}, {11}, {12}, {13}, {14}]
    assert filled(launcher, 0).lease.block.buffer in inputs


def test_unfinished_launches_hold_bounded_memory(launcher):
    launcher.max_held_bytes = 10 * 4 * THREADS
    pipeline, y, blocks = launcher.compile(COPY), filled(launcher, 0), set()
    for n in range(100):
        x = filled(launcher, n)
        blocks.add(x.lease.block.buffer)
        launcher.launch(pipeline, 1, pack(0), [x, y])
    assert len(blocks) <= 13 and values(launcher, y) == {99}


def test_a_full_device_finishes_its_launches_before_it_refuses(launcher, monkeypatch):
    pipeline, y = launcher.compile(COPY), filled(launcher, 0)
    launcher.launch(pipeline, 1, pack(0), [filled(launcher, 3), y])
    monkeypatch.setattr(pyobjc.MTLDevice, "newBufferWithLength_options_", lambda *_: None)
    last = filled(launcher, 4)
    assert (values(launcher, y), values(launcher, last)) == ({3}, {4})
    with pytest.raises(MemoryError, match="cannot allocate"):
        filled(launcher, 5)


def test_more_groups_than_the_stamps_had_room_for(launcher):
    assert_array_equal(run(launcher, COPY, groups=1100), np.arange(1100 * THREADS))


def test_memory_and_the_cost_of_a_launch_stay_flat_over_200_000_launches(launcher, monkeypatch):
    """The cost is counted in function calls, and memory in Python's blocks. Nothing is read."""
    ran = Counter()
    monkeypatch.setattr(pyobjc.MTLCommandQueue, "run", lambda *_: ran.update(["dispatches"]))
    pipeline, y = launcher.compile(ADD), filled(launcher, 0)
    period = apple.MAX_DISPATCHES * metal_direct.MAX_IN_FLIGHT // 2  # between two waits

    def launch(periods):
        for _ in range(periods * period // 64):
            launcher.launch_each(pipeline, [(1, pack(1))] * 64, [filled(launcher, 0), y])

    def cost_and_memory():
        events, previous = Counter(), sys.getprofile()
        gc.collect()
        sys.setprofile(lambda frame, event, argument: events.update([event]))
        launch(1)
        sys.setprofile(previous)
        gc.collect()
        return events.total(), sys.getallocatedblocks()

    launch(4)
    early_cost, early_blocks = cost_and_memory()
    launch(-(-200_000 // period))
    late_cost, late_blocks = cost_and_memory()
    launcher.synchronize()
    assert ran["dispatches"] > 200_000
    assert late_cost <= 1.01 * early_cost and late_blocks < early_blocks + 200


def test_a_failure_spoils_its_outputs_and_what_follows_from_them_and_no_more(launcher):
    copy, faulty = launcher.compile(COPY), launcher.compile(FAULTY)
    x, bad, in_flight, later, sound = (filled(launcher, n) for n in range(1, 6))
    alone = 2 * apple.COMMAND_BUFFER_SECONDS
    launcher.launch(faulty, 1, pack(0), [x, bad], alone)
    launcher.launch(copy, 1, pack(0), [bad, in_flight], alone)
    launcher.launch(copy, 1, pack(1), [x, sound], alone)
    assert (values(launcher, x), values(launcher, sound)) == ({1}, {2})
    launcher.launch(copy, 1, pack(0), [in_flight, later])
    for spoilt in (bad, in_flight, later, bad):
        with pytest.raises(mr.DeviceError, match=r"(?s)spoilt.*out-of-bounds.*probe\[test\]"):
            values(launcher, spoilt)
    del bad, in_flight, later, spoilt
    launcher.synchronize()
    assert_array_equal(run(launcher, COPY), np.arange(THREADS))


def test_synchronize_raises_a_failure_once(launcher):
    launcher.launch(launcher.compile(FAULTY), 1, pack(0), [None, filled(launcher, 0)])
    with pytest.raises(mr.DeviceError, match="command buffer failed.*out-of-bounds"):
        launcher.synchronize()
    launcher.synchronize()


def test_a_refused_pipeline_quotes_metal(launcher, monkeypatch):
    refusal = None, pyobjc.NSError("Threadgroup memory size exceeds the maximum")
    build = "newComputePipelineStateWithFunction_error_"
    monkeypatch.setattr(pyobjc.MTLDevice, build, lambda *_: refusal)
    with pytest.raises(mr.DeviceError, match="(?s)probe.*exceeds the maximum"):
        launcher.compile(COPY)


def test_a_pipeline_with_too_few_threads_is_refused(launcher, monkeypatch):
    limit = "maxTotalThreadsPerThreadgroup"
    monkeypatch.setattr(pyobjc.MTLComputePipelineState, limit, lambda _: 32)
    with pytest.raises(mr.DeviceError, match="of 64 threads.*granted 32"):
        launcher.compile(COPY)


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def run_out_of_memory():
    raise MemoryError


@pytest.mark.parametrize(
    ("owner", "method", "mishap", "error"),
    [
        (
            pyobjc.MTLComputeCommandEncoder,
            "setBytes_length_atIndex_",
            run_out_of_memory,
            MemoryError,
        ),
        (pyobjc.MTLCommandBuffer, "computeCommandEncoder", press_ctrl_c, KeyboardInterrupt),
        (pyobjc.MTLCommandBuffer, "commit", press_ctrl_c, KeyboardInterrupt),
        (pyobjc.MTLCommandBuffer, "waitUntilCompleted", press_ctrl_c, KeyboardInterrupt),
    ],
)
def test_an_interrupted_read_neither_loses_nor_repeats_a_launch(
    launcher, monkeypatch, owner, method, mishap, error
):
    y, original = filled(launcher, 0), getattr(owner, method)
    launcher.launch_each(launcher.compile(ADD), [(1, pack(1)), (1, pack(10))], [None, y])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(error):
            patch.setattr(owner, method, lambda *arguments: (original(*arguments), mishap())[0])
            values(launcher, y)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert values(launcher, y) == {11}
