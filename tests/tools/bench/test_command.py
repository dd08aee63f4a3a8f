import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from asv_runner.discovery import disc_benchmarks
from click.testing import CliRunner

from benchmarks import page, rnn
from metalrnn._tools.bench import plan, suites, workers
from metalrnn._tools.bench.report import Figure, Report, Table
from metalrnn._tools.cli import main
from metalrnn.backend.resources import macos

ROOT = Path(__file__).parents[3]
QUICK = ["--shape", "4,3,5,6", "--task", "inference", "--rounds", "1"]


def bench(*arguments):
    return CliRunner().invoke(main, ["bench", "--device", "cpu", *arguments])


def test_json_holds_times_ratios_and_memory():
    choice = ["--library", "mr", "--library", "ORT", "--suite", "shapes", "--suite", "memory"]
    result = bench(*QUICK, *choice, "--json")
    assert result.exit_code == 0, result.output
    times, memory = (table.rows["4,3,5,6"] for table in Report.from_json(result.stdout).tables)
    assert times["best peer / mr"].value == times["ORT"].value / times["mr"].value
    assert {name: figure.unit for name, figure in memory.items()} == {"mr": "bytes", "ORT": "bytes"}


def test_peak_memory_counts_gradients_that_the_warm_up_also_made():
    choice = "--shape 2,1,1000,1200 --task training --library mt --suite memory --json"
    result = bench("--device", "cpu", *choice.split())
    assert result.exit_code == 0, result.output
    [table] = Report.from_json(result.stdout).tables
    assert table.rows["2,1,1000,1200"]["mt"].value > 0.9 * 4 * 4800 * 2200


def test_works_with_no_peer_installed(monkeypatch):
    monkeypatch.setattr(plan, "find_spec", lambda module: None)
    result = bench(*QUICK)
    assert result.exit_code == 0, result.output
    header, _, row = [line for line in result.stdout.splitlines() if line.startswith("|")]
    assert header.split() == ["|", "|", "mr", "|"] and "4,3,5,6" in row


@pytest.mark.parametrize("load", [0.1, 1000.0])
def test_a_busy_machine_gets_a_warning(monkeypatch, load):
    monkeypatch.setattr("os.getloadavg", lambda: (load,) * 3)
    monkeypatch.setattr("metalrnn._tools.cli.bench._measure", lambda *arguments: None)
    assert ("machine is busy" in bench(*QUICK).stderr) == (load > 1)


def test_a_library_that_fails_is_a_finding(monkeypatch):
    broken = plan.Ratio("", plan.METALRNN._replace(builder="with_metalrnn:absent"), ())
    monkeypatch.setattr(plan, "COMPARISONS", [plan.COMPARISONS[0]._replace(ratios=(broken,))])
    result = bench(*QUICK)
    assert result.exit_code == 1
    assert "Problem: mr, 4,3,5,6, inference: AttributeError" in result.stderr


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--shape", "4,0,5,6"], "expected T,B,I,H"),
        (["--shape", "4,3,5,6,1,3"], "expected T,B,I,H"),
        (["--shape", f"1,1,1,{10**9}"], "past the limit of this machine's memory"),
        (["--shape", "tagegr"], "tagger"),
        (["--suite", "gemm"], "has no suite 'gemm'"),
        (["--library", "cuDNN"], "nothing to measure"),
        (["--like", "metal"], "--like needs --device cuda, got 'cpu'"),
        (["--device", "tpu"], "got 'tpu'"),
    ],
)
def test_wrong_usage_gets_a_message(arguments, message):
    result = bench(*arguments)
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.parametrize("like", [None, "metal-direct"])
def test_like_reaches_the_workers_and_the_report_and_leaves_out_graphs(monkeypatch, like):
    seen = {}

    def measure(measurements, rounds, report):
        seen["libraries"] = {w.library.name for m in measurements for w in m.measure.args[1]}
        seen["like"] = workers.environment()["METALRNN_CUDA_LIKE"]

    gpu = SimpleNamespace(name="cuda", description="H100")
    monkeypatch.setattr("metalrnn._tools.cli.bench.open_device", lambda name: gpu)
    monkeypatch.setattr("metalrnn._tools.cli.bench._measure", measure)
    report = Report.from_json(bench(*QUICK, "--json", *(["--like", like] if like else [])).stdout)
    graphs = set() if like else {"mt graph", "cuDNN graph"}
    assert seen == {"like": like or "", "libraries": {"mt", "cuDNN", "cuDNN no TF32"} | graphs}
    assert report.like == like and ("Kernels" in report.machine) == bool(like)
    assert ("like metal-direct" in page.markdown([report], None)) == bool(like)
    assert "METALRNN_CUDA_LIKE" not in os.environ


def test_a_mac_is_named_by_its_chip(monkeypatch):
    monkeypatch.setattr(macos, "chip", lambda: "Apple M2 Pro")
    monkeypatch.setattr(macos, "version", lambda: "15.3 (24D60)")
    monkeypatch.setattr("metalrnn._tools.cli.bench._measure", lambda *arguments: None)
    host = Report.from_json(bench(*QUICK, "--json").stdout).machine["Host"]
    assert host.startswith("Apple M2 Pro, ") and host.endswith("macOS 15.3 (24D60)")


def test_every_suite_has_work_on_each_of_its_devices():
    for suite, devices in plan.SUITES.items():
        for device in devices:
            assert list(suites.measurements(suites.Selection(device, (suite,)))), (suite, device)


def test_the_page_is_rewritten_from_results(tmp_path):
    rows = {
        "one": {"mr": Figure(4.2e-6, "seconds"), "torch / mr": Figure(8.0, "speedup")},
        "two": {"mr": Figure(0.0123, "seconds"), "torch / mr": Figure(0.5, "speedup")},
    }
    report = Report("cpu", {"Host": "an abacus"}, [Table("shapes", "LSTM, inference", rows)])
    (tmp_path / "cpu.json").write_text(report.to_json())
    target = Path(shutil.copy(ROOT / "docs" / "performance.md", tmp_path))
    method = target.read_text().partition("<!-- end of figures -->")[2]
    for _ in range(2):
        result = CliRunner().invoke(page.main, [str(tmp_path / "cpu.json"), "--page", str(target)])
        assert result.exit_code == 0, result.output
    text = target.read_text()
    assert text.count("an abacus") == 1 and method and text.endswith(method)
    assert "`torch / mr`: two\n" in text
    words = " ".join(text.split())
    assert (
        "| one | 4.2 µs | 8.00x | | two | 12.3 ms | 0.50x | | geometric mean | | 2.00x |" in words
    )
    assert (tmp_path / "performance.png").stat().st_size > 0


@pytest.mark.parametrize("text", ["", "[]", json.dumps({"format": 99})])
def test_other_files_are_refused_as_results(tmp_path, text):
    (tmp_path / "a.json").write_text(text)
    result = CliRunner().invoke(page.main, [str(tmp_path / "a.json")])
    assert result.exit_code == 2 and "is not from" in result.stderr


def test_asv_accepts_every_benchmark():
    found = {benchmark.name: benchmark for benchmark in disc_benchmarks(str(ROOT / "benchmarks"))}
    assert {"rnn.CpuLstmTrainingRatio.track_ratio", "rnn.CudaLstmInferenceTime.time_call"} < {
        *found
    }
    assert all(benchmark.check(ROOT) for benchmark in found.values())


def test_asv_can_tear_down_what_it_skipped(monkeypatch):
    monkeypatch.setattr(plan, "find_spec", lambda module: None)
    benchmark = rnn.CpuLstmInferenceTime()
    with pytest.raises(NotImplementedError):
        benchmark.setup("tiny", "ORT")
    benchmark.teardown("tiny", "ORT")


def test_asv_tracks_a_measure():
    benchmark = rnn.CpuLstmInferenceMemory()
    benchmark.setup("forecast", "mr")
    output_bytes = 4 * 365 * 64 * 64
    assert benchmark.track_peak("forecast", "mr") > 0.8 * output_bytes
