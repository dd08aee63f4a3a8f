"""The suite runs on every device that is present. `--device NAME` narrows it."""

import numpy as np
import pytest

import metalrnn as mr
from metalrnn.backend.cpu import memory


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        action="append",
        help="run only the device tests, on this device, and fail if it is missing (repeatable)",
    )


def pytest_generate_tests(metafunc):
    """A test that takes `device` runs on each device; one that takes `gpu`, on all but the CPU."""
    names = metafunc.config.getoption("device") or mr.devices()
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", names)
    if "gpu" in metafunc.fixturenames:
        metafunc.parametrize("gpu", [name for name in names if name != "cpu"])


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
