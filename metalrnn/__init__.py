"""Recurrent networks on Apple GPUs that are right and fast."""

from metalrnn._gates import lstm_gates, lstm_gates_backward
from metalrnn._gru import GRU
from metalrnn._lstm import LSTM
from metalrnn._module import Gradients, Tape
from metalrnn.backend.cpu.threads import get_num_threads, set_num_threads
from metalrnn.backend.errors import DeviceError
from metalrnn.backend.events import Profile, profile
from metalrnn.backend.registry import available as devices

__all__ = [
    "GRU",
    "LSTM",
    "DeviceError",
    "Gradients",
    "Profile",
    "Tape",
    "devices",
    "get_num_threads",
    "lstm_gates",
    "lstm_gates_backward",
    "profile",
    "set_num_threads",
]
