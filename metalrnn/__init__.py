"""Recurrent networks as Metal shaders, with a tuned twin for the CPU."""

from metalrnn._layers.calls import Gradients, Tape
from metalrnn._layers.from_onnx import from_onnx
from metalrnn._layers.gates import lstm_gates, lstm_gates_backward
from metalrnn._layers.gru import GRU
from metalrnn._layers.lstm import LSTM
from metalrnn._layers.rnn import RNN
from metalrnn._tensor.core import Tensor
from metalrnn._tensor.creation import asarray, astype, full, ones, zeros
from metalrnn._tensor.dim import Dim
from metalrnn._tensor.dlpack import from_dlpack
from metalrnn._tensor.elementwise import sigmoid, sigmoid_backward, tanh, tanh_backward, where
from metalrnn._tensor.indexing import index_add, nonzero
from metalrnn._tensor.rearranging import concat, reshape, stack, take
from metalrnn._tensor.reductions import (
    binary_cross_entropy,
    binary_cross_entropy_backward,
    matmul,
    mean,
    sum,
)
from metalrnn._tensor.views import (
    as_strided,
    broadcast_to,
    expand_dims,
    flip,
    permute_dims,
    squeeze,
)
from metalrnn.backend.cpu.threads import get_num_threads, set_num_threads
from metalrnn.backend.errors import DeviceError
from metalrnn.backend.events import Profile, profile
from metalrnn.backend.registry import available as devices

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "DeviceError",
    "Dim",
    "Gradients",
    "Profile",
    "Tape",
    "Tensor",
    "as_strided",
    "asarray",
    "astype",
    "binary_cross_entropy",
    "binary_cross_entropy_backward",
    "broadcast_to",
    "concat",
    "devices",
    "expand_dims",
    "flip",
    "from_dlpack",
    "from_onnx",
    "full",
    "get_num_threads",
    "index_add",
    "lstm_gates",
    "lstm_gates_backward",
    "matmul",
    "mean",
    "nonzero",
    "ones",
    "permute_dims",
    "profile",
    "reshape",
    "set_num_threads",
    "sigmoid",
    "sigmoid_backward",
    "squeeze",
    "stack",
    "sum",
    "take",
    "tanh",
    "tanh_backward",
    "where",
    "zeros",
]
