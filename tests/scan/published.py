"""Published cells, written from their equations. `sample` gives each one's arguments."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from tests.scan.support import B, H, I, T


def vector(*shape, low=-0.5, high=0.5):
    return nn.Parameter(torch.empty(shape).uniform_(low, high))


def norm(width, **options):
    module = nn.LayerNorm(width, **options)
    for parameter in module.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    return module


def mask(*shape):
    return (torch.rand(shape) < 0.7) / 0.7


class Cell(nn.Module):
    gates, states, bias, output = 4, 2, True, None

    def __init__(self):
        super().__init__()
        self.W = nn.Linear(I, self.gates * H, self.bias)
        self.R = nn.Linear(H, self.gates * H, bias=False)

    def x(self):
        return torch.randn(T, B, I)

    def constants(self):
        return ()

    def sample(self):
        state = tuple(torch.randn(self.states, B, H))
        return self.x(), state if self.states > 1 else state[0], *self.constants()


def lstm_update(gates, c):
    i, f, g, o = gates.chunk(4, 1)
    return o.sigmoid(), f.sigmoid() * c + i.sigmoid() * g.tanh()


class SLSTM(Cell):
    """Whether n is all zero is asked of each row, where the library asks it of the batch."""

    states = 4

    def __init__(self, heads=3):
        super().__init__()
        self.R = None
        self.blocks = vector(heads, H // heads, 4 * H // heads)

    def forward(self, x, state):
        h, c, n, m = state
        heads = len(self.blocks)
        u = torch.bmm(h.view(-1, heads, H // heads).transpose(0, 1), self.blocks)
        u = u.view(heads, -1, 4, H // heads).permute(1, 2, 0, 3).reshape(-1, 4 * H)
        i, f, z, o = (self.W(x) + u).chunk(4, 1)
        kept = m + F.logsigmoid(f)
        m = torch.where(n.abs().sum(1, keepdim=True) == 0, i, torch.maximum(i, kept))
        i, f = (torch.minimum((a - m).exp(), torch.ones_like(a)) for a in (i, kept))
        c, n = f * c + i * z.tanh(), f * n + i
        return o.sigmoid() * c / n, c, n, m

    def sample(self):
        x, (h, c, n, m) = super().sample()
        return x, (h, c, n.abs() + 0.5, m)


class LiGRU(Cell):
    """Its batch norm is outside the loop, so x is the two normalised products."""

    gates, states, bias = 2, 1, False

    def recurrent(self, h):
        return self.R(h)

    def forward(self, x, h, keep):
        p, q = (x + self.recurrent(h)).chunk(2, 1)
        z = q.sigmoid()
        return z * h + (1 - z) * p.relu() * keep

    def x(self):
        return torch.randn(T, B, 2 * H)

    def constants(self):
        return (mask(B, H),)


class SLiGRU(LiGRU):
    def recurrent(self, h):
        return F.layer_norm(self.R(h), [2 * H])


class EALSTM(Cell):
    gates, output = 3, staticmethod(lambda state: state)

    def __init__(self):
        super().__init__()
        self.static = nn.Linear(4, H)

    def forward(self, x, state, attributes):
        f, o, g = (self.W(x) + self.R(state[0])).chunk(3, 1)
        c = f.sigmoid() * state[1] + self.static(attributes).sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c

    def constants(self):
        return (torch.randn(B, 4),)


class Peephole(Cell):
    def __init__(self):
        super().__init__()
        self.p = vector(3, H)

    def forward(self, x, state):
        h, c = state
        i, f, g, o = (self.W(x) + self.R(h)).chunk(4, 1)
        c = (f + self.p[1] * c).sigmoid() * c + (i + self.p[0] * c).sigmoid() * g.tanh()
        return (o + self.p[2] * c).sigmoid() * c.tanh(), c


class Zoneout(Cell):
    def forward(self, inputs, state):
        (x, keep), (h, c) = inputs, state
        o, c = lstm_update(self.W(x) + self.R(h), c)
        return torch.where(keep, o * c.tanh(), h), c

    def x(self):
        return super().x(), torch.rand(T, B, H) < 0.7


class Elman(Cell):
    gates = states = 1

    def forward(self, x, h):
        return torch.tanh(self.W(x) + self.R(h))


class IndRNN(Elman):
    def __init__(self):
        super().__init__()
        self.R, self.w = None, vector(H, low=-1, high=1)

    def forward(self, x, h):
        return F.relu(self.W(x) + self.w * h)


class MinGRU(Cell):
    gates, states = 2, 1

    def forward(self, x, h):
        p, q = self.W(x).chunk(2, -1)
        return torch.lerp(h, torch.where(p >= 0, p + 0.5, p.sigmoid()), q.sigmoid())


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v, alpha):
        ctx.save_for_backward(v)
        ctx.alpha = alpha
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, grad):
        (v,) = ctx.saved_tensors
        return grad * (ctx.alpha / 2) / (1 + (math.pi / 2 * ctx.alpha * v).pow_(2)), None


class LIF(Elman):
    output = staticmethod(lambda v: Spike.apply(v - 0.7, 2.0))

    def __init__(self):
        super().__init__()
        self.R, self.beta = None, vector(H, low=0.2, high=1.2)

    def forward(self, x, v):
        reset = Spike.apply(v - 0.7, 2.0).detach()
        return self.beta.clamp(0, 1) * v + self.W(x) - reset * 0.7


class CfC(Elman):
    def __init__(self):
        nn.Module.__init__(self)
        self.maps = nn.ModuleList(nn.Linear(I + H, H) for _ in range(4))

    def forward(self, inputs, h):
        x, gap = inputs
        both = torch.cat([x, h], 1)
        f1, f2, a, b = (affine(both) for affine in self.maps)
        s = torch.sigmoid(a * gap + b)
        return (1 - s) * f1.tanh() + s * f2.tanh()

    def x(self):
        return super().x(), torch.rand(T, B, 1)


class FastRnnsLSTM(Cell):
    bias = False

    def __init__(self):
        super().__init__()
        self.norm_x, self.norm_h, self.norm_c = norm(4 * H), norm(4 * H), norm(H)

    def forward(self, x, state):
        o, c = lstm_update(self.norm_x(self.W(x)) + self.norm_h(self.R(state[0])), state[1])
        c = self.norm_c(c)
        return o * c.tanh(), c


class TransducerLSTM(FastRnnsLSTM):
    def forward(self, x, state):
        o, c = lstm_update(self.norm_h(self.W(x) + self.R(state[0])), state[1])
        c = self.norm_c(c)
        return o * c.tanh(), c


class BaLSTM(FastRnnsLSTM):
    def forward(self, x, state):
        o, c = lstm_update(self.norm_x(self.W(x)) + self.norm_h(self.R(state[0])), state[1])
        return o * self.norm_c(c).tanh(), c


class DreamerGRU(Elman):
    def __init__(self):
        nn.Module.__init__(self)
        self.layers = nn.Sequential(nn.Linear(I + H, 3 * H, bias=False), norm(3 * H, eps=1e-3))

    def forward(self, x, h):
        r, p, q = self.layers(torch.cat([x, h], -1)).split(H, -1)
        z = torch.sigmoid(q - 1)
        return z * torch.tanh(r.sigmoid() * p) + (1 - z) * h


class GateDropoutLSTM(Cell):
    def forward(self, x, state, masks):
        h, c = state
        parts = [F.linear(h * m, R) for m, R in zip(masks, self.R.weight.chunk(4), strict=True)]
        o, c = lstm_update(self.W(x) + torch.cat(parts, 1), c)
        return o * c.tanh(), c

    def constants(self):
        return (mask(4, B, H),)


class ResetBeforeGRU(Cell):
    gates, states = 3, 1

    def forward(self, x, h):
        a_z, a_r, a_n = self.W(x).chunk(3, 1)
        R_z, R_r, R_n = self.R.weight.chunk(3)
        z, r = torch.sigmoid(a_z + h @ R_z.T), torch.sigmoid(a_r + h @ R_r.T)
        return z * h + (1 - z) * torch.tanh(a_n + (r * h) @ R_n.T)


CELLS = [
    *(SLSTM, LiGRU, EALSTM, Peephole, Zoneout, Elman, IndRNN, MinGRU, LIF, CfC),
    *(FastRnnsLSTM, TransducerLSTM, BaLSTM, SLiGRU, DreamerGRU, GateDropoutLSTM, ResetBeforeGRU),
]
