"""The BLAS is used only where tuning has measured that it wins."""

import numpy as np
import pytest

import metalrnn as mr
from metalrnn.backend import programs
from metalrnn.backend.cpu import choice, tune
from metalrnn.backend.cpu.job_layout import job_layout
from metalrnn.backend.preference import preferred
from metalrnn.backend.resources import tuning
from tests.support import check_against_reference


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """An empty store, and timings that are quick to take."""
    monkeypatch.setattr(tuning, "path", lambda device: tmp_path / "store.json")
    for name, value in {"_T": 4, "_B": 4, "_ROUNDS": 1, "_SETTLE_SECONDS": 0}.items():
        monkeypatch.setattr(tune, name, value)
    forget()
    yield tmp_path / "store.json"
    forget()


def forget():
    choice.tuned.cache_clear()
    job_layout.cache_clear()
    programs.forget()


def uses_blas(T, B, dtype="float32"):
    """Whether each pass does."""
    with mr.profile() as profile:
        check_against_reference(mr.GRU(200, 120, device="cpu", dtype=dtype, seed=0), T, B)
    names = [name for _, name in profile.kernels]
    return [any(f"{way}_blas" in name for name in names) for way in ("forward", "backward")]


def test_the_fastest_is_stored_for_each_type_and_pass(store):
    timings = tune.tune()
    assert len(timings) == 4
    assert tuning.load(*choice.tuning_identity()) == {what: winner for what, _, winner in timings}
    for _, seconds, winner in timings:
        assert seconds[winner] <= 1.05 * min(seconds.values())


def test_a_blas_that_wins_takes_the_large_products_of_that_pass(monkeypatch):
    assert uses_blas(16, 16) == [False, False]
    monkeypatch.setattr(tune, "_seconds", lambda _: 2 - ("backward_blas" in min(preferred())))
    tune.tune()
    assert uses_blas(16, 16) == uses_blas(16, 16, "float64") == [False, True]
    assert uses_blas(4, 5) == [False, False]


def test_a_blas_that_is_wrong_is_not_stored(store, monkeypatch):
    def wrong_with_blas(*_, **__):
        return "y is off" if "blas" in min(preferred()) else None

    monkeypatch.setattr(tune.selfcheck, "layer_failure", wrong_with_blas)
    with pytest.raises(mr.DeviceError, match="blas.*y is off"):
        tune.tune()
    assert not store.exists()


def test_a_damaged_store_is_ignored_with_a_warning(store):
    store.write_bytes(np.arange(9).tobytes())
    with pytest.warns(UserWarning, match="damaged"):
        assert uses_blas(16, 16) == [False, False]
