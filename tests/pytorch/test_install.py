"""`install`: torch's own classes on our kernels."""

import copy
import io
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils.rnn import pack_padded_sequence

import metalrnn as mr
import metalrnn.torch as mt
from tests.pytorch.support import (
    B,
    Draw,
    H,
    I,
    T,
    assert_tensors_close,
    needs_torchscript,
    observe,
    plain_call,
)

pytestmark = pytest.mark.filterwarnings(
    "error:metalrnn.torch.install",
    "ignore:.*torch.jit.*deprecated",
    "ignore:LSTM with projections",
    "ignore::torch.jit.TracerWarning",
)

LAYERS = {
    "lstm": lambda: nn.LSTM(I, H, 2, batch_first=True, bidirectional=True),
    "projected": lambda: nn.LSTM(I, H, 2, bias=False, proj_size=2),
    "gru": lambda: nn.GRU(I, H, 2, dropout=1.0),
    "tanh": lambda: nn.RNN(I, H, bias=False, bidirectional=True),
    "relu": lambda: nn.RNN(I, H, 2, "relu", dropout=0.5).eval(),
}
CELLS = {
    "lstm cell": lambda: nn.LSTMCell(I, H),
    "gru cell": lambda: nn.GRUCell(I, H, bias=False),
    "tanh cell": lambda: nn.RNNCell(I, H),
    "relu cell": lambda: nn.RNNCell(I, H, nonlinearity="relu"),
}


@pytest.fixture(autouse=True)
def uninstalled_after():
    yield
    mt.uninstall()


class Outputs(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x):
        return self.rnn(x)


def packed_call(module, draw):
    x = pack_padded_sequence(draw(T, B, I), [2, T, 3], enforce_sorted=False)
    return module(x, draw.state(module, B))


def check(module, use, target):
    want = observe(copy.deepcopy(module).double(), use, torch.float64)
    with mt.install(target.backend), mr.profile() as profile:
        got = observe(module.to(target.home), use, home=target.home)
    assert {device for device, _ in profile.kernels} == {target.backend or target.home}
    assert_tensors_close(got, want)


def is_on_our_kernels():
    with mr.profile() as profile:
        plain_call(nn.GRU(I, H), Draw())
    return profile.launches > 0


@pytest.mark.parametrize("name", LAYERS | CELLS)
def test_dense_input(name, target):
    check((LAYERS | CELLS)[name](), plain_call, target)


@pytest.mark.parametrize("name", LAYERS)
def test_packed_input(name, target):
    check(LAYERS[name](), packed_call, target)


def test_a_cell_with_one_bias_and_unbatched_input(target):
    cell = nn.GRUCell(I, H)
    cell.bias_ih = None
    want = observe(copy.deepcopy(cell).double(), lambda m, d: m(d(I), d(H)), torch.float64)
    with mt.install(target.backend):
        got = observe(cell.to(target.home), lambda m, d: m(d(I), d(H)), home=target.home)
    assert_tensors_close(got, want)


@pytest.mark.parametrize(
    "compiled", [lambda m: torch.jit.script(m), lambda m: torch.jit.trace(m, torch.ones(2, B, I))]
)
@needs_torchscript
def test_a_loaded_torchscript_model(compiled):
    def use(module, draw):
        return module(draw(B, T, I))

    lstm, file = Outputs(LAYERS["lstm"]()), io.BytesIO()
    torch.jit.save(compiled(lstm), file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    with mt.install(), mr.profile() as profile:
        got = observe(loaded, use)
    assert profile.launches
    assert_tensors_close(got, observe(lstm.double(), use, torch.float64))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["lstm", "gru cell"])
def test_without_gradients(name, mode, target):
    module = (LAYERS | CELLS)[name]()
    want = plain_call(module, Draw())
    module.to(target.home)
    with mt.install(target.backend), mode(), mr.profile() as profile:
        got = plain_call(module, Draw(home=target.home))
    assert profile.launches and not got[0].requires_grad
    assert_tensors_close(got, want)


def test_dropout_is_that_of_a_converted_module(target):
    gru, runs = nn.GRU(I, H, 2, dropout=0.5).to(target.home), []
    with mt.install(target.backend):
        for module in gru, target.convert(gru):
            torch.manual_seed(3)
            runs.append(observe(module, plain_call, home=target.home))
    assert_tensors_close(*runs)


def test_a_second_derivative(target):
    def use(lstm, draw):
        x = draw(T, B, I)
        return torch.autograd.grad(lstm(x)[0].square().sum(), x, create_graph=True)

    check(nn.LSTM(I, H), use, target)


def test_uninstall_and_blocks_restore_what_was_there():
    mt.uninstall()
    kept = mt.install(), mt.install()
    with mt.install():
        assert is_on_our_kernels()
    assert is_on_our_kernels() and kept
    mt.uninstall()
    assert not is_on_our_kernels()
    with pytest.raises(KeyError), mt.install():
        raise KeyError
    with pytest.raises(ValueError, match="backend must be"):
        mt.install("gpu")
    assert not is_on_our_kernels()
    assert "AutogradCPU" not in torch._C._dispatch_dump("aten::gru.input")


def test_a_block_restores_the_backend(gpu):
    mt.install(gpu)
    with mt.install():
        pass
    with mr.profile() as profile:
        plain_call(nn.GRU(I, H), Draw())
    assert {device for device, _ in profile.kernels} == {gpu}


def complex_call():
    gru = nn.GRU(I, H, dtype=torch.complex64)
    y, _ = gru(torch.randn(T, B, I, dtype=torch.complex64))
    (grad,) = torch.autograd.grad(y.abs().sum(), gru.weight_hh_l0)
    return torch.view_as_real(y), torch.view_as_real(grad.resolve_conj())


def forward_mode_call():
    with forward_ad.dual_level():
        x = forward_ad.make_dual(torch.randn(B, I), torch.randn(B, I))
        return forward_ad.unpack_dual(nn.GRUCell(I, H)(x)).tangent


def transformed_call():
    gru = nn.GRU(I, H)
    return torch.func.grad(lambda x: gru(x)[0].square().sum())(torch.randn(T, B, I))


@pytest.mark.parametrize(
    ("call", "cause"),
    [(complex_call, "complex64"), (forward_mode_call, "forward-mode"), (transformed_call, "func")],
)
def test_what_we_cannot_serve_goes_to_torch_with_one_warning(call, cause):
    def seeded():
        torch.manual_seed(1)
        return call()

    want = seeded()
    with mt.install(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_tensors_close(seeded(), want)
    (message,) = [str(w.message) for w in caught if "metalrnn" in str(w.message)]
    assert cause in message


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_of_a_cell():
    cell, x, h = nn.GRUCell(I, H), torch.randn(T, B, I), torch.randn(T, B, H)
    want = cell(x.flatten(0, 1), h.flatten(0, 1)).unflatten(0, (T, B))
    with mt.install():
        assert_tensors_close(torch.func.vmap(cell)(x, h), want)


@pytest.mark.parametrize("x", [torch.ones(B, I + 1), torch.ones(B, I).double()])
def test_a_wrong_call_gets_torchs_error(x):
    cell = nn.LSTMCell(I, H)
    with pytest.raises(RuntimeError) as theirs:
        cell(x)
    with mt.install(), pytest.raises(RuntimeError) as ours:
        cell(x)
    assert str(ours.value) == str(theirs.value)


@needs_torchscript
def test_what_is_saved_traced_or_exported_does_not_name_us():
    lstm, x = nn.LSTM(I, H), torch.randn(T, B, I)
    want = lstm(x)
    with mt.install():
        program = torch.export.export(lstm, (x,))
        for graph in str(torch.jit.trace(lstm, x).graph), str(program.graph):
            assert "lstm" in graph and "metalrnn" not in graph
        assert "metalrnn" not in str(program.run_decompositions().graph)
        assert b"metalrnn" not in pickle.dumps(lstm)
        with mr.profile() as profile:
            assert_tensors_close(program.module()(x), want)
    assert profile.launches


def test_a_compiled_model(target):
    def use(model, draw):
        def call(x):
            return model[1](model[0](x.sin())[0][-1])

        torch.compiler.reset()
        is_checked = draw.dtype is torch.float32
        return (torch.compile(call, backend="aot_eager") if is_checked else call)(draw(T, B, I))

    check(nn.ModuleList([nn.LSTM(I, H), nn.GRUCell(H, 2)]), use, target)
