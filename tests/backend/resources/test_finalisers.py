"""A signal that is waiting when our memory is dropped still reaches the program."""

import _thread
import gc
import signal
import sys
import threading
from functools import partial
from operator import call

import numpy as np
import pytest

import metalrnn as mr
from metalrnn.backend.resources.finalisers import when_dropped


@pytest.fixture(autouse=True)
def usual_ctrl_c():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def drop_after_a_signal(things):
    """No bytecode runs between the two, as when the signal comes during another library's call."""
    list(map(call, [partial(_thread.interrupt_main, signal.SIGINT), things.clear]))
    sys.is_finalizing()


@pytest.mark.parametrize("T", [100, 2100], ids=["pooled", "large"])
def test_ctrl_c_is_not_lost_when_a_layers_output_is_dropped(T):
    outputs = [mr.LSTM(3, 64, device="cpu")(np.ones((T, 65, 3), np.float32))[0]]
    with pytest.raises(KeyboardInterrupt):
        drop_after_a_signal(outputs)


def test_ctrl_c_is_not_lost_when_a_tensor_is_dropped(device):
    tensors = [mr.ones((700, 500), device=device)]
    with pytest.raises(KeyboardInterrupt):
        drop_after_a_signal(tensors)


def test_every_function_is_still_called_and_the_signal_comes_once():
    called = []
    tokens = [when_dropped(lambda n: called.append(n), n) for n in range(100)]
    with pytest.raises(KeyboardInterrupt):
        drop_after_a_signal(tokens)
    assert sorted(called) == list(range(100))


def test_a_handler_runs_once_and_its_own_exception_arrives():
    calls = []

    def handler(*_):
        calls.append(None)
        sys.exit(143)

    signal.signal(signal.SIGINT, handler)
    with pytest.raises(SystemExit) as caught:
        drop_after_a_signal([when_dropped(int)])
    assert (len(calls), caught.value.code, caught.value.__context__) == (1, 143, None)


def test_a_signal_during_the_function_arrives_too():
    with pytest.raises(KeyboardInterrupt):
        when_dropped(signal.raise_signal, signal.SIGINT)
        sys.is_finalizing()


def test_another_threads_error_is_reported_there(monkeypatch):
    reported = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: reported.append(report.exc_type))
    thread = threading.Thread(target=[when_dropped(divmod, 1, 0)].clear)
    thread.start()
    thread.join()
    assert reported == [ZeroDivisionError]


def test_a_token_in_a_cycle_calls_its_function_once():
    called = []
    cycle = [when_dropped(called.append, 7)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    gc.collect()
    assert called == [7]
