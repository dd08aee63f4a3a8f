"""What the PyTorch front end knows of each cell, besides its module's class."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class TorchCell(NamedTuple):
    """A cell in torch's terms.

    Attributes:
        step: The next state from W_ih x + b_ih, W_hh h + b_hh and the state, in plain torch.
        aten: Torch's operator for a stack of layers. With "_cell" added, that for one step.
    """

    step: Callable[..., tuple[Tensor, ...]]
    aten: str


def _lstm(from_x: Tensor, from_h: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, ...]:
    i, f, g, o = (from_x + from_h).chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def _gru(from_x: Tensor, from_h: Tensor, h: Tensor) -> tuple[Tensor, ...]:
    (x_r, x_z, x_n), (h_r, h_z, h_n) = from_x.chunk(3, -1), from_h.chunk(3, -1)
    r, z = (x_r + h_r).sigmoid(), (x_z + h_z).sigmoid()
    n = (x_n + r * h_n).tanh()
    return ((1 - z) * n + z * h,)


def _rnn_tanh(from_x: Tensor, from_h: Tensor, h: Tensor) -> tuple[Tensor, ...]:
    return (torch.tanh(from_x + from_h),)


def _rnn_relu(from_x: Tensor, from_h: Tensor, h: Tensor) -> tuple[Tensor, ...]:
    return (torch.relu(from_x + from_h),)


# The keys are those of `backend.cells.BY_NAME`.
BY_NAME = {
    "lstm": TorchCell(_lstm, "lstm"),
    "gru": TorchCell(_gru, "gru"),
    "rnn_tanh": TorchCell(_rnn_tanh, "rnn_tanh"),
    "rnn_relu": TorchCell(_rnn_relu, "rnn_relu"),
}
