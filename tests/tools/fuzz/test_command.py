"""`metalrnn fuzz` as users run it, with the target in a child process."""

import json
import re

import pytest
from click.testing import CliRunner

from metalrnn._tools.cli import main
from metalrnn._tools.fuzz import casefile, shrink
from metalrnn._tools.fuzz.case import Recurrent


@pytest.fixture
def fuzz(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(main, ["fuzz", *map(str, arguments)])


def target(name):
    return "--target", f"tests.tools.fuzz.planted:{name}"


def saved(folder):
    (path,) = folder.glob("*.json")
    return path


def test_a_clean_run_counts_the_kernels_and_leaves_no_files(fuzz, tmp_path):
    result = fuzz("--device", "cpu", "--cases", 5)
    assert result.exit_code == 0
    verdict, cases, _, kernels = result.stdout.splitlines()
    assert verdict == "No findings." and cases.startswith("5 cases in")
    assert re.fullmatch(r"Reached \d+ of \d+ kernels; --kernels lists them.", kernels)
    assert list(tmp_path.iterdir()) == []


def test_kernels_are_listed_on_request(fuzz):
    listing = fuzz("--device", "cpu", "--cases", 2, "--kernels").stdout
    assert re.search(r"each kernel:\n +[1-9].*Never reached:\n +0  \w+", listing, re.S)


def test_a_finding_is_saved_and_replays_on_any_target(fuzz, tmp_path):
    result = fuzz(*target("OutputTransposed"), "--out", "new/folder")
    assert result.exit_code == 1
    assert result.stdout.startswith("FAILED: case ")
    assert "y is wrong: got shape" in result.stdout
    assert "```python" in result.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["new"]
    path = saved(tmp_path / "new/folder")
    assert path.stat().st_size < 500
    assert fuzz(*target("OutputTransposed"), "--replay", path).exit_code == 1
    assert fuzz("--device", "cpu", "--replay", path).exit_code == 0


def test_a_float64_case_replays_on_a_gpu_in_float32(fuzz, tmp_path, gpu):
    result = fuzz(
        "--device", gpu, "--replay", casefile.save((Recurrent(dtype="float64"),), tmp_path, "")
    )
    assert result.exit_code == 0
    assert "runs in float32" in result.stdout


def test_a_crash_is_a_finding(fuzz, tmp_path):
    result = fuzz(*target("Aborts"))
    assert result.exit_code == 1
    assert re.search(r"crashed: its process was killed \(Abort.*in forward", result.stdout, re.S)
    assert casefile.load(saved(tmp_path / "fuzz-findings")) == (Recurrent(),)


def test_a_hang_is_a_finding(fuzz, tmp_path, monkeypatch):
    monkeypatch.setattr(shrink, "SECONDS", 0)
    result = fuzz(*target("Hangs"), "--timeout", 0.5)
    assert result.exit_code == 1
    assert "the target hangs" in result.stdout
    assert casefile.load(saved(tmp_path / "fuzz-findings"))


def test_the_references_compile_does_not_count_against_the_timeout(fuzz, tmp_path):
    path = casefile.save((Recurrent(mode="training", gradients=("grad_y",)),), tmp_path, "")
    assert fuzz("--device", "cpu", "--replay", path, "--timeout", 1).exit_code == 0


def test_what_earlier_cases_left_behind_goes_into_the_case_file(fuzz, tmp_path, monkeypatch):
    monkeypatch.setattr(shrink, "SECONDS", 3600)  # a slow machine must reach the same case
    assert fuzz(*target("CachesByShapeAlone")).exit_code == 1
    path = saved(tmp_path / "fuzz-findings")
    assert [call.bias for call in casefile.load(path)] == [False, True]
    assert fuzz(*target("CachesByShapeAlone"), "--replay", path).exit_code == 1


def test_a_target_can_be_a_file_in_the_current_folder_that_prints(fuzz, tmp_path):
    (tmp_path / "mine.py").write_text("print('hello')\nfrom metalrnn import LSTM\n")
    assert fuzz("--target", "mine:LSTM", "--seconds", 0.2).exit_code == 0


def test_a_case_file_cannot_name_a_target(fuzz, tmp_path):
    stored = json.loads(casefile.dumps((Recurrent(),))) | {"target": "os:abort"}
    (tmp_path / "case.json").write_text(json.dumps(stored))
    result = fuzz("--replay", "case.json")
    assert result.exit_code == 2
    assert 'unknown field "target"' in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "abacus"], "device must be one of"),
        (["--device", "cpu", "--target", "torch:cpu"], "not both"),
        (["--target", "torch:abacus"], "torch:cpu, torch:cuda, torch:mps, mlx:cpu, mlx:gpu, "),
        (["--target", "no_such_module:LSTM"], "No module named 'no_such_module'"),
        (["--target", "math:pi"], "must be callable"),
        (["--target", "math:sqrt", "--cases", 3], "nothing was checked"),
        (["--cases", 0], "must be more than 0"),
        (["--seconds", "nan"], "must be more than 0"),
        (["--replay", "absent.json"], "cannot read absent.json"),
        (["--out", f"{__file__}/folder"], "--out must be a folder that can be written"),
    ],
)
def test_wrong_usage_exits_with_2_and_says_why(fuzz, arguments, message):
    result = fuzz(*arguments)
    assert result.exit_code == 2
    assert message in result.stderr
