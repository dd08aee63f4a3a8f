"""Trials of cells that `Scan` fuses, and of the torch loop that they replace."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from metalrnn._tools.bench.cases import Case
from metalrnn._tools.bench.runner import PreparedCall
from metalrnn._tools.bench.with_torch import with_forward

# With a gain of 1 on its recurrent half this network is chaotic, and no two libraries would agree.
_RECURRENT_GAIN = 0.1


def _with_norms(lstm: nn.Module) -> nn.Module:
    """An `nn.LSTM` with the further parameters of `LayerNormLSTM`."""
    gates = lstm.get_parameter("bias_ih_l0").detach()
    units = gates[: len(gates) // 4]
    sizes = {"gain_ih": gates, "gain_hh": gates, "gain_c": units, "bias_c": units}
    for (name, like), value in zip(sizes.items(), (1, _RECURRENT_GAIN, 1, 0), strict=True):
        setattr(lstm, f"{name}_l0", nn.Parameter(torch.full_like(like, value)))
    return lstm


def layer_norm_loop(case: Case, device: str, training: bool) -> PreparedCall:
    """The input's product and its norm are hoisted."""

    def forward(own: Any, x: Tensor, state: Any) -> Any:
        h, c, outputs, wide = state[0][0], state[1][0], [], [4 * case.H]
        from_x = F.layer_norm(F.linear(x, own.weight_ih_l0), wide, own.gain_ih_l0, own.bias_ih_l0)
        for step in from_x.unbind():
            from_h = F.layer_norm(
                F.linear(h, own.weight_hh_l0), wide, own.gain_hh_l0, own.bias_hh_l0
            )
            i, f, g, o = (step + from_h).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * F.layer_norm(c, [case.H], own.gain_c_l0, own.bias_c_l0).tanh()
            outputs.append(h)
        return torch.stack(outputs), (h[None], c[None])

    return with_forward(case, device, training, _with_norms, forward)


def layer_norm_lstm(case: Case, device: str, training: bool) -> PreparedCall:
    import metalrnn.torch as mt  # here, so that torch's own process holds nothing of ours

    def ours(lstm: nn.Module) -> nn.Module:
        layer = mt.LayerNormLSTM(case.I, case.H)
        layer.load_state_dict(_with_norms(lstm).state_dict())
        return layer

    return with_forward(case, device, training, ours, nn.Module.__call__)


def traced_lstm(case: Case, device: str, training: bool) -> PreparedCall:
    """Torch's own `LSTMCell`, on the parameters of an `nn.LSTM`."""
    import metalrnn.torch as mt

    layer = mt.Scan(nn.LSTMCell(case.I, case.H))

    def sharing(lstm: nn.Module) -> nn.Module:
        for name, parameter in lstm.named_parameters():
            setattr(layer.cell, name.removesuffix("_l0"), parameter)
        return lstm

    def forward(_: nn.Module, x: Tensor, state: Any) -> Any:
        y, (h, c) = layer(x, (state[0][0], state[1][0]))
        return y, (h[None], c[None])

    return with_forward(case, device, training, sharing, forward)
