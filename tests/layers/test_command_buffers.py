"""What a call costs in commits and waits on the direct launcher."""

import numpy as np
import pytest

import metalrnn as mr
from metalrnn.backend import programs, registry
from metalrnn.backend.emulator import pyobjc
from metalrnn.backend.gpu.device import GpuDevice
from metalrnn.backend.launchers import apple, emulator_direct
from tests.support import assert_all_close, random_case, reference, run


@pytest.fixture
def new_device(monkeypatch):
    """An "emulator-direct" that has yet to check its variants."""
    device = GpuDevice(emulator_direct.open_launcher())
    monkeypatch.setitem(registry._opened, device.name, device)
    yield device
    programs.forget()


def test_a_wide_training_step_goes_step_by_step_in_few_commits(new_device, monkeypatch):
    """The kernels take minutes to emulate at this size, and the counts do not depend on them."""
    monkeypatch.setattr(pyobjc.MTLCommandQueue, "run", lambda queue, dispatch: None)
    module = mr.LSTM(7, 520, num_layers=2, device=new_device.name)
    with mr.profile() as p:
        run(module, **random_case(module, T=30, B=1))
    for loop in ("forward_spread", "backward_spread"):
        assert sum(n for (_, name), n in p.kernels.items() if name.startswith(loop)) >= 2 * 30
    assert 2 <= p.commits <= 4 and p.waits == 2


def test_a_first_step_is_right_and_counts_no_check_of_ours(new_device):
    module = mr.LSTM(7, 21, num_layers=2, device=new_device.name)
    case = random_case(module, T=40, B=3)
    with mr.profile() as p:
        got = run(module, **case)
    assert any("resident" in name for _, name in p.kernels)  # which is checked before its use
    assert (p.commits, p.waits) == (2, 2)
    assert_all_close(got, reference(module, **case))


def test_every_launch_tells_its_time_so_that_command_buffers_stay_short(new_device, monkeypatch):
    monkeypatch.setattr(apple, "COMMAND_BUFFER_SECONDS", 1e-9)
    module = mr.GRU(7, 5, num_layers=2, dropout=0.5, device=new_device.name)
    case = random_case(module, T=6, B=3)
    a = mr.asarray(case["x"], new_device.name)
    with mr.profile() as p:
        got = run(module, **case)
        np.asarray(mr.sum((a[::2] + 1)[mr.asarray([1, 0], new_device.name)] @ a[0].T))
    assert p.commits == p.launches > 10
    assert_all_close(got, reference(module, **case))
