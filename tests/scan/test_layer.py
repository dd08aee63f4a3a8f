"""`Scan` as a module: its options, what it reads afresh, and torch's machinery around it."""

import copy
import pickle
import types
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import metalrnn as mr
import metalrnn.torch as mt
from metalrnn._tools.fuzz.plain_loop import plain_loop
from tests.scan.published import BaLSTM, Elman
from tests.scan.support import B, H, I, T, assert_close, each, flat, gradients, home_of, ragged

GAIN = 0.5


def agrees(layer, x, state, *constants, run=None):
    sources = [*flat((x, state, constants)), *layer.parameters()]
    got = (layer if run is None else run)(x, state, *constants)
    want = plain_loop(layer.cell, x, state, *constants, output=layer.output)
    assert_close((got, gradients(got, sources)), (want, gradients(want, sources)))


@pytest.fixture
def layer():
    return mt.Scan(BaLSTM())


@pytest.fixture
def given(layer):
    return each(layer.cell.sample(), torch.Tensor.requires_grad_)


def test_a_stale_trace_is_never_used(monkeypatch):
    class Cell(Elman):
        shift = 0.0

        def forward(self, x, h, number=1.0):
            h = self.activation(self.W(x) + self.R(h) * self.scale) * GAIN * local + self.shift
            return h * self.config.gains[0] * number + (self.running if self.training else 0)

    cell, local = Cell(), 1.0
    cell.scale, cell.activation, cell.config = 1.0, nn.Tanh(), types.SimpleNamespace(gains=[1.0])
    cell.register_buffer("running", torch.randn(H))
    layer, (x, h) = mt.Scan(cell), cell.sample()

    def assign_local():
        nonlocal local
        local = 0.75

    for change in [
        lambda: None,
        lambda: cell.R.weight.data.mul_(2),
        lambda: setattr(cell.R, "weight", nn.Parameter(torch.randn(H, H) / 4)),
        lambda: cell.running.add_(1),
        lambda: cell.R.requires_grad_(False),
        lambda: cell.R.requires_grad_(True),
        layer.eval,
        lambda: setattr(cell, "scale", 0.25),
        lambda: setattr(cell, "activation", nn.Sigmoid()),
        lambda: cell.config.gains.insert(0, 1.5),
        lambda: setattr(Cell, "shift", 0.125),
        lambda: monkeypatch.setitem(globals(), "GAIN", 1.25),
        assign_local,
        lambda: setattr(layer, "output", torch.sin),
    ]:
        change()
        agrees(layer, x, h)
    agrees(layer, x, h, 0.5)


def test_a_bound_method_and_a_closure_reach_their_modules():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.scan = Elman(), mt.Scan(self.step)

        def step(self, x, h):
            return self.inner(x, h)

    model = Model()
    x, h = model.inner.sample()
    want = gradients(plain_loop(model.inner, x, h), model.parameters())
    for layer in model.scan, mt.Scan(lambda x, h: model.inner(x, h)):
        assert_close(gradients(layer(x, h), model.parameters()), want)


def test_functional_call_and_tied_tensors(layer, given):
    other = BaLSTM()
    other.norm_h = other.norm_x
    named = {f"cell.{name}": p for name, p in other.named_parameters(remove_duplicate=False)}
    x, (h, _) = given
    layer(x, (h, h))
    got, want = torch.func.functional_call(layer, named, (x, (h, h))), plain_loop(other, x, (h, h))
    sources = [h, *other.parameters()]
    assert_close((got, gradients(got, sources)), (want, gradients(want, sources)))


def test_a_new_T_or_B_or_other_options_compile_nothing(device):
    home = home_of(device)
    cell = BaLSTM().to(home)

    def train(steps, rows, reverse=False, **options):
        x, state = torch.randn(steps, rows, I).to(home), tuple(torch.randn(2, rows, H).to(home))
        mt.Scan(cell, reverse=reverse, backend=device)(x, state, **options)[0].sum().backward()

    train(T, B)
    with mr.profile() as short:
        train(2, B)
    with mr.profile() as long:
        train(9, B)
    with mr.profile() as others:
        train(1, 1)
        train(2, 40, reverse=True, **ragged(2, 40))
    assert short.compiles == long.compiles == others.compiles == 0
    assert 0 < sum(short.kernels.values()) == sum(long.kernels.values())


def test_batch_first_views_and_nan_in_the_padding(device):
    home, cell, options = home_of(device), BaLSTM(), ragged()
    x, state = each(cell.sample(), torch.Tensor.requires_grad_)
    sources = [x, *state]
    want = plain_loop(cell, x, state, **options)
    want = want, gradients(want, [*sources, *cell.parameters()])
    padding = torch.arange(T)[:, None] >= torch.tensor(options["lengths"])
    spaced = torch.stack([x.masked_fill(padding[..., None], torch.nan)] * 2, -1).to(home)[..., 0]
    layer = mt.Scan(copy.deepcopy(cell).to(home), batch_first=True, backend=device)
    y, final = layer(
        spaced.transpose(0, 1),
        each(state, lambda part: part.to(home).T.contiguous().T),
        lengths=torch.tensor(options["lengths"], device=home),
        resets=(options["resets"] | padding).T,
    )
    got = y.transpose(0, 1), final
    assert_close((got, gradients(got, [*sources, *layer.parameters()])), want)


@pytest.mark.parametrize("reverse", [False, True])
def test_lengths_and_resets_mean_what_they_do_for_the_lstm(reverse):
    lstm, options = mt.LSTM(I, H, bidirectional=True), ragged(T, 6)
    cell, x, state = nn.LSTMCell(I, H), torch.randn(T, 6, I), torch.randn(2, 2, 6, H)
    for name in cell.state_dict():
        setattr(cell, name, getattr(lstm, f"{name}_l0{'_reverse' * reverse}"))
    options["resets"][0, :3] = True
    y, (h, c) = lstm(x, tuple(state), **options)
    got = mt.Scan(cell, reverse=reverse)(x, tuple(state[:, int(reverse)]), **options)
    assert_close(got, (y.chunk(2, 2)[reverse], h[int(reverse)], c[int(reverse)]))


def test_no_nan_crosses_a_reset(device):
    x, resets = torch.ones(T, B, H, device=home_of(device)), torch.zeros(T, B, dtype=torch.bool)
    x[1], resets[2] = torch.nan, True
    y, _ = mt.Scan(torch.add, backend=device)(x.requires_grad_(), x[0].detach(), resets=resets)
    (grad,) = torch.autograd.grad(y, x, x.detach().flip(0))
    assert y[:, 0, 0].isnan().tolist() == [False, True, False, False, False]
    assert grad[:, 0, 0].isnan().tolist() == [False, False, True, True, False]


@pytest.mark.parametrize(
    ("steps", "rows", "lengths"), [(0, B, None), (T, 0, None), (T, B, [0] * B)]
)
def test_empty_input(layer, steps, rows, lengths):
    x = torch.full((steps, rows, I), torch.nan, requires_grad=True)
    state = each(tuple(torch.randn(2, rows, H)), torch.Tensor.requires_grad_)
    y, final = layer(x, state, lengths=lengths)
    assert_close((y, final), (torch.zeros(steps, rows, H), state))
    (y.sum() + final[1].sum()).backward()
    assert state[1].grad.eq(1).all()
    assert not any(tensor.grad.any() for tensor in (x, state[0], *layer.parameters()))


def test_tiny_gradients_keep_their_accuracy(layer, given):
    y, _ = layer(*given)
    grad, sources = torch.randn_like(y), [*flat(given), *layer.parameters()]
    usual = torch.autograd.grad(y, sources, grad, retain_graph=True)
    assert_close([g * 2.0**40 for g in torch.autograd.grad(y, sources, grad * 2.0**-40)], usual)


def test_results_keep_their_tuples_and_can_be_changed_in_place():
    State = namedtuple("State", "h rest")
    layer = mt.Scan(lambda x, s: State(s.h + x[0], [s.rest[0] * s.h]), output=lambda s: s)
    x, state = torch.randn(T, B, H, requires_grad=True), State(torch.ones(B, H), [torch.ones(B, H)])
    y, final = layer([x], state)
    assert type(y) is type(final) is State and type(final.rest) is list
    sum(tensor.mul_(2).sum() for tensor in flat((y, final))).backward()
    assert x.grad.any()


def test_inference_needs_no_backward_and_leaves_later_training_alone(layer, given):
    want = plain_loop(layer.cell, *given)
    for mode in torch.inference_mode, torch.no_grad:
        with mode():
            assert_close(got := layer(*each(given, torch.clone)), want)
        assert not got[0].requires_grad and "Backward pass" not in layer.explain()
    agrees(layer, *given)
    with torch.inference_mode():
        made_there = mt.Scan(Elman())
        arguments = made_there.cell.sample()
        assert_close(made_there(*arguments), plain_loop(made_there.cell, *arguments))


def test_tracing_leaves_no_mark(layer, given):
    seen, layer.cell.unlike_any_other = [], object()
    layer.cell.R.weight.register_hook(seen.append)
    random_state = torch.get_rng_state()
    layer(*given)
    assert not seen and torch.get_rng_state().equal(random_state)
    assert all(tensor.grad is None for tensor in (*flat(given), *layer.parameters()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_first_call_in_a_checkpoint(layer, given, reentrant):
    layer.cell.unlike_any_other, (x, state) = object(), given
    checkpoint(lambda x: layer(x, state)[0], x, use_reentrant=reentrant).square().sum().backward()
    assert_close(x.grad, torch.autograd.grad(plain_loop(layer.cell, x, state)[0].square().sum(), x))


def test_torch_compile_around_it(layer, given):
    layer.cell.unlike_any_other = object()
    compiled = torch.compile(lambda x, state: layer(x.abs() * x.sign(), state), backend="aot_eager")
    agrees(layer, *given, run=compiled)
    layer.cell.norm_c.eps = 0.5
    agrees(layer, *given, run=torch.compile(layer, backend="aot_eager"))
    agrees(layer, *given, run=compiled)


def test_pickles_and_copies(layer, given):
    want = layer(*given)
    assert list(layer.state_dict()) == [f"cell.{name}" for name in layer.cell.state_dict()]
    for twin in pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer):
        assert_close(twin(*given), want)
        nn.init.zeros_(twin.cell.R.weight)
        agrees(twin, *given)


def test_half_precision_and_autocast_run_the_loop_in_float32(layer, given):
    want = layer(*given)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(layer(*given), want)
        assert layer(given[0].bfloat16(), given[1])[0].dtype is torch.float32
    y, _ = layer.bfloat16()(*each(given, torch.Tensor.bfloat16))
    y.sum().backward()
    assert y.dtype is layer.cell.R.weight.grad.dtype is torch.bfloat16
    torch.testing.assert_close(y.float(), want[0], atol=0.1, rtol=0)


def test_the_route_of_mps_tensors(mps, layer, given):
    with mr.profile() as profile:
        agrees(layer, *given)
    assert {name for name, _ in profile.kernels} == {"mps"}


def test_explain_shows_the_phases_what_is_hoisted_and_the_metal_text(layer, given, capsys):
    layer(*given)
    text = layer.explain()
    assert capsys.readouterr().out == text + "\n"
    assert f"mm -> (T, {B}, {4 * H}), once for all steps, at published.py" in text
    assert "native_layer_norm -> " in text and f"product with a matrix of {H} x {4 * H}" in text
    assert "inline void take_phase(Backward, uint phase, Row row)" in text


def test_with_no_steps_a_cell_still_sees_which_tensors_need_gradients():
    def cell(x, h):
        assert x.requires_grad and h.requires_grad
        return h + x

    y, _ = mt.Scan(cell)(torch.zeros(0, B, H, requires_grad=True), torch.randn(B, H))
    assert y.shape == (0, B, H)
