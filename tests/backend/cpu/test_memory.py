"""What the CPU device allocates, and what it keeps for later calls."""

import tracemalloc

import numpy as np
import psutil
import pytest

import metalrnn as mr
from metalrnn.backend.cpu import memory
from tests.backend.cpu.support import python
from tests.support import check_against_reference


def test_running_out_of_memory_is_a_memory_error_and_the_library_works_on(monkeypatch):
    module = mr.LSTM(24, 160, device="cpu", seed=0)
    with monkeypatch.context() as patch:
        memory.pool.trim(0)
        patch.setattr(memory.memory, "PHYSICAL_BYTES", 200_000)  # enough for the results alone
        with pytest.raises(MemoryError, match="scratch"):
            module(np.ones((2, 64, 24), np.float32))
    check_against_reference(module, 2, 64)


@pytest.mark.parametrize("size", [memory.POOLED_BYTES + 1000, 5 << 20, 33 << 20])
def test_an_array_is_reused_only_once_its_last_view_is_gone(size):
    first = memory.result_bytes(size)
    address, view = first.ctypes.data, first[5::4096]
    assert (first.size, address % 128) == (size, 0)
    view[:] = 7
    del first
    second = memory.result_bytes(size)
    second[5::4096] = 8
    assert (view == 7).all()
    del view
    in_its_place = np.ones(size, np.uint8)  # where malloc would put it, had it been freed
    assert memory.result_bytes(size - 100).ctypes.data == address != in_its_place.ctypes.data


def test_dropped_arrays_of_many_sizes_keep_no_more_than_the_pools_limit(rng, monkeypatch):
    memory.pool.trim(0)
    monkeypatch.setattr(memory.pool, "limit", 64 << 20)
    tracemalloc.start()
    try:
        arrays = [memory.result_bytes(int(2**power)) for power in rng.uniform(20, 24, 100)]
        in_use = tracemalloc.get_traced_memory()[0]
        del arrays
        assert 32 << 20 < tracemalloc.get_traced_memory()[0] < 65 << 20 < in_use / 2
    finally:
        tracemalloc.stop()


def test_a_child_forked_while_a_thread_holds_the_pool_can_use_it():
    assert python("""
        from metalrnn.backend.cpu import memory
        thread = threading.Thread(target=memory.pool._lock.acquire)
        thread.start()
        thread.join()
        if (child := os.fork()) == 0:
            signal.alarm(20)
            os._exit(memory.result_bytes(1 << 20).size != 1 << 20)
        print(os.waitpid(child, 0)[1])
    """) == ["0"]


def peak_floats(call):
    call()
    memory.pool.trim(0)
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1] / 4
    finally:
        tracemalloc.stop()


def test_inference_scratch_does_not_grow_with_the_length():
    lstm = mr.LSTM(8, 16, bidirectional=True, device="cpu")
    lengths = 1024, 96 * 1024  # the pool does not round their y up
    inputs = [np.ones((T, 2, 8), np.float32) for T in lengths]
    short, long = (peak_floats(lambda x=x: lstm(x)) - len(x) * 2 * 32 for x in inputs)
    assert long <= short + 4096


def test_training_keeps_under_eight_floats_a_token_and_unit():
    mr.set_num_threads(2)
    T, B, H = 365, 64, 64
    lstm, x = mr.LSTM(8, H, device="cpu"), np.ones((T, B, 8), np.float32)

    def step():
        y, _, tape = lstm.forward(x)
        lstm.backward(tape, np.ones_like(y))

    assert peak_floats(step) / (T * B * H) <= 8


def test_memory_is_flat_over_calls_of_varying_shape(rng):
    lstm, x = mr.LSTM(3, 5, device="cpu"), np.ones((40, 200, 3), np.float32)

    def resident_after(calls):
        for T, B in rng.integers(1, (40, 200), (calls, 2)):
            lstm(x[:T, :B])
        return psutil.Process().memory_info().rss

    warm = resident_after(1500)
    assert resident_after(5000) - warm < 2**21
