"""The GRU of the kernel API."""

from numpy.typing import DTypeLike

from metalrnn._layers.single_state import SingleState
from metalrnn.backend import cells


class GRU(SingleState):
    """A multi-layer GRU with `torch.nn.GRU`'s formula. Like `LSTM`, less `proj_size` and c."""

    __module__ = "metalrnn"
    _cell = cells.GRU

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: str = "auto",
        dtype: DTypeLike = "float32",
        *,
        seed: int | None = None,
        weight_dtype: DTypeLike | None = None,
    ) -> None:
        options = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *options, 0, device, dtype, seed, weight_dtype)
