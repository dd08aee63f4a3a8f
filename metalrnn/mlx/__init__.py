"""Fused replacements for MLX's recurrent layers: `convert(model)` is all it takes."""

try:
    import mlx.core  # noqa: F401
except ModuleNotFoundError as error:
    if error.name not in ("mlx", "mlx.core"):
        raise
    raise ModuleNotFoundError(
        "metalrnn.mlx needs MLX, which is an extra: pip install 'metalrnn[mlx]'", name="mlx"
    ) from None

from metalrnn.mlx._convert import convert, revert
from metalrnn.mlx._functions import gru, lstm
from metalrnn.mlx._layers import GRU, LSTM, RNN, Bidirectional

__all__ = ["GRU", "LSTM", "RNN", "Bidirectional", "convert", "gru", "lstm", "revert"]
