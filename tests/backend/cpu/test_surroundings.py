"""The CPU device under gevent, OpenMP's binding and a container's CPU limit."""

import os
import subprocess
import sys

import pytest

import metalrnn as mr
from metalrnn.backend.cpu import affinity, threads
from tests.backend.cpu.support import python

PATCH, IMPORT = "from gevent import monkey; monkey.patch_all()", "import metalrnn as mr"
UNDER_GEVENT = """
import _thread, signal, time, gevent, numpy as np
from metalrnn.backend.cpu import threads
threads.cores = lambda: 2
mr.set_num_threads(2)
signal.alarm(240)
lstm = mr.LSTM(24, 160, device="cpu", seed=0)
x = np.random.default_rng(0).standard_normal((30, 32, 24), "f4")
calls = gevent.joinall([gevent.spawn(lstm, x) for _ in range(3)], raise_error=True)
results = [lstm(x)[0], *(call.value[0] for call in calls)]
print(_thread._count())
mr.set_num_threads(1)
print(all(abs(y - lstm(x)[0]).max() < 1e-6 for y in results))

def long_call():
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    before = time.process_time()
    try:
        large(np.broadcast_to(np.float32(1), (500_000, 1, 1)))
    except KeyboardInterrupt:
        print(time.process_time() - before < 10)  # the whole call is far more work

large = mr.LSTM(1, 4096, proj_size=64, device="cpu")
large(np.ones((3, 1, 1), "f4"))
gevent.spawn(long_call).get()
"""


@pytest.mark.parametrize("start", [(PATCH, IMPORT), (IMPORT, PATCH)], ids=["before", "after"])
def test_calls_return_and_can_be_interrupted_when_gevent_patches_threads(start):
    command = [sys.executable, "-c", "\n".join([*start, UNDER_GEVENT])]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.stdout.split() == ["1", "True", "True"], done.stderr


@pytest.mark.skipif(
    sys.platform != "linux" or threads.cores() < 2, reason="binding needs Linux and two cores"
)
def test_all_cores_are_used_when_openmp_has_bound_the_main_thread(monkeypatch):
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    monkeypatch.setenv("OMP_PLACES", "threads")
    counts = python("""
        import ctypes, importlib.util, pathlib, psutil
        from metalrnn.backend.cpu import threads
        torch = pathlib.Path(importlib.util.find_spec("torch").origin).parent
        ctypes.CDLL(next(torch.parent.glob("torch*/**/libgomp*"), "libgomp.so.1"))
        print(len(os.sched_getaffinity(0)), threads.cores())
        mr.set_num_threads(2)
        lstm = mr.LSTM(24, 160, device="cpu")
        before = {thread.id for thread in psutil.Process().threads()}
        lstm(np.ones((30, 32, 24), "f4"))
        (worker,) = {thread.id for thread in psutil.Process().threads()} - before
        for _ in range(1000):  # a call does not wait for a worker to start
            if len(os.sched_getaffinity(worker)) == 1:
                time.sleep(0.01)
        print(len(os.sched_getaffinity(worker)), len(os.sched_getaffinity(0)))
    """)
    cores = len(os.sched_getaffinity(0))
    assert [*map(int, counts)] == [1, threads.cores(), cores, 1]


@pytest.mark.parametrize(
    ("files", "count"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "10000 100000\n"}, 1),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu.max": "6400000 100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
        ({}, 8),
    ],
)
def test_the_default_count_follows_a_containers_limit(
    files, count, many_cores, tmp_path, monkeypatch
):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.delenv("METALRNN_NUM_THREADS", raising=False)
    monkeypatch.setattr(threads.macos, "performance_cores", lambda: None)
    monkeypatch.setattr(affinity, "_CGROUP", tmp_path)
    monkeypatch.setattr(affinity, "quota", affinity.quota.__wrapped__)
    assert mr.get_num_threads() == count
