"""What the CPU device chooses on a pretend Mac."""

import numpy as np
import pytest
import torch

import metalrnn as mr
from metalrnn.backend import cells
from metalrnn.backend.cpu import choice, machine, threads
from metalrnn.backend.spec import LayerSpec
from tests.backend.cpu.support import python
from tests.backend.resources.test_macos import M1_PRO, pretend


def problem(dtype="float32", I=384, H=400, T=30, B=32):
    return choice.Problem(LayerSpec(cells.LSTM, I, H, 0, 1, True, np.dtype(dtype)), T, B, False)


def method(problem, count=4):
    return choice.choose(problem, count, 16, frozenset()).method


def test_the_default_thread_count_leaves_out_efficiency_cores(monkeypatch, many_cores):
    monkeypatch.delenv("METALRNN_NUM_THREADS", raising=False)
    pretend(monkeypatch, M1_PRO)
    assert mr.get_num_threads() == 6
    mr.set_num_threads(8)
    assert mr.get_num_threads() == 8


def test_under_torch_our_own_pool_serves(monkeypatch):
    pretend(monkeypatch, M1_PRO)
    team = threads.HostTeam(lambda: 3, torch._C.__file__)
    assert not team.parallel and threads.count_for(team) == 3


def test_accelerate_takes_the_large_products_untuned_only_where_it_must_win(monkeypatch):
    monkeypatch.setattr(choice, "tuned", dict)
    monkeypatch.setattr(machine, "_find_gemm", lambda itemsize: (machine._ACCELERATE, 1))
    pretend(monkeypatch, {})  # as on an Intel Mac
    assert method(problem()) == "packed"
    pretend(monkeypatch, M1_PRO)
    assert method(problem()) == method(problem(), 6) == "blas"
    others = method(problem(), 8), method(problem("float64")), method(problem(I=16))
    assert set(others) == {"packed"}
    with monkeypatch.context() as patch:
        patch.setattr(choice, "tuned", lambda: {choice.tuning_key(problem().spec, False): "packed"})
        assert method(problem()) == "packed"
    monkeypatch.setattr(machine, "_find_gemm", lambda itemsize: ("scipy_{}gemm_64_", 1))
    assert method(problem()) == "packed"


@pytest.mark.parametrize(("cache", "split"), [(None, "units"), (4 << 20, "rows")])
def test_weights_that_fit_the_systems_cache_are_read_by_every_thread(cache, split):
    assert python(f"""
        from metalrnn.backend.resources import macos
        macos.cache_bytes_per_core = lambda: {cache}
        from metalrnn.backend import cells
        from metalrnn.backend.cpu import choice
        from metalrnn.backend.spec import LayerSpec
        spec = LayerSpec(cells.LSTM, 20, 400, 0, 1, True, np.dtype("f4"))
        print(choice.choose(choice.Problem(spec, 30, 32, False), 4, 4, frozenset()).split)
    """) == [split]
