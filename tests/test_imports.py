"""Imports point one way, and other libraries' private names stay where they can be done without."""

import ast
import graphlib
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
FOLDERS = ("metalrnn", "backend", "refimpl", "shaders")


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(("metalrnn", *parts[parts[0] == "metalrnn" :])).removesuffix(".__init__")


SOURCES = {
    module_name(path): path.read_text(encoding="utf-8")
    for folder in FOLDERS
    for path in (ROOT / folder).rglob("*.py")
}


def imported_by(name):
    """Our modules that it imports, inside functions too."""
    found = set()
    for node in ast.walk(ast.parse(SOURCES[name])):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            members = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {member if member in SOURCES else node.module for member in members}
    return found & SOURCES.keys()


def test_no_modules_import_each_other_in_a_circle():
    order = graphlib.TopologicalSorter({name: imported_by(name) for name in SOURCES}).static_order()
    assert set(order) == set(SOURCES)


def test_imports_point_down():
    allowed = {
        "metalrnn.backend": ("metalrnn.backend", "metalrnn.refimpl", "metalrnn.shaders"),
        "metalrnn.refimpl.golden": ("metalrnn.refimpl.golden", "metalrnn.refimpl._interrupts"),
        "metalrnn.refimpl": ("metalrnn.refimpl",),
        "metalrnn.shaders": ("metalrnn.shaders",),
    }
    for name in SOURCES:
        for package, lower in allowed.items():
            if name.startswith(package):
                assert [m for m in imported_by(name) if not m.startswith(lower)] == [], name


def test_torchs_private_names_are_in_one_module():
    private = re.compile(r"(?<![\w.])torch(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-z]")
    product = {name: text for name, text in SOURCES.items() if "._tools" not in name}
    assert [n for n, text in product.items() if private.search(text)] == [
        "metalrnn.torch._internals"
    ]


def test_the_cpu_kernels_do_without_the_internals_of_numba_numpy_and_cpython():
    script = """
import ctypes, sys, types
import numba, numpy as np
sys.modules["numba.core.serialize"] = types.ModuleType("emptied")
api, ctypes.pythonapi = ctypes.pythonapi, None
from metalrnn.backend.resources import finalisers
ctypes.pythonapi = api
import metalrnn as mr
from metalrnn.backend.cpu import device as _
sys.modules["numba.core.serialize"] = numba.core.serialize
sys.implementation.name = "other"
from metalrnn.backend.cpu import memory
assert memory._address_reader() is memory._public_address and finalisers._raise_later is None
sys.implementation.name = "cpython"
sys.modules["numpy._core._multiarray_umath"], usual = None, np._core._multiarray_umath
from metalrnn.backend.cpu import machine
assert machine.gemm(4) == 0
sys.modules["numpy._core._multiarray_umath"] = usual
rnn, x = mr.RNN(3, 5, device="cpu"), np.random.default_rng(0).normal(size=(4, 2, 3))
from metalrnn import refimpl
assert abs(rnn(x)[0] - refimpl.rnn_forward(rnn.state_dict(), x)[0]).max() < 2e-5
"""
    quick = os.environ | {"NUMBA_OPT": "0"}  # the kernels are compiled for this one call
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=quick)
    assert done.returncode == 0, done.stderr
    assert "each process compiles metalrnn's CPU kernels" in done.stderr
