import mlx.core as mx
import pytest

from metalrnn.backend.preference import preferring
from tests.mlx.support import GPUS, kernels


@pytest.fixture(autouse=True)
def seeded_and_on_few_kernels():
    """Most tests share one variant of each kernel, and so its compile."""
    mx.random.seed(0)
    with preferring(*kernels("resident")):
        yield


@pytest.fixture(params=["cpu", *GPUS])
def backend(request):
    return request.param


@pytest.fixture(params=GPUS)
def gpu_backend(request):
    return request.param
