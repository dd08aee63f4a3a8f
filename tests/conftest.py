"""The suite runs on every device that is present. `--device` and `--without-device` narrow it."""

import gc
import importlib
import os

import numpy as np
import pytest

import metalrnn as mr
from metalrnn.backend.cpu import memory

# Torch's idle OpenMP threads would spin, on cores that other test processes need.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# "emulator-direct" differs from "emulator" only in its launcher. So unless it is asked for by name,
# it gets only the tests whose ids start like these.
FOR_EMULATOR_DIRECT = (
    "tests/backend/launchers/",
    "tests/layers/test_known_faults.py",
    "tests/tensors/test_recurrent.py",
    "tests/tools/fuzz/test_devices.py::test_a_gpu_is_clean",
)


def pytest_configure():
    gc.set_threshold(20_000)  # at Python's own, collecting takes a tenth of the suite's time


def pytest_collection_finish():
    gc.freeze()  # so that no collection walks through all of torch again


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        action="append",
        help="run only the device tests, on this device, and fail if it is missing (repeatable)",
    )
    parser.addoption(
        "--without-device", action="append", default=[], help="leave this device out (repeatable)"
    )


def pytest_generate_tests(metafunc):
    """A test that takes `device` runs on each device; one that takes `gpu`, on all but the CPU."""
    names = metafunc.config.getoption("device")
    if not names:
        left_out = set(metafunc.config.getoption("without_device"))
        if not metafunc.definition.nodeid.startswith(FOR_EMULATOR_DIRECT):
            left_out.add("emulator-direct")
        names = [name for name in mr.devices() if name not in left_out]
        names += ["mps"] * _has_mps(metafunc)
    if not _takes_tensors(metafunc):
        names = [name for name in names if name != "mps"]
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", names)
    if "gpu" in metafunc.fixturenames:
        metafunc.parametrize("gpu", [name for name in names if name != "cpu"])


def _takes_tensors(metafunc):
    """Torch's tests that put their tensors on the device. For them a Mac has "mps" as well."""
    is_torchs = metafunc.definition.nodeid.startswith("tests/pytorch/")
    return is_torchs and bool({"target", "home", "gpu_home"} & set(metafunc.fixturenames))


def _has_mps(metafunc):
    return _takes_tensors(metafunc) and importlib.import_module("torch").mps.is_available()


def pytest_collection_modifyitems(config, items):
    if config.getoption("device"):
        others = [item for item in items if not {"device", "gpu"} & set(item.fixturenames)]
        config.hook.pytest_deselected(items=others)
        items[:] = [item for item in items if item not in others]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def spoiled_scratch(monkeypatch):
    """Each call on the CPU finds NaN all over its scratch memory."""
    acquire = memory.pool.acquire

    def spoiled(nbytes):
        size, block = acquire(nbytes)
        block.array[:] = 255
        return size, block

    monkeypatch.setattr(memory.pool, "acquire", spoiled)
    monkeypatch.setattr("metalrnn.backend.cpu.device.STACK_BYTES", 0)
