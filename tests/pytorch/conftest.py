import pytest
import torch
from torch.torch_version import TorchVersion

from metalrnn.torch import _binders, _engine
from tests.pytorch.mps_lookalike import Mps
from tests.pytorch.support import Target


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def target(device):
    """The way that PyTorch users reach a device: by their tensors if they can, else by name."""
    if device in ("cpu", "mps") or (device == "cuda" and torch.cuda.is_available()):
        return Target(device, None)
    return Target("cpu", device)


@pytest.fixture
def mps(monkeypatch, tmp_path):
    """Until the test ends, CPU tensors take the route of MPS tensors on a machine new to us."""
    lookalike, binders = Mps(), []

    def find(backend, home):
        if not binders:
            binders.append(_binders.on_mps(home, lookalike))
        return binders[0]

    monkeypatch.setattr(_binders, "find", find)
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.13.0"))  # whatever is installed
    monkeypatch.setattr("metalrnn.backend.selfcheck.cache_dir", lambda topic: tmp_path)
    _engine.engine.cache_clear()
    yield lookalike
    _engine.engine.cache_clear()


@pytest.fixture
def home(device, request):
    return home_on(device, request)


@pytest.fixture
def gpu_home(gpu, request):
    return home_on(gpu, request)


def home_on(device, request):
    """Where a device reads tensors in place: on the emulator, CPU tensors act as MPS ones."""
    if device in ("cpu", "mps") or (device == "cuda" and torch.cuda.is_available()):
        return device
    request.getfixturevalue("mps")
    return "cpu"


def pytest_collection_modifyitems(config, items):
    """test_cuda.py is about CUDA tensors, so it exists only for that GPU."""
    others = [
        item
        for item in items
        if item.path.match("pytorch/test_cuda.py")
        and not (item.callspec.params["gpu"] == "cuda" and torch.cuda.is_available())
    ]
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if item not in others]
