"""The launcher for MPS tensors, against a look-alike of `torch.mps`.

On a Mac, the tests that take `library` run on the real one too, as do the other files' that take
`target`.
"""

import gc
import subprocess
import sys
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.torch_version import TorchVersion

import metalrnn as mr
import metalrnn.torch as mt
from metalrnn import refimpl
from metalrnn.backend import preference
from metalrnn.backend.launchers import apple, mps_stamps
from metalrnn.backend.launchers.mps import MpsLauncher
from metalrnn.torch import _indices
from tests.backend.launchers.kernels import COPY, THREADS
from tests.pytorch.mps_lookalike import Mps
from tests.pytorch.support import B, H, I, T, assert_matches_torch, assert_tensors_close, plain_call


def devices_that_match_torch(module, use):
    mt.GRUCell(I, H)(torch.ones(I))  # the self-check's launches do not count
    with mr.profile() as profile:
        assert_matches_torch(module, use)
    return {device for device, _ in profile.kernels}


def offset_views(module, draw):
    x = draw(B, 2 * T, I + 1)[:, 1::2, 1:].transpose(0, 1)
    h = draw(B * H + 3)[3:].view(B, H).expand(2, B, H)
    weights = {name: draw(w.numel() + 1)[1:].view(w.shape) for name, w in module.named_parameters()}
    return torch.func.functional_call(module, weights, (x, h))[0].sum()


def packed(module, draw):
    x = pack_padded_sequence(draw(T, B, I), [2, 5, 3], enforce_sorted=False)
    return module(x, draw.state(module, B))


def test_results_and_gradients_match_torch(mps):
    cases = [
        (nn.LSTM(I, H, 2, batch_first=True, bidirectional=True), plain_call),
        (nn.LSTM(I, H, 2, dropout=1.0), packed),
        (nn.GRU(I, H, 2), offset_views),
        (nn.LSTMCell(I, H), plain_call),
    ]
    for module, use in cases:
        assert devices_that_match_torch(module, use) == {"mps"}


def test_dropout_and_resets_give_the_cpus_results(mps):
    lstm, x = mt.LSTM(I, H, 2, dropout=0.3), torch.randn(T, B, I)
    resets = (torch.rand(B, T + 1) > 0.6)[:, 1:].T
    torch.manual_seed(4)
    y, _ = lstm(x, resets=resets)
    torch.manual_seed(4)
    weights = {name: weight.numpy() for name, weight in lstm.state_dict().items()}
    seed = int(torch.randint(2**62, ()))
    want, _ = refimpl.lstm_forward(
        weights, x.numpy(), resets=resets.numpy(), dropout=0.3, seed=seed
    )
    assert_tensors_close(y, torch.from_numpy(want))


@pytest.fixture(params=["look-alike"] + ["real"] * torch.mps.is_available())
def library(request):
    """`torch.mps` or its look-alike, and where its tensors live."""
    return (torch.mps, "mps") if request.param == "real" else (Mps(), "cpu")


def test_tensors_are_bound_at_their_offsets_and_integers_are_narrowed(library):
    module, home = library
    kernel = module.compile_shader(COPY.source()).probe
    x, y = torch.randn(3 * THREADS, device=home), torch.zeros(3 * THREADS, device=home)
    stamps = torch.zeros(8, dtype=torch.int32, device=home)
    sizes = {"threads": 2 * THREADS, "group_size": THREADS}
    kernel([5], stamps[4:], x[THREADS:], y[::2], **sizes, arg_casts={0: "int32"})
    module.Event().record()
    assert kernel.max_threads_per_threadgroup == THREADS
    assert stamps.tolist() == [0, 0, 0, 0, THREADS, 1, 1, 0]
    assert torch.equal(y, torch.cat([x[THREADS:] + 5, torch.zeros(THREADS, device=home)]))
    with pytest.raises(SyntaxError, match="no_such_name"):
        module.compile_shader(COPY.source().replace("p.n", "no_such_name"))


@pytest.mark.parametrize(("limit", "value"), [("COMMAND_BUFFER_SECONDS", 0), ("MAX_DISPATCHES", 1)])
def test_a_long_job_is_divided_among_command_buffers(mps, monkeypatch, limit, value):
    monkeypatch.setattr(apple, limit, value)
    waiting = MpsLauncher._waiting  # the look-alike would not see torch's commit in a copy
    monkeypatch.setattr(MpsLauncher, "_waiting", lambda own: mps.record() or waiting(own))
    with preference.preferring(preference.SHORT_LAUNCHES):
        assert devices_that_match_torch(nn.LSTM(I, H), plain_call) == {"mps"}
    assert max(mps.command_buffers) == 1


def test_stamps_that_overflow_their_buffer_are_all_read(mps, monkeypatch):
    monkeypatch.setattr(mps_stamps, "_BUFFER_WORDS", 4)
    assert devices_that_match_torch(nn.LSTM(I, H, 2), plain_call) == {"mps"}
    mps.drops = lambda name: name == "rnn_inputs"
    mps.device.raise_failure = lambda: None  # later kernels read what was never written
    with pytest.raises(mr.DeviceError, match="rnn_inputs.* did not finish"), torch.no_grad():
        mt.LSTM(I, H, 2)(torch.randn(T, B, I))


def train(lstm, x, **options):
    lstm(x, **options)[0].sum().backward()


@pytest.mark.parametrize(("version", "waits"), [("2.7.1", 1), ("2.14.1", 1), ("2.15.0", 0)])
def test_a_call_or_a_step_waits_once_or_never(mps, monkeypatch, version, waits):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    lstm, x = mt.LSTM(I, H, 2, dropout=0.5), torch.randn(T, B, I)
    lengths = torch.tensor([2, 5, 3])
    train(lstm, x, lengths=lengths)
    copies, cpu = [], torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: copies.append(1) or cpu(tensor))
    for _ in range(3):
        recorded = len(mps.command_buffers)
        with mr.profile() as step:
            train(lstm, x, lengths=lengths)
        with mr.profile() as call, torch.no_grad():
            lstm(x, lengths=lengths)
        assert (step.waits, step.commits) == (waits, 2 * waits) and step.launches > 10
        assert (call.waits, call.commits) == (waits, waits)
        assert len(mps.command_buffers) - recorded == waits
    assert len(copies) == 6 * waits


def test_a_torch_that_reports_failures_gives_the_same_results(mps, monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.16.0"))
    assert devices_that_match_torch(nn.LSTM(I, H, 2, bidirectional=True), packed) == {"mps"}


def test_an_error_of_torchs_in_the_self_check_gives_way_to_the_cpu(mps, monkeypatch):
    def failing(tensor, *arguments, copy=False, **options):
        if copy:
            raise RuntimeError("Impacting Interactivity")
        return to(tensor, *arguments, **options)

    to = torch.Tensor.to
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.15.0"))
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="Impacting Inter"):
        patch.setattr(torch.Tensor, "to", failing)
        mt.GRUCell(I, H)(torch.ones(I))
    assert devices_that_match_torch(nn.LSTM(I, H), plain_call) == {"cpu"}


@pytest.fixture
def spoilt_step(mps):
    """In a training loop, a forward pass whose time loop the GPU dropped."""
    lstm, x = mt.LSTM(I, H), torch.randn(T, B, I)
    train(lstm, x)
    lstm.zero_grad()
    mps.drops = lambda name: name.startswith("forward")
    y, (h, c) = lstm(x)
    mps.drops = lambda name: False
    assert all(result.isnan().all() for result in (y, h, c))
    return lstm, x, y


def test_a_spoilt_training_step_raises_in_its_backward_pass_on_any_thread(spoilt_step):
    lstm, x, y = spoilt_step
    with ThreadPoolExecutor(1) as thread, pytest.raises(mr.DeviceError, match="forward.* did not"):
        thread.submit(y.sum().backward).result()
    assert all(weight.grad is None for weight in lstm.parameters())
    train(lstm, x)
    assert all(weight.grad.isfinite().all() for weight in lstm.parameters())


def test_without_a_backward_pass_the_next_call_raises_and_so_does_a_late_one(spoilt_step):
    lstm, x, y = spoilt_step
    with pytest.raises(mr.DeviceError, match="forward.* did not finish"):
        lstm(x)
    assert lstm(x)[0].isfinite().all()
    with pytest.raises(mr.DeviceError, match="the forward pass failed.*did not finish"):
        y.sum().backward()


def test_with_no_later_call_the_error_comes_at_exit():
    script = """
import torch, metalrnn.torch as mt
from metalrnn.backend import selfcheck
from metalrnn.torch import _binders
from tests.pytorch.mps_lookalike import Mps
torch.__version__, selfcheck.failure, mps = "2.13.0", lambda device: None, Mps()
binder = _binders.on_mps(torch.device("cpu"), mps)
_binders.find = lambda *_: binder
cell, x = mt.GRUCell(4, 6), torch.randn(3, 4)
cell(x).sum().backward()
mps.drops = lambda name: True
print(bool(cell(x).isnan().all()))
"""
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert done.stdout == "True\n" and "did not finish on device 'mps'" in done.stderr


def test_a_table_is_copied_from_memory_that_lasts_until_the_gpu_has_read_it(monkeypatch):
    has_passed, sources, to = False, [], torch.Tensor.to

    def noting(tensor, home, non_blocking=False):
        sources.append((weakref.ref(tensor), non_blocking))
        return to(tensor, home, copy=True)

    event = SimpleNamespace(record=lambda: None, query=lambda: has_passed)
    module, table = SimpleNamespace(Event=lambda: event), torch.tensor([2, 5, 3])
    monkeypatch.setattr(torch.Tensor, "to", noting)
    monkeypatch.setattr(_indices, "_being_copied", deque())
    for _ in range(2):
        assert _indices.copy_without_waiting(table, "cpu", module).tolist() == [2, 5, 3]
    table.zero_()
    assert [(source().tolist(), flag) for source, flag in sources] == [([2, 5, 3], True)] * 2
    has_passed = True
    _indices.copy_without_waiting(table, "cpu", module)
    assert [source() is None for source, _ in sources] == [True, True, False]


@pytest.mark.parametrize("earlier_calls", [1, 3])
def test_a_dropped_launch_raises_in_its_own_call_and_the_device_stays_usable(mps, earlier_calls):
    lstm, x = mt.LSTM(I, H), torch.randn(T, B, I)
    for _ in range(earlier_calls):
        want, _ = lstm(x)
    mps.drops = lambda name: name.startswith(("forward", "backward"))
    with pytest.raises(mr.DeviceError, match="forward.* did not finish on device 'mps'"):
        lstm(x)
    with pytest.raises(mr.DeviceError, match="backward.* did not finish"):
        want.sum().backward()
    mps.drops = lambda name: False
    assert torch.equal(lstm(x)[0], want)


@pytest.mark.parametrize(
    ("fault", "value", "cause"),
    [("drops", lambda name: True, "did not finish"), ("thread_limit", 16, "granted 16")],
)
def test_a_gpu_that_fails_the_self_check_gives_way_to_the_cpu(mps, fault, value, cause):
    setattr(mps, fault, value)
    with pytest.warns(RuntimeWarning, match=f"(?s)'mps' failed its self-check.*{cause}"):
        assert devices_that_match_torch(nn.LSTM(I, H), plain_call) == {"cpu"}


def test_the_first_call_may_come_from_a_tracer(mps):
    cell, x = mt.GRUCell(I, H), torch.randn(B, I)
    assert torch.equal(torch.compile(cell, backend="aot_eager", fullgraph=True)(x), cell(x))


def test_collecting_a_launcher_runs_no_torch_operation(mps, monkeypatch):
    """The collector may run inside a tracer, which would record the operation."""
    reports = []
    monkeypatch.setattr("metalrnn.backend.launchers.mps._report_at_exit", reports.append)
    launcher = weakref.ref(MpsLauncher(torch.device("cpu"), mps, "a chip"))
    gc.collect()
    assert launcher() is None and not reports
