import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from metalrnn._tools.bench import memory, plan
from metalrnn._tools.bench.workers import WorkerError, Workers, environment


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def status(pid):
    try:
        return psutil.Process(pid).status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_DEAD


def has_ended(pid):
    return status(pid) in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)


def test_only_the_worker_in_use_is_awake():
    with Workers() as workers:
        first, second = workers.call("a", os.getpid), workers.call("b", os.getpid)
        eventually(lambda: status(first) == psutil.STATUS_STOPPED)
        assert workers.call("a", os.getpid) == first
        eventually(lambda: status(second) == psutil.STATUS_STOPPED)
    assert has_ended(first) and has_ended(second)


def test_a_worker_that_prints_raises_or_dies_can_be_called_again():
    with Workers() as workers:
        assert workers.call("a", os.write, 1, b"noise\n") == 6
        with pytest.raises(WorkerError, match="ValueError: invalid literal"):
            workers.call("a", int, "x")
        with pytest.raises(WorkerError, match="ended with status 7"):
            workers.call("a", os._exit, 7)
        assert workers.call("a", int, "5") == 5


def test_all_libraries_get_our_thread_count(monkeypatch):
    monkeypatch.setenv("METALRNN_NUM_THREADS", "3")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert environment("torch")["OMP_NUM_THREADS"] == "3"
    assert environment(plan.OVERSUBSCRIBED)["METALRNN_NUM_THREADS"] == "12"


PARENT = """
import os, signal, time
from metalrnn._tools.bench.workers import Workers
signal.signal(signal.SIGINT, signal.default_int_handler)
with Workers() as workers:
    print(workers.call("stopped", os.getpid), workers.call("busy", os.getpid), flush=True)
    while True:
        workers.call("busy", time.sleep, 0.2)
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_worker_outlives_its_parent(how):
    options = {"stdout": subprocess.PIPE, "env": environment(), "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", PARENT], **options) as parent:
        try:
            stopped, busy = map(int, parent.stdout.readline().split())
            eventually(lambda: status(stopped) == psutil.STATUS_STOPPED)
        finally:
            os.killpg(parent.pid, how)  # as a terminal does
    eventually(lambda: has_ended(stopped) and has_ended(busy))


def measure_after_a_higher_peak():
    np.ones(60_000_000, np.uint8)
    return memory.resident_growth(lambda: b"x" * 20_000_000), memory.resident_growth(list)


def test_memory_is_seen_below_an_earlier_peak():
    with Workers() as workers:
        some, none = workers.call("a", measure_after_a_higher_peak)
    assert some == pytest.approx(20e6, rel=0.2)
    assert none < 2e6
