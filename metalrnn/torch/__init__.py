"""Drop-in replacements for PyTorch's recurrent modules: `convert(model)` is all it takes."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "metalrnn.torch needs PyTorch, which is an extra: pip install 'metalrnn[torch]'",
        name="torch",
    ) from None

from metalrnn.torch._convert import convert
from metalrnn.torch._modules import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell", "convert"]
