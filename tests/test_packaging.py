"""What is installed, and what importing it costs."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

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
    script = "import sys, metalrnn; assert not {'numba', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
