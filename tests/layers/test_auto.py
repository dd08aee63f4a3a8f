"""What "auto" picks, on a pretend Mac whose metalcompute and PyObjC are the emulator's."""

import itertools
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

import metalrnn as mr
from metalrnn import shaders
from metalrnn._tools.cli import main
from metalrnn.backend import emulator, registry, selfcheck
from metalrnn.backend.emulator import pyobjc
from metalrnn.backend.gpu import tune_launchers
from metalrnn.backend.resources import launcher_choice, macos, tuning
from tests.support import check_against_reference


@pytest.fixture
def new_process(monkeypatch, tmp_path):
    """Forgets the open devices, at the start and whenever it is called."""
    monkeypatch.setattr(registry, "_AUTO_CANDIDATES", ("metal", "metal-direct"))
    monkeypatch.setitem(sys.modules, "Metal", None)
    monkeypatch.setattr(tuning, "cache_dir", lambda topic: tmp_path)
    monkeypatch.setattr(selfcheck, "cache_dir", lambda topic: tmp_path)

    def forget():
        monkeypatch.setattr(registry, "_opened", {})

    forget()
    return forget


@pytest.fixture
def mac(new_process, monkeypatch):
    monkeypatch.setitem(sys.modules, "metalcompute", emulator)
    return new_process


@pytest.fixture
def with_pyobjc(mac, monkeypatch):
    for name in ("Metal", "objc"):
        monkeypatch.setitem(sys.modules, name, pyobjc)


def devices_used(module, T, B):
    with mr.profile() as p:
        module(np.ones((T, B, module.input_size), np.float32))
    return {device for device, _ in p.kernels}


def test_without_a_gpu_it_is_the_cpu_and_metal_is_refused(new_process, monkeypatch):
    monkeypatch.setitem(sys.modules, "metalcompute", None)
    assert "emulator" in mr.devices() and "metal" not in mr.devices()
    assert mr.LSTM(3, 4).device == "cpu"
    with pytest.raises(mr.DeviceError, match="pip install"):
        mr.LSTM(3, 4, device="metal")


def test_a_passed_self_check_is_remembered_until_the_shaders_or_macos_change(mac, monkeypatch):
    def launches_at_start():
        mac()
        with mr.profile() as p:
            assert mr.LSTM(3, 4).device == "metal"
        return p.launches

    assert launches_at_start() > 0
    assert launches_at_start() == 0
    monkeypatch.setattr(shaders, "digest", lambda: "edited")
    assert launches_at_start() > 0
    monkeypatch.setattr(macos, "version", lambda: "99.1 (99B1)")
    assert launches_at_start() > 0


def test_the_direct_launcher_is_taken_where_metalcompute_is_missing(mac, with_pyobjc, monkeypatch):
    assert mr.LSTM(3, 4).device == "metal"
    mac()
    monkeypatch.setitem(sys.modules, "metalcompute", None)
    assert mr.LSTM(3, 4).device == "metal-direct"
    with pytest.raises(mr.DeviceError, match="metalcompute cannot be imported"):
        mr.LSTM(3, 4, device="metal")


def test_the_direct_launcher_is_taken_where_it_was_measured_to_win(mac, with_pyobjc, monkeypatch):
    def chosen_after(gpu, winner):
        launcher_choice.save(gpu, winner)
        mac()
        return mr.LSTM(3, 4).device

    this_gpu = registry.get("metal").description
    assert chosen_after("another Mac's GPU", "metal-direct") == "metal"
    assert chosen_after(this_gpu, "metal") == "metal"
    assert chosen_after(this_gpu, "metal-direct") == "metal-direct"
    assert mr.LSTM(3, 4, device="metal").device == "metal"
    monkeypatch.setitem(sys.modules, "Metal", None)
    assert chosen_after(this_gpu, "metal-direct") == "metal"


@pytest.mark.parametrize(
    ("counter", "winner"), [("commits", "metal-direct"), ("gpu_seconds", "metal")]
)
def test_tune_times_both_launchers_and_auto_follows(mac, with_pyobjc, monkeypatch, counter, winner):
    """The clock is a count that only one launcher runs up much."""
    ticks = itertools.count()
    monkeypatch.setattr(tune_launchers, "SHAPES", [(5, 2, 6)])
    monkeypatch.setattr(selfcheck, "failure", lambda device: None)
    monkeypatch.setattr("metalrnn._tools.cli.tune._tune_gpu", lambda device, seconds: None)
    with mr.profile() as p:
        clock = SimpleNamespace(perf_counter=lambda: getattr(p, counter) + 1e-9 * next(ticks))
        monkeypatch.setattr(tune_launchers, "time", clock)
        result = CliRunner().invoke(main, ["tune"])
    assert result.exit_code == 0, result.output
    assert f"the launcher for 'auto': {winner} in" in result.stdout
    assert f"Tuning {winner}:" in result.stdout
    mac()
    assert mr.LSTM(3, 4).device == winner


def test_a_launcher_that_fails_the_self_check_cannot_win(mac, with_pyobjc, monkeypatch):
    monkeypatch.setattr(tune_launchers, "SHAPES", [(5, 2, 6)])
    monkeypatch.setattr(selfcheck, "failure", lambda d: "wrong" if "direct" in d.name else None)
    timing = tune_launchers.compare(*map(registry.get, registry.METALS))
    assert (list(timing.seconds), timing.winner) == (["metal"], "metal")


@pytest.mark.filterwarnings("ignore:device .metal. will do without")
def test_a_gpu_that_drops_launches_is_not_trusted(mac, monkeypatch):
    monkeypatch.setattr(emulator.Function, "__call__", lambda *arguments: None)
    for _ in range(2):  # a failure is not remembered as a pass
        mac()
        with pytest.warns(RuntimeWarning, match="'metal' failed its self-check.*did not finish"):
            module = mr.LSTM(3, 4)
        assert module.device == "cpu"
    check_against_reference(module, T=5, B=2)
    with pytest.raises(mr.DeviceError, match="did not finish"):
        devices_used(mr.LSTM(3, 4, device="metal"), T=5, B=2)


def test_a_gpu_with_wrong_answers_is_not_trusted(mac, monkeypatch):
    gpu = registry.get("metal")
    download = gpu.download
    monkeypatch.setattr(gpu, "download", lambda array: download(array) * 1.001)
    with pytest.warns(RuntimeWarning, match="y is off by"):
        assert mr.GRU(3, 4).device == "cpu"


def test_each_call_goes_where_it_should_be_faster(mac, monkeypatch):
    module, gpu = mr.LSTM(3, 4), registry.get("metal")
    assert devices_used(module, T=5, B=2) == {"cpu"}
    assert devices_used(mr.LSTM(3, 4, device="metal"), T=5, B=2) == {"metal"}

    monkeypatch.setattr(gpu, "estimate_seconds", lambda spec, T, B, training: float(T < 6))
    assert devices_used(module, T=6, B=2) == {"metal"}
    check_against_reference(module, T=6, B=2)
    monkeypatch.setattr(gpu.launcher, "max_buffer_bytes", 4096)
    assert devices_used(module, T=600, B=2) == {"cpu"}


@pytest.mark.parametrize(("recompute", "used"), [(False, "cpu"), (True, "metal")])
def test_recompute_keeps_a_long_call_on_the_gpu(mac, monkeypatch, recompute, used):
    module, gpu = mr.LSTM(3, 4), registry.get("metal")
    monkeypatch.setattr(gpu, "estimate_seconds", lambda *_: 0.0)
    monkeypatch.setattr(gpu.launcher, "max_buffer_bytes", 2**16)
    with mr.profile() as p:
        module.forward(np.ones((400, 2, 3), np.float32), recompute=recompute)
    assert {name for name, _ in p.kernels} == {used}
