import pytest

import metalrnn as mr
from metalrnn.backend.cpu import threads


@pytest.fixture(autouse=True)
def default_thread_count(spoiled_scratch):
    yield
    mr.set_num_threads(None)


@pytest.fixture
def many_cores(monkeypatch):
    """Lets a call have more workers than this machine has cores."""
    monkeypatch.setattr(threads, "cores", lambda: 8)
