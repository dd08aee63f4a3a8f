import pytest
import torch

from tests.pytorch.support import Target


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def target(device):
    """The way that PyTorch users reach a device: by their tensors if they can, else by name."""
    if device == "cpu" or (device == "cuda" and torch.cuda.is_available()):
        return Target(device, None)
    return Target("cpu", device)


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
