"""The CPU device stays right and usable with many callers, forks and signals."""

import ctypes
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import metalrnn as mr
from metalrnn.backend.cpu import thread_pool, threads
from metalrnn.backend.cpu.device import CpuDevice
from metalrnn.backend.preference import preferring
from tests.backend.cpu.support import python
from tests.support import assert_same_bits, check_against_reference, random_case, run

SPLIT_BY_ROWS, SPLIT_BY_UNITS, PAIRED = (30, 32), (30, 2), (300, 1)


@pytest.fixture
def module():
    mr.set_num_threads(2)
    return mr.LSTM(24, 160, device="cpu", seed=0)


def splits(profile):
    return {name.rpartition("_")[2] for _, name in profile.kernels}


def test_eight_callers_at_once_get_the_bits_of_serial_calls(module):
    shapes = [SPLIT_BY_ROWS, SPLIT_BY_UNITS, (1, 1), (17, 9)]
    cases = [random_case(module, *shape, seed) for seed in range(12) for shape in shapes]
    with ThreadPoolExecutor(8) as executor, mr.profile() as profile:
        together = list(executor.map(lambda case: run(module, **case), cases))
    assert splits(profile) == {"serial", "rows", "units"}
    for case, got in zip(cases, together, strict=True):
        assert_same_bits(got, run(module, **case))


@pytest.mark.parametrize(
    ("shape", "count", "H", "bidirectional"),
    [
        (SPLIT_BY_ROWS, 4, 160, False),
        (SPLIT_BY_UNITS, 4, 160, False),
        (PAIRED, 2, 160, True),
        (PAIRED, 3, 425, False),
    ],
)
def test_bits_do_not_depend_on_which_threads_turn_up(
    shape, count, H, bidirectional, many_cores, monkeypatch
):
    mr.set_num_threads(count)
    module = mr.LSTM(24, H, bidirectional=bidirectional, device="cpu", seed=0)
    case = random_case(module, *shape)
    want = run(module, **case)
    monkeypatch.setattr(threads, "cores", lambda: 1)
    assert_same_bits(run(module, **case), want)

    @ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)
    def one_after_another(entry, address, workers, _):
        """The first does it all, and the others come when it is over."""
        launched.append(workers)
        for _ in range(workers):
            ctypes.CFUNCTYPE(None, ctypes.c_int64)(entry)(address)

    launched, function = [], ctypes.cast(one_after_another, ctypes.c_void_p).value
    monkeypatch.setattr(threads, "cores", lambda: 8)
    monkeypatch.setattr(thread_pool, "launch", lambda team, workers: (function, workers, 0))
    assert_same_bits(run(module, **case), want)
    assert launched


@pytest.mark.parametrize("split", ["rows", "units"])
def test_two_threads_may_compete_for_the_paired_steps_of_one_row(split, module):
    with preferring(f"lstm_forward_packed_{split}", f"lstm_backward_packed_{split}"):
        want = check_against_reference(module, 500, 1)
        for _ in range(5):
            assert_same_bits(run(module, **random_case(module, 500, 1)), want)


def test_python_runs_on_while_a_kernel_does(module):
    x = np.ones((2000, 2, 24), np.float32)
    module(x)
    usual, returned = sys.getswitchinterval(), threading.Event()
    sys.setswitchinterval(1000)  # from here on, a thread loses the GIL only by giving it up
    try:
        thread = threading.Thread(target=lambda: (module(x), returned.set()))
        thread.start()
        assert not returned.is_set()
        thread.join()
    finally:
        sys.setswitchinterval(usual)


def test_idle_threads_sleep(module, monkeypatch):
    monkeypatch.setattr(thread_pool, "_own", thread_pool._ThreadPool())
    others = {thread.id for thread in psutil.Process().threads()}
    with preferring("lstm_forward_packed_units"):
        module(random_case(module, *SPLIT_BY_UNITS)["x"])
    ours = {thread.id for thread in psutil.Process().threads()} - others

    def busy_seconds():
        return [t.user_time + t.system_time for t in psutil.Process().threads() if t.id in ours]

    time.sleep(0.2)
    before = busy_seconds()
    time.sleep(0.3)
    assert ours and sum(busy_seconds()) - sum(before) < 0.03


def test_a_call_takes_no_more_threads_than_there_are_cores(module, monkeypatch):
    asked, real = [], thread_pool.launch
    monkeypatch.setattr(threads, "cores", lambda: 3)
    monkeypatch.setattr(thread_pool, "launch", lambda *args: asked.append(args[1]) or real(*args))
    mr.set_num_threads(64)
    check_against_reference(module, *SPLIT_BY_ROWS)
    assert set(asked) == {3}


def test_the_count_is_the_one_set_or_the_environments_or_the_affinitys(monkeypatch):
    monkeypatch.delenv("METALRNN_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2, 5}, raising=False)
    monkeypatch.setattr(threads.affinity, "quota", lambda: None)
    assert mr.get_num_threads() == 3
    monkeypatch.setenv("METALRNN_NUM_THREADS", "5")
    assert mr.get_num_threads() == 5
    mr.set_num_threads(7)
    assert mr.get_num_threads() == 7


def test_a_bad_count_is_refused(monkeypatch):
    mr.set_num_threads(3)
    for count, error in (0, ValueError), (10**6, ValueError), (2.0, TypeError), (True, TypeError):
        with pytest.raises(error, match="n must be"):
            mr.set_num_threads(count)
    assert mr.get_num_threads() == 3
    mr.set_num_threads(None)
    monkeypatch.setenv("METALRNN_NUM_THREADS", "many")
    with pytest.raises(ValueError, match="METALRNN_NUM_THREADS .* got 'many'"):
        mr.get_num_threads()


def test_a_host_librarys_count_and_threads_are_used(module, many_cores, monkeypatch):
    import torch

    case = random_case(module, *SPLIT_BY_ROWS)
    want = run(module, **case)

    def run_on(team):
        module._caller.home = CpuDevice(team)
        module._caller._host_form.cache_clear()
        return run(module, **case)

    with mr.profile() as profile:
        run_on(threads.HostTeam(lambda: 1, None))
    assert splits(profile) == {"serial"}

    if "ATen parallel backend: OpenMP" in torch.__config__.parallel_info():
        monkeypatch.setattr(thread_pool, "_own", None)
    assert_same_bits(run_on(threads.HostTeam(lambda: 2, torch._C.__file__)), want)


def test_a_forked_child_runs_on_threads_of_its_own():
    assert (
        python("""
        mr.set_num_threads(2)
        lstm, x = mr.LSTM(24, 160, device="cpu"), np.ones((30, 32, 24), "f4")
        want = lstm(x)[0]
        def keep_busy():
            while True:
                lstm(x)
        threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range(5):
            if not (child := os.fork()):
                signal.alarm(60)
                os._exit(not np.array_equal(lstm(x)[0], want))
            print(os.waitpid(child, 0)[1])
    """)
        == ["0"] * 5
    )


def test_ctrl_c_stops_a_long_call_and_the_library_works_on():
    assert (
        python("""
        import sys, traceback
        lstm = mr.LSTM(1, 4096, proj_size=64, device="cpu")
        short = np.ones((3, 16, 1), "f4")
        want = lstm(short)[0]
        signal.signal(signal.SIGINT, signal.default_int_handler)
        (timer := threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))).start()
        before = time.process_time()
        try:
            lstm(np.broadcast_to(np.float32(1), (2_000_000, 1, 1)))
        except KeyboardInterrupt:
            print(time.process_time() - before < 10)  # the whole call is minutes of work
        timer.join()
        stacks = [traceback.extract_stack(frame) for frame in sys._current_frames().values()]
        print(all(entry.name != "run" for stack in stacks for entry in stack))  # no kernel runs
        print(np.array_equal(lstm(short)[0], want))
    """)
        == ["True"] * 3
    )


@pytest.mark.skipif(sys.platform != "linux", reason="macOS does not enforce RLIMIT_AS")
@pytest.mark.parametrize(
    "needs_a_thread",
    ["device.LONG_SECONDS = 0", "mr.set_num_threads(2); threads.cores = lambda: 2"],
    ids=["long call", "pool"],
)
def test_a_call_with_no_memory_for_another_thread_does_not_hang(needs_a_thread):
    assert python(f"""
        import contextlib, psutil, resource
        from metalrnn.backend.cpu import device, threads
        from metalrnn.backend.cpu import thread_pool
        mr.set_num_threads(1)
        {needs_a_thread}
        lstm, x = mr.LSTM(24, 160, device="cpu"), np.ones((4, 8, 24), "f4")
        want = [lstm(x)[0] for _ in range(4)][-1]
        thread_pool._after_fork()  # it has no threads again
        threading.Thread().start()  # leaves a stack, so the next one starts and only then fails
        time.sleep(0.2)
        signal.alarm(20)
        usual, results = resource.getrlimit(resource.RLIMIT_AS), []
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms, usual[1]))
        with contextlib.suppress(MemoryError):
            results.append(lstm(x)[0])
        resource.setrlimit(resource.RLIMIT_AS, usual)
        print(all(np.array_equal(y, want) for y in [*results, lstm(x)[0]]))
    """) == ["True"]
