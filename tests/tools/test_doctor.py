"""`metalrnn doctor` passes sound devices, and says what is wrong with others."""

import json

import mlx.core as mx
import pytest
import torch
from click.testing import CliRunner

import metalrnn as mr
from metalrnn._tools import doctor as _doctor
from metalrnn._tools.cli import main
from metalrnn._tools.fuzz import known_faults
from metalrnn.backend import registry
from metalrnn.backend.gpu import catalog
from metalrnn.backend.gpu.rnn import gradients

# A metalcompute for the doctor's child processes. Its compiler first applies `edit`.
MODULE = """
import os
from metalrnn.backend import emulator
from metalrnn.backend.emulator import error, get_devices

class Device(emulator.Device):
    def kernel(self, source):
        return super().kernel({edit})
"""

TWO = [shader for shader in catalog.variants() if shader.entry in ("dropout", "lstm_gates")]
OPTIONAL = next(s for s in catalog.variants() if s.entry == "matmul" and "simdgroup" in s.name)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Other tests compile every shader, and run every known fault on every device."""
    title = next(title for title in known_faults.CASES if "NaN" in title)
    monkeypatch.setattr(known_faults, "CASES", {title: known_faults.CASES[title]})
    monkeypatch.setattr(catalog, "variants", lambda: TWO)
    monkeypatch.setattr(catalog, "pure_variants", lambda: [gradients.SUM_SPLITS])
    monkeypatch.setattr(_doctor, "FUZZ_CASES", 1)


@pytest.fixture
def faulty_mac(monkeypatch, tmp_path):
    """Runs the doctor on "metal" alone."""

    def examine(edit, *options):
        (tmp_path / "metalcompute.py").write_text(MODULE.format(edit=edit))
        return CliRunner().invoke(main, ["doctor", *options])

    monkeypatch.setattr(registry, "NAMES", ("metal",))
    monkeypatch.setattr(_doctor, "TORCH_ROUTES", ())
    monkeypatch.setattr(_doctor, "MLX_ROUTES", ())
    monkeypatch.syspath_prepend(tmp_path)
    return examine


@pytest.fixture
def shaders_only(monkeypatch):
    monkeypatch.setattr(_doctor._Route, "_check_results", lambda route: ())
    monkeypatch.setattr(_doctor._Route, "time_a_launch", lambda route: None)


def by_name(checks):
    return {check["name"]: check for check in checks}


def test_present_routes_pass_and_missing_ones_come_with_their_fix(monkeypatch):
    monkeypatch.setattr(_doctor, "FUZZ_CASES", 3)
    monkeypatch.setattr(_doctor, "FEWEST_FUZZ_CASES", 2)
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
    emulator, direct = (by_name(report["devices"][name]) for name in registry.EMULATED)
    assert emulator["shaders"]["summary"] == "2 of 2 compile"
    assert emulator["threadgroups"]["summary"].startswith("2 of 2 ")
    assert float(emulator["launch cost"]["summary"].split()[0]) > 0
    assert "on the GPU" in direct["launch cost"]["summary"]

    assert list(report["torch"]) == ["cpu", "mps", "cuda"]
    for place, checks in report["torch"].items():
        if getattr(torch, place).is_available():
            assert {check["status"] for check in checks} == {"ok"} and "fuzz" in by_name(checks)
        else:
            assert [check["status"] for check in checks] == ["missing"]

    assert by_name(report["mlx"]["cpu"])["fuzz"]["status"] == "ok"
    statuses = {check["status"] for check in report["mlx"]["gpu"]}
    assert statuses == {"ok" if mx.metal.is_available() else "missing"}


def test_a_kernel_that_fails_under_mlx_is_a_finding(shaders_only, monkeypatch, tmp_path):
    compiler = tmp_path / "c++"
    compiler.write_text("#!/bin/sh\necho 'no such luck' >&2; exit 1\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setattr(registry, "NAMES", ())
    monkeypatch.setattr(_doctor, "TORCH_ROUTES", ())
    monkeypatch.setattr(_doctor, "MLX_ROUTES", ("mlx emulator",))
    result = CliRunner().invoke(main, ["doctor", "--json"])
    checks = by_name(json.loads(result.stdout)["mlx"]["emulator"])
    assert result.exit_code == 1
    assert checks["shaders"]["summary"] == "0 of 1 compile and match the reference"
    assert "no such luck" in checks["shaders"]["problems"][0]
    assert "no such luck" in checks["self-check"]["problems"][0]


def test_a_short_fuzz_and_a_failed_optional_variant_are_notes(faulty_mac, monkeypatch):
    fuzzed_kernels, fuzz = [], _doctor.fuzz

    def noting_fuzz(worker, *arguments, **options):
        fuzzed_kernels.extend(worker.abilities.kernels)
        return fuzz(worker, *arguments, **options)

    monkeypatch.setattr(_doctor, "fuzz", noting_fuzz)
    monkeypatch.setattr(_doctor, "FUZZ_CASES", 5)
    monkeypatch.setattr(catalog, "variants", lambda: [*TWO, OPTIONAL])
    without_sums = "source.replace('simdgroup_multiply_accumulate(', '(void)(')"
    result = faulty_mac(f"{without_sums} if 'void matmul' in source else source", "--json")
    checks = by_name(json.loads(result.stdout)["devices"]["metal"])
    assert result.exit_code == 0, result.output
    assert (checks["shaders"]["status"], checks["optional"]["status"]) == ("ok", "note")
    assert OPTIONAL.name in checks["optional"]["problems"][0]
    assert checks["fuzz"]["status"] == "note" and "5 of 5" in checks["fuzz"]["summary"]
    assert TWO[0].name in fuzzed_kernels and OPTIONAL.name not in fuzzed_kernels


def test_a_crash_costs_only_its_own_rows(faulty_mac, monkeypatch):
    monkeypatch.setattr(_doctor, "fuzz", lambda *arguments, **options: 1 / 0)
    result = faulty_mac("os._exit(134) if 'void dropout' in source else source", "--json")
    checks = by_name(json.loads(result.stdout)["devices"]["metal"])
    assert result.exit_code == 1
    assert (checks["shaders"]["status"], checks["shaders"]["summary"]) == (
        "failed",
        "1 of 2 compile",
    )
    assert "ended with status 134" in checks["shaders"]["problems"][0]
    assert checks["results"]["problems"] == ["ZeroDivisionError: division by zero"]
    assert {checks[name]["status"] for name in ("threadgroups", "NaN", "launch cost")} == {"ok"}


def test_the_table_is_followed_by_the_compilers_whole_message(faulty_mac, shaders_only):
    result = faulty_mac(
        "source.replace('absorb(0,', 'first_slip(0,').replace('>> 8', '>> last_slip')"
    )
    assert result.exit_code == 1
    table, _, messages = result.stdout.partition("metal, shaders:")
    assert "metal     shaders         FAILED   1 of 2 compile" in table
    assert "dropout.metal" in messages
    assert "first_slip" in messages
    assert "last_slip" in messages


def test_a_message_that_every_shader_gets_is_shown_once(faulty_mac, shaders_only):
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
