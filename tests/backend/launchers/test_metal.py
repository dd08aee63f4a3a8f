"""The Metal launcher against a module with metalcompute's API and nothing more."""

import os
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
from metalrnn.backend.gpu import catalog
from metalrnn.backend.launchers import apple, metal, pipeline_trial
from metalrnn.backend.resources import macos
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


def test_a_refused_pipeline_is_called_that_and_names_the_kernel(module):
    def refuse(*arguments):
        raise module.error("Cannot create command encoder")

    module.dispatch = refuse
    with pytest.raises(mr.DeviceError, match="probe.*Metal refused to build its pipeline"):
        run(metal.open_launcher(), COPY)


@pytest.fixture
def installed(monkeypatch, tmp_path):
    """Installs a metalcompute, with some more code of its own, that child processes find too."""

    def install(code):
        start = "from metalrnn.backend.emulator import *\n"
        (tmp_path / "metalcompute.py").write_text(start + code)

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(pipeline_trial, "cache_dir", lambda topic: tmp_path)
    monkeypatch.setitem(sys.modules, "metalcompute", None)  # so that the old entry is restored
    del sys.modules["metalcompute"]
    return install


SHUFFLE = probe("y[i] = simd_shuffle_xor(x[i], 1);")

# Only a child changes the emulator, which this process shares with other tests.
IN_A_CHILD = """
import os
from metalrnn.backend import emulator
if os.getpid() != {parent}:
    open({log!r}, "a").write("x")
    {action}
"""


@pytest.mark.parametrize("aborts", [False, True])
def test_a_kernel_that_is_not_portable_is_tried_in_a_child_once_for_each_macos(
    installed, tmp_path, monkeypatch, aborts
):
    log = tmp_path / "children"
    action = "emulator.Function.__call__ = lambda *_: os._exit(134)" if aborts else "pass"
    installed(IN_A_CHILD.format(parent=os.getpid(), log=str(log), action=action))
    for version, children in (("15.0", "x"), ("15.0", "x"), ("15.1", "xx")):
        monkeypatch.setattr(macos, "version", lambda version=version: version)
        launcher = metal.open_launcher()
        if aborts:
            with pytest.raises(mr.DeviceError, match="(?s)probe.*Metal refused to build"):
                run(launcher, SHUFFLE)
        else:
            assert_array_equal(run(launcher, SHUFFLE), np.arange(THREADS) ^ 1)
        assert_array_equal(run(launcher, COPY), np.arange(THREADS))
        assert log.read_text() == children


def test_a_child_that_cannot_start_gives_no_verdict(installed, tmp_path):
    log = tmp_path / "children"
    installed(IN_A_CHILD.format(parent=os.getpid(), log=str(log), action="os._exit(1)"))
    for _ in range(2):
        assert_array_equal(run(metal.open_launcher(), SHUFFLE), np.arange(THREADS) ^ 1)
    assert log.read_text() == "xx"


def test_the_variants_that_are_tried_in_a_child_are_those_that_the_planner_can_do_without():
    for shader in catalog.variants():
        is_optional = "resident" in shader.name or "simdgroup" in shader.name
        assert shader.is_portable() != is_optional, shader.name


@pytest.mark.filterwarnings("error")
def test_the_warning_of_its_import_is_silenced(installed):
    text = "builtin type metalcompute_device has no __module__ attribute"
    installed(f"import warnings; warnings.warn({text!r}, DeprecationWarning)")
    assert metal.open_launcher().name == "metal"


def test_the_core_count_is_the_systems(module, monkeypatch):
    monkeypatch.setattr(macos, "gpu_cores", lambda: 38)
    assert metal.open_launcher().cores == 38


def test_each_launch_counts_as_a_commit_and_a_wait(module):
    launcher = metal.open_launcher()
    with mr.profile() as p:
        for _ in range(3):
            run(launcher, COPY)
    assert (p.commits, p.waits) == (3, 3)


def test_a_forked_child_is_refused(module, monkeypatch):
    launcher = metal.open_launcher()
    pipeline = launcher.compile(COPY)
    monkeypatch.setattr(apple, "_user", os.getppid())
    for use in (metal.open_launcher, lambda: launcher.launch(pipeline, 1, bytes(4), [])):
        with pytest.raises(mr.DeviceError, match="'metal' cannot be used.*forked.*'spawn'"):
            use()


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
    assert "'metal-direct'" in str(caught[0].message)
