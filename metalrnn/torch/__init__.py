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

from metalrnn.torch import _flops  # noqa: F401  (it registers its formulas with torch)
from metalrnn.torch._convert import convert, revert, reverted
from metalrnn.torch._install import install, uninstall
from metalrnn.torch._layer_norm_lstm import LayerNormLSTM
from metalrnn.torch._modules import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from metalrnn.torch._report import Report, report
from metalrnn.torch._scan.layer import Scan

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "GRUCell",
    "LSTMCell",
    "LayerNormLSTM",
    "RNNCell",
    "Report",
    "Scan",
    "convert",
    "install",
    "report",
    "revert",
    "reverted",
    "uninstall",
]
