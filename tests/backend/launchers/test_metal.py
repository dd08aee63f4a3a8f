"""The Metal launcher against a module with metalcompute's API and nothing more."""

import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import metalrnn as mr
from metalrnn.backend import emulator
from metalrnn.backend.launchers import metal
from tests.backend.launchers.kernels import COPY, THREADS, probe, run


class Metalcompute:
    """Tests replace `edit`, which sees each source, and `dispatch`, which sees each launch."""

    error = emulator.error
    get_devices = staticmethod(emulator.get_devices)

    def edit(self, source):
        return source

    def dispatch(self, function, count, *buffers):
        return function(count, *buffers)

    def Device(self):
        device = emulator.Device()

        def function(kernel, name):
            return lambda *arguments: self.dispatch(kernel.function(name), *arguments)

        def kernel(source):
            compiled = device.kernel(self.edit(source))
            return SimpleNamespace(function=lambda name: function(compiled, name))

        return SimpleNamespace(kernel=kernel, buffer=device.buffer)


@pytest.fixture
def module(monkeypatch):
    monkeypatch.setitem(sys.modules, "metalcompute", Metalcompute())
    return sys.modules["metalcompute"]


def test_metal_opens_wherever_metalcompute_does(module):
    launcher = metal.open_launcher()
    assert (launcher.name, launcher.description) == ("metal", module.get_devices()[0].deviceName)
    assert_array_equal(run(launcher, COPY, groups=3, n=5), 5 + np.arange(3 * THREADS))


def test_a_missing_module_is_explained_with_its_fix(monkeypatch):
    monkeypatch.setitem(sys.modules, "metalcompute", None)
    with pytest.raises(mr.DeviceError, match=r"pip install 'metalrnn\[metal\]'"):
        metal.open_launcher()


def test_a_missing_gpu_is_explained(module):
    module.Device = lambda: emulator.Device(1)
    with pytest.raises(mr.DeviceError, match="no Metal GPU"):
        metal.open_launcher()


@pytest.mark.parametrize(
    ("dispatch", "report"),
    [
        (lambda function, count, *buffers: None, "0 of its 3"),
        (lambda function, count, *buffers: function(count - THREADS, *buffers), "2 of its 3"),
    ],
    ids=["dropped", "killed"],
)
def test_an_unfinished_launch_raises_even_after_one_that_left_stamps(module, dispatch, report):
    launcher = metal.open_launcher()
    run(launcher, COPY, groups=3)
    module.dispatch = dispatch
    with pytest.raises(mr.DeviceError, match=rf"probe\[test\] did not finish.*{report}"):
        run(launcher, COPY, groups=3)
    del module.dispatch
    assert_array_equal(run(launcher, COPY), np.arange(THREADS))


def test_a_fault_that_metalcompute_hides_raises(module):
    with pytest.raises(mr.DeviceError, match="did not finish"):
        run(metal.open_launcher(), probe("y[i + 9999] = 1;"))


def test_a_smaller_threadgroup_than_was_asked_for_raises(module):
    module.edit = lambda source: source.replace("threadgroup(MR_THREADS)", "threadgroup(32)")
    with pytest.raises(mr.DeviceError, match="of 64 threads.*granted 32"):
        run(metal.open_launcher(), COPY)


def test_a_pipeline_error_names_the_kernel(module):
    def refuse(*arguments):
        raise module.error("Cannot create pipeline state")

    module.dispatch = refuse
    with pytest.raises(mr.DeviceError, match="probe.*Cannot create pipeline state"):
        run(metal.open_launcher(), COPY)


def test_one_launch_is_in_flight_at_a_time(module):
    in_flight, seen = [], []

    def dispatch(function, *arguments):
        in_flight.append(function)
        time.sleep(0.002)
        seen.append(len(in_flight))
        function(*arguments)
        in_flight.pop()

    module.dispatch = dispatch
    launcher = metal.open_launcher()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: run(launcher, COPY), range(12)))
    assert seen == [1] * 12


def test_the_leak_is_warned_of_once(module, monkeypatch):
    monkeypatch.setattr(metal, "LAUNCHES_BEFORE_WARNING", 3)
    launcher, counts = metal.open_launcher(), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(7):
            run(launcher, COPY)
            counts.append(len(caught))
    assert counts == [0, 0, 1, 1, 1, 1, 1]
    assert "keeps every command buffer" in str(caught[0].message)
