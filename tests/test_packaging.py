"""What is installed, and what importing it costs."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
FOLDERS = ("metalrnn", "backend", "refimpl", "shaders")


def installed_names():
    """Every source file, under the name that it has in the wheel."""
    files = [f for folder in FOLDERS for f in (ROOT / folder).rglob("*") if f.is_file()]
    names = [f.relative_to(ROOT).as_posix() for f in files if "__pycache__" not in f.parts]
    return {"metalrnn/" + name.removeprefix("metalrnn/") for name in names}


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    modules = [name for name in installed_names() if name.endswith(".py")]
    found = {name.rpartition("/")[0].replace("/", ".") for name in modules}
    assert found == set(listed)


@pytest.fixture
def site(tmp_path):
    """The wheel, built from a copy of the sources and unpacked."""
    source = tmp_path / "source"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, symlinks=True)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = [sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    return tmp_path / "site"


def test_the_wheel_is_whole_and_runs_the_demo_without_torch_or_writing_to_itself(site):
    def contents():
        return {f.relative_to(site).as_posix() for f in site.glob("metalrnn/**/*") if f.is_file()}

    assert contents() == installed_names()
    script = (
        "import sys, runpy, metalrnn; sys.modules['torch'] = None;"
        f"assert metalrnn.__file__.startswith({str(site)!r});"
        "runpy.run_module('metalrnn', run_name='__main__')"
    )
    done = subprocess.run(
        [sys.executable, "-B", "-c", script, "demo", "--steps", "2"],
        cwd=site.parent,
        env=os.environ | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "bigram" in done.stdout
    assert contents() == installed_names()


def test_importing_loads_neither_a_compiler_nor_torch():
    script = "import sys, metalrnn; assert not {'numba', 'onnx', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("machine", "darwin", "python", "has_metalcompute"),
    [
        ("arm64", "23.6.0", "3.11", True),
        ("arm64", "25.1.0", "3.13", True),
        ("arm64", "25.1.0", "3.14", False),
        ("arm64", "22.6.0", "3.12", False),
        ("x86_64", "24.0.0", "3.12", False),
    ],
)
def test_every_mac_gets_the_launchers_that_have_wheels_for_it(
    machine, darwin, python, has_metalcompute
):
    mac = {
        "sys_platform": "darwin",
        "platform_machine": machine,
        "platform_version": f"Darwin Kernel Version {darwin}: Mon Jul 22 20:21:22 PDT 2024",
        "python_version": python,
    }
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    optional = [need for need in map(Requirement, listed) if need.marker]
    names = {need.name for need in optional if need.marker.evaluate(mac)}
    assert "pyobjc-framework-Metal" in names
    assert ("metalcompute" in names) == has_metalcompute
    assert not any(need.marker.evaluate(mac | {"sys_platform": "linux"}) for need in optional)


# An interpreter of some version, whose `-m venv` logs its arguments and whose pip may fail.
FAKE_PYTHON = """#!/bin/sh
case "$1 $2" in
-c*) exec {real} -c "import sys; sys.version_info = {version}; $2" ;;
"-m venv") echo "$*" >> venvs; mkdir -p $4/bin; cp "$0" $4/bin/python ;;
*) exit {pip_status} ;;
esac
"""


@pytest.mark.parametrize("folder", [".venv", ".venv-demo"])
def test_make_refuses_an_old_python_at_once_and_recovers_from_a_failed_setup(tmp_path, folder):
    def make(version, pip_status=0):
        python = tmp_path / "python"
        python.write_text(
            FAKE_PYTHON.format(real=sys.executable, version=version, pip_status=pip_status)
        )
        python.chmod(0o755)
        command = ["make", "-f", ROOT / "Makefile", "-B", f"{folder}/ready", f"PYTHON={python}"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    for name in ("pyproject.toml", "Makefile"):
        (tmp_path / name).touch()
    old = make((3, 9))
    assert old.returncode and "needs Python 3.11 or later" in old.stderr and "is 3.9" in old.stderr
    assert not (tmp_path / folder).exists()
    assert make((3, 12), pip_status=1).returncode
    assert [make((3, 13)).returncode for _ in range(2)] == [0, 0]
    assert (tmp_path / "venvs").read_text() == f"-m venv --clear {folder}\n" * 2
