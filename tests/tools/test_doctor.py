"""`metalrnn doctor` passes sound devices, and says what is wrong with others."""

import json
import sys

import pytest
from click.testing import CliRunner

import metalrnn as mr
from metalrnn._tools import doctor as _doctor
from metalrnn._tools.cli import main
from metalrnn._tools.fuzz import known_faults
from metalrnn.backend import registry
from metalrnn.backend.gpu import catalog

# A metalcompute for the doctor and its child process. Its compiler first applies `edit`.
MODULE = """
from metalrnn.backend import emulator
from metalrnn.backend.emulator import error, get_devices

class Device(emulator.Device):
    def kernel(self, source):
        return super().kernel({edit})
"""


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(_doctor, "FUZZ_CASES", 1)


@pytest.fixture
def faulty_mac(monkeypatch, tmp_path):
    """Runs the doctor on "metal" alone, with two shaders and the known faults about NaN."""

    def examine(edit, *options):
        (tmp_path / "metalcompute.py").write_text(MODULE.format(edit=edit))
        return CliRunner().invoke(main, ["doctor", *options])

    two = [shader for shader in catalog.variants() if shader.entry in ("dropout", "lstm_gates")]
    about_nan = {title: case for title, case in known_faults.CASES.items() if "NaN" in title}
    monkeypatch.setattr(catalog, "variants", lambda: two)
    monkeypatch.setattr(known_faults, "CASES", about_nan)
    monkeypatch.setattr(registry, "NAMES", ("metal",))
    monkeypatch.setattr(registry, "_opened", {})
    monkeypatch.syspath_prepend(tmp_path)
    real = sys.modules.pop("metalcompute", None)
    yield examine
    sys.modules.pop("metalcompute", None)
    if real is not None:
        sys.modules["metalcompute"] = real


def by_name(checks):
    return {check["name"]: check for check in checks}


def test_present_devices_pass_and_missing_ones_come_with_their_fix():
    result = CliRunner().invoke(main, ["doctor", "--json"])
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert report["ok"]
    assert list(report["devices"]) == list(registry.NAMES)
    for name, checks in report["devices"].items():
        if name in mr.devices():
            assert {check["status"] for check in checks} == {"ok"}
            assert by_name(checks).keys() >= {"founding cases", "NaN", "fuzz"}
        else:
            assert checks[0]["status"] == "missing"
            assert "run: " in checks[0]["summary"]
    emulator, count = by_name(report["devices"]["emulator"]), len(catalog.variants())
    assert emulator["shaders"]["summary"] == f"{count} of {count} compile"
    assert emulator["threadgroups"]["summary"].startswith(f"{count} of {count} ")
    assert float(emulator["launch cost"]["summary"].split()[0]) > 0


def test_the_table_is_followed_by_the_compilers_whole_message(faulty_mac):
    result = faulty_mac(
        "source.replace('absorb(0,', 'first_slip(0,').replace('>> 8', '>> last_slip')"
    )
    assert result.exit_code == 1
    table, _, messages = result.stdout.partition("metal, shaders:")
    assert "metal     shaders         FAILED   1 of 2 compile" in table
    assert "dropout.metal" in messages
    assert "first_slip" in messages
    assert "last_slip" in messages


def test_a_message_that_every_shader_gets_is_shown_once(faulty_mac):
    result = faulty_mac("'#error broken header'")
    assert "0 of 2 compile" in result.stdout
    assert result.stdout.count("metal, shaders:") == 1
    assert "and 1 more with the same message" in result.stdout


def test_a_smaller_threadgroup_is_a_finding(faulty_mac, monkeypatch):
    monkeypatch.setattr(_doctor, "FUZZ_CASES", 10)  # one may be all views, and launch nothing
    result = faulty_mac("source.replace('threadgroup(MR_THREADS)', 'threadgroup(32)')", "--json")
    checks = by_name(json.loads(result.stdout)["devices"]["metal"])
    assert result.exit_code == 1
    assert checks["shaders"]["status"] == "ok"
    assert "but is granted 32" in checks["threadgroups"]["problems"][0]
    assert checks["fuzz"]["status"] == checks["launch cost"]["status"] == "failed"


def test_a_gpu_that_loses_a_nan_is_a_finding(faulty_mac):
    result = faulty_mac("source.replace('is_nan(x) ?', 'isnan(x) ?')", "--json")
    checks = by_name(json.loads(result.stdout)["devices"]["metal"])
    assert result.exit_code == 1
    assert (checks["threadgroups"]["status"], checks["NaN"]["status"]) == ("ok", "failed")
