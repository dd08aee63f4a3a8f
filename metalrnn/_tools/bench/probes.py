"""Measures of our own steadiness, with no peer. All but `startup` run in a worker."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time

import numpy as np

import metalrnn as mr
from metalrnn._tools.bench import memory
from metalrnn._tools.bench.cases import FORECAST
from metalrnn._tools.bench.workers import WorkerError, environment

CALLS = 100_000

_PROGRAM = """
import numpy as np
import metalrnn as mr

lstm = mr.LSTM({case.I}, {case.H}, device={device!r})
x = np.ones(({case.T}, {case.B}, {case.I}), np.float32)
"""
_INFER = "lstm(x)"
_TRAIN = "y, _, tape = lstm.forward(x); lstm.backward(tape, y)"


def startup(device: str, training: bool) -> tuple[float, float]:
    """Seconds from a process's start to its first result: with no compiled kernels, and with."""
    program = _PROGRAM.format(case=FORECAST, device=device) + (_TRAIN if training else _INFER)
    with tempfile.TemporaryDirectory() as cache:
        # NVIDIA's driver has a cache of its own.
        settings = environment() | {"METALRNN_CACHE_DIR": cache, "CUDA_CACHE_PATH": cache}
        first, *later = (_seconds_to_result(program, settings) for _ in range(3))
    return first, min(later)


def _seconds_to_result(program: str, settings: dict[str, str]) -> float:
    command = [sys.executable, "-P", "-c", program + "\nimport time; print(time.time())"]
    start = time.time()
    done = subprocess.run(command, env=settings, capture_output=True, text=True)
    if done.returncode:
        raise WorkerError(f"status {done.returncode}: {done.stderr.strip()[-300:]}")
    return float(done.stdout) - start


def growth_over_calls() -> int:
    """The bytes that resident memory gains over calls of varying shape, one in ten training."""
    rng = np.random.default_rng(0)
    lstm = mr.LSTM(5, 12, device="cpu")
    x = rng.standard_normal((32, 24, 5), np.float32)

    def run(count: int) -> None:
        for n in range(count):
            part = x[: rng.integers(1, 33), : rng.integers(1, 25)]
            if n % 10:
                lstm(part)
            else:
                y, _, tape = lstm.forward(part)
                lstm.backward(tape, y)

    run(10)  # loads the kernels, whose passing peak would hide a later growth
    return memory.resident_growth(lambda: run(CALLS), warm_up=lambda: run(CALLS // 20))


def idle_load() -> float:
    """The cores that this process keeps busy in the second after a call."""
    mr.LSTM(FORECAST.I, FORECAST.H, device="cpu")(np.ones((FORECAST.T, FORECAST.B, FORECAST.I)))
    start = time.process_time()
    time.sleep(1)
    return time.process_time() - start


def interrupt_latency() -> float:
    """Seconds from Ctrl-C to KeyboardInterrupt in a long call: the worst of three."""
    lstm = mr.LSTM(8, 1024, device="cpu")
    x = np.ones((20_000, 8, 8), np.float32)
    before, _ = lstm(x[:3])
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background processes ignore it
    latencies = []
    for delay in (0.1, 0.25, 0.4):
        timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))
        pressed = time.perf_counter() + delay
        try:
            timer.start()
            lstm(x)
            timer.cancel()
            raise RuntimeError("the long call ended before it was interrupted")
        except KeyboardInterrupt:
            latencies.append(time.perf_counter() - pressed)
        if not np.array_equal(lstm(x[:3])[0], before):
            raise RuntimeError("a call after Ctrl-C gave another result")
    return max(latencies)
