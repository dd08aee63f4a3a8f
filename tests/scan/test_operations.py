"""Each operation that a cell may use gives torch's values and gradients."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import metalrnn.torch as mt
from metalrnn._tools.fuzz.plain_loop import plain_loop
from tests.scan.published import Spike, norm, vector
from tests.scan.support import B, H, I, T, assert_close, compare, gradients, home_of, ragged

# Many share one cell, since each cell is a compile.
SMOOTH = [
    *(torch.exp, torch.expm1, torch.exp2, torch.sin, torch.cos, torch.atan, torch.erf, torch.erfc),
    *(torch.sinh, torch.cosh, F.softplus, F.logsigmoid, F.elu, F.selu, F.celu, F.silu, F.gelu),
    *(F.mish, F.tanhshrink, F.softsign, torch.square),
    lambda h: F.gelu(h, approximate="tanh"),
    lambda h: F.softplus(h, 2, 1),
    lambda h: torch.tan(h / 8),
    lambda h: torch.atanh(h / 8),
    lambda h: torch.asin(h / 5) + 2 * torch.acos(h / 5) + h.asinh() + (h * h + 1.5).acosh(),
    lambda h: torch.logit(h.sigmoid(), 0.2),
    lambda h: torch.atan2(h, (5 * h).sin()),
    lambda h: torch.hypot(h, h.cos()),
    lambda h: torch.logaddexp(h, -h),
    lambda h: torch.addcdiv(h, h, h * h + 1, value=2),
    lambda h: 2**h + h**3 + (h.abs() + 1) ** h + (h * h + 1) ** -1.5 + h**0,
    *(lambda h, f=f: f(h * h + 0.5) for f in (torch.log, torch.log1p, torch.log2, torch.log10)),
    *(lambda h, f=f: f(h * h + 0.5) for f in (torch.sqrt, torch.rsqrt, torch.reciprocal)),
]
KINKED = [
    *(torch.relu, F.relu6, F.leaky_relu, F.hardtanh, F.hardsigmoid, F.hardshrink, F.softshrink),
    *(torch.abs, torch.sign, torch.floor, torch.ceil, torch.trunc, torch.round, torch.frac, F.elu),
    lambda h: F.hardswish(h + 0.25),  # torch's releases differ at its kinks
    lambda h: F.threshold(h, 0.5, -2.0),
    lambda h: h.clamp(-1, 1) + h.clamp_min(0) + h.clamp_max(0.5),
    lambda h: h.clamp(h.flip(1) - 1, h.flip(1) + 1),
    lambda h: torch.maximum(h, -h) + 2 * torch.min(h, h * 0),
    lambda h: (
        h % 2 + h.fmod(1.5) + h.div(2, rounding_mode="floor") + h.div(2, rounding_mode="trunc")
    ),
    lambda h: h * ((h == 0) | (h > 1) ^ (h <= -1) & ~(h != 3)),
    lambda h: h.masked_fill(h < 0, 2.0) + h.long() + torch.where(h >= 0.5, h, 0.25),
    lambda h: h * h.clamp(-1, 1).amax(1, keepdim=True) + h.amin(1, keepdim=True),
    lambda h: F.normalize(h * 0, dim=1, eps=0.5) + (h * 0).std(1, keepdim=True),
]
WITH_TIES = [
    lambda h: h.clamp(-1, 1).max(1, keepdim=True)[0] * h.round().min(1)[1][:, None],
    lambda h: torch.stack([h, -h, h.abs()], 1).min(1)[0] + torch.stack([h, -h, h], 1).max(1)[0],
    lambda h: torch.stack([h, -h, h.abs(), h], 1).amax(1),
    lambda h: h.round().repeat(1, 6).view(-1, 36, 2).amax(2),
    lambda h: h.view(-1, 3, 4).clamp(-3, 3).argmax(2) + 4.0 * h.abs().view(-1, 3, 4).argmin(-1),
    lambda h: h * (h == 0).any(1, keepdim=True) + 2 * h * (h > -9).all(1, keepdim=True),
    lambda h: h * (h > -9).amin(1, True) + h * (h > -8).min(1, True)[0] + h.long().nan_to_num(),
    lambda h: torch.fmax(h, -h) + 2 * torch.fmin(h, h * 0),
    lambda h: h.masked_fill(h > 1, math.nan).masked_fill(h < -1, -math.inf).nan_to_num(2, 3, 4),
]
ALONG_A_ROW = [
    lambda h: h - h.mean(-1, keepdim=True) + h.sum(1)[:, None],
    lambda h: h * h.var(1, keepdim=True) + h.std(1, keepdim=True, unbiased=False),
    lambda h: h * sum(torch.var_mean(h, 1, keepdim=True)) + sum(torch.std_mean(h, 1, keepdim=True)),
    lambda h: h.norm(dim=1, keepdim=True) + h.norm(1, 1, True) + h.norm(math.inf, 1, True) * h,
    lambda h: F.layer_norm(h.view(-1, 3, 4), [4]).flatten(1) + F.rms_norm(h, [H]),
    lambda h: F.group_norm(h, 2),
    lambda h: h.softmax(1).cumsum(1) + h.log_softmax(1) + h.logsumexp(1, keepdim=True),
    lambda h: (
        h.view(-1, 6, 2).sum(2).repeat(1, 2) + h.view(-1, 2, 6).sum(1).repeat_interleave(2, 1)
    ),
    lambda h: F.pad(h[:, 2:], (3, -1), value=0.5) + h[:, ::2].tile(2) + F.glu(h).repeat(1, 2),
    lambda h: h[:, [*range(5, H), *range(5)]] + torch.stack(h.chunk(2, 1), 2).flatten(1),
    lambda h: (h.view(-1, 3, 4).tril() + 2 * h.view(-1, 3, 4).triu(2)).flatten(1),
    lambda h: F.cosine_similarity(h.view(-1, 3, 4), h[:, None, 2:6] * 2, dim=2, eps=2),
    lambda h: torch.stack([h, h * h]).transpose(0, 1)[:, 1] + h.T.T,
    lambda h: torch.einsum("bi,bj->bij", h[:, :3], h[:, 3:7]).flatten(1),
    lambda h: (h.view(-1, 3, 4) @ h.view(-1, 4, 3)).sum(1).repeat(1, 4),
]


def each_of(functions, device, state):
    """One step whose outputs are the functions of the state."""
    output = lambda h: tuple(function(h) for function in functions)  # noqa: E731
    compare(lambda x, h: h + x, torch.zeros(1, *state.shape), state, device=device, output=output)


def test_smooth_functions(device):
    each_of(SMOOTH, device, torch.randn(B, H))


def test_smooth_functions_in_float64():
    output = lambda h: tuple(function(h) for function in SMOOTH)  # noqa: E731
    compare(torch.add, torch.randn(1, B, H), torch.randn(B, H), dtype=torch.float64, output=output)


@pytest.mark.parametrize("functions", [KINKED, WITH_TIES], ids=["kinks", "ties"])
def test_functions_at_their_kinks_and_ties(device, functions):
    halves = torch.arange(-18, 18).view(B, H) / 2
    each_of(functions, device, halves.T.reshape(B, H))


def test_sums_norms_and_shuffles_along_a_row(device):
    each_of(ALONG_A_ROW, device, torch.randn(B, H))


@pytest.mark.parametrize(
    "functions", [SMOOTH, KINKED, WITH_TIES, ALONG_A_ROW], ids=["smooth", "kinks", "ties", "rows"]
)
def test_the_same_functions_of_the_input(device, functions):
    """These are hoisted, so torch runs them, and what its operators return differs by device."""

    def cell(x, h):
        return h / 2 + sum(function(x).tanh().mean(1, keepdim=True) for function in functions)

    compare(cell, torch.randn(T, B, H), torch.randn(B, H), device=device)


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, norm, nn.RMSNorm])
def test_norms_of_the_input(device, kind):
    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = kind(H).eval()

        def forward(self, x, h):
            return (h + self.norm(x)).tanh()

    compare(Cell(), torch.randn(T, B, H), torch.randn(B, H), device=device)


def test_extreme_values_keep_their_relative_accuracy_and_their_nans(device):
    functions = (torch.exp, torch.expm1, torch.log, torch.log1p, torch.erf, torch.sqrt, F.softplus)
    functions += (
        F.logsigmoid,
        torch.relu,
        torch.tanh,
        torch.sigmoid,
        F.hardtanh,
        lambda h: h * (h > 0),
        *(torch.asin, torch.acos, torch.asinh, torch.acosh),
        lambda h: torch.fmax(h, -h.flip(1)) + torch.fmin(h, h.flip(1)) / 4,
        lambda h: torch.stack([h, h.flip(1)], 1).max(1)[0],
        lambda h: torch.stack([h, h.flip(1)], 1).amax(1),
    )
    sizes = [0, 1e-30, 1e-6, 0.2, 0.3, 0.999, 1, 30, 80, 1e4, 1e30, math.inf, math.nan]
    state = torch.tensor([sizes, [-size for size in sizes]])
    layer = mt.Scan(lambda x, h: h, output=lambda h: tuple(f(h) for f in functions), backend=device)
    found, _ = layer(torch.zeros(1, 2, 1, device=home_of(device)), state.to(home_of(device)))
    for function, got in zip(functions, found, strict=True):
        want = function(state.double()).float()
        torch.testing.assert_close(got[0].cpu(), want, rtol=2e-5, atol=1e-37, equal_nan=True)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_torchs_own_cells(device, kind):
    state = tuple(torch.randn(2, B, H)) if kind is nn.LSTMCell else torch.randn(B, H)
    compare(kind(I, H), torch.randn(T, B, I), state, device=device, **ragged())


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.GRUCell(I, H), nn.LSTM(H, H, 2)
        self.mixer = nn.Bilinear(I, H, H)

    def forward(self, x, state):
        low, *high = state
        low = self.first(x, low)
        high = tuple(part.transpose(0, 1) for part in high)
        _, high = self.second(self.mixer(x, low)[None], high)
        return low, *(part.transpose(0, 1) for part in high)


def test_our_own_modules_take_a_step_inside_a_cell():
    given = torch.randn(T, B, I), (torch.randn(B, H), *torch.randn(2, B, 2, H))
    cell = Stacked()
    with mt.install():
        compare(cell, *given, output=lambda state: state, **ragged())
    mt.convert(cell)
    assert isinstance(cell.first, mt.GRUCell) and isinstance(cell.second, mt.LSTM)
    compare(cell, *given, output=lambda state: state, **ragged())


class Deep(nn.Module):
    """Four rounds of products, computed weights, and states of three widths, one a matrix."""

    def __init__(self):
        super().__init__()
        self.embedding, self.raw = nn.Embedding(9, I), vector(H, H)
        self.backbone = nn.Sequential(
            *(
                nn.Linear(H + I + 5, 9),
                nn.PReLU(9),
                nn.BatchNorm1d(9).eval(),
                nn.Dropout(0.5).eval(),
            ),
            nn.utils.parametrizations.weight_norm(nn.Linear(9, 5)),
        )
        self.up, self.shared = vector(H, 5), nn.Linear(3, 3)
        self.register_buffer("keep", torch.rand(H, H) < 0.5)
        self.register_buffer("order", torch.randperm(H))

    def forward(self, inputs, state):
        (token, gap), (h, small, grid) = inputs, state
        small = self.backbone(torch.cat([h, self.embedding(token), small], 1)).tanh()
        mixed = (self.up @ small.T).T @ ((self.raw - self.raw.T) * self.keep)
        h = h[:, self.order] * torch.exp(-gap)[:, None] + mixed.tanh()
        return h, small, self.shared(grid).sin() + h[:, :2, None]


def test_products_in_turn_on_computed_weights(device):
    x = torch.randint(9, (T, B)), torch.rand(T, B)
    state = torch.randn(B, H), torch.randn(B, 5), torch.randn(B, 2, 3)
    compare(Deep(), x, state, device=device, output=lambda state: state, **ragged())


@pytest.mark.parametrize("rows", [1, 2, H])
def test_a_batch_as_large_as_another_axis_is_still_the_batch(rows):
    def cell(x, h, bias, own, heads):
        return (h.view(-1, 2, 6).transpose(0, 1) @ heads).transpose(0, 1).flatten(
            1
        ) * bias + own * x

    given = torch.randn(H), torch.randn(rows, 1), torch.randn(2, 6, 6) / 3
    compare(cell, torch.randn(T, rows, H), torch.randn(rows, H), *given, **ragged(T, rows))


def test_a_maximum_equals_one_of_its_values_however_they_are_rounded(device):
    def cell(x, h):
        scaled = h * x[:, -1:]  # one use of it may become a multiply-add, and another not
        mixed = h + scaled[:, 1:].repeat(1, 2)[:, :H]
        top = mixed.amax(1, keepdim=True)
        pairs = torch.stack([mixed, scaled.flip(1) - h], 1).amax(1)
        return (top + pairs + (mixed == top) + (mixed * 1e12).softmax(1).detach()).sin()

    compare(cell, torch.randn(2, 4 * B, H), torch.randn(4 * B, H), device=device)


def test_many_repeats_of_a_join_make_short_code():
    def cell(x, h):
        wide = torch.cat([h[:, 2:], h.tanh(), h[:, :1], h.sin()], 1).cos().repeat(1, 32)
        return (x / (wide.abs() + 0.5)).view(-1, 35, 32).mean(2)[:, :H]

    compare(cell, torch.randn(T, B, 35 * 32), torch.randn(B, H))


def test_attention_over_a_constant_memory():
    def cell(x, h, memory):
        weights = torch.bmm(memory, h[:, :, None]).softmax(1)
        return torch.tanh(x + torch.bmm(weights.transpose(1, 2), memory).squeeze(1))

    compare(cell, torch.randn(T, B, H), torch.randn(B, H), torch.randn(B, 4, H))


def test_changes_in_place_reach_every_view():
    def cell(x, h):
        total = x * 2
        head, frozen = total[:, :4], total.detach()[:, 4:8]
        head.mul_(3)
        total += h
        out = torch.zeros_like(h)
        out[:, 8:] = head + frozen.clone()
        out[:, :8] = total[:, 4:].tanh()
        out[h > 0.5] = 0.25
        with torch.no_grad():
            unseen = h.sin()
        return out + unseen * h.data.cos()

    compare(cell, torch.randn(T, B, H), torch.randn(B, H))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Clipped(Reversed):
    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.5, 0.5)


class Gated(torch.autograd.Function):
    """Two outputs, a saved output, a parameter, and a backward that is not the true one."""

    @staticmethod
    def forward(a, gain):
        return (a * gain).tanh(), a.abs()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs, output[0])

    @staticmethod
    def backward(ctx, first, second):
        a, gain, y = ctx.saved_tensors
        grad = first.clone()
        grad[y > 0.5] = 0
        return grad * gain + second * 0.25, (grad * a).sum(0)


class WithFunctions(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.gain = vector(H, H), vector(H)

    def forward(self, x, h):
        first, second = Gated.apply(Clipped.apply(h) @ Reversed.apply(self.weight), self.gain)
        from_x, _ = Gated.apply(Spike.apply(x, 2.0) + x, self.gain)
        return first + Reversed.apply(Reversed.apply(second * h).tanh()) + from_x


def test_custom_functions_keep_their_own_backward(device):
    compare(WithFunctions(), torch.randn(T, B, H), torch.randn(B, H), device=device, **ragged())


def test_a_state_that_passes_through_or_is_overwritten_and_outputs_that_are_not_floats():
    x, state = torch.randn(T, B, H, requires_grad=True), tuple(torch.randn(3, B, H))
    arguments = lambda x, s: (x, s[0], torch.ones_like(x)), x, state  # noqa: E731
    output = lambda s: (s[1], s[0] > 0, (s[1] > 0).sum(1))  # noqa: E731
    got = mt.Scan(arguments[0], output=output)(*arguments[1:])
    want = plain_loop(*arguments, output=output)
    assert [part.dtype for part in got[0]] == [torch.float32, torch.bool, torch.int64]
    assert_close((got, gradients(got, [x])), (want, gradients(want, [x])))
