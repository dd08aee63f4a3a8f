"""The plain RNN of the kernel API."""

from collections.abc import Mapping
from typing import Self

from numpy.typing import ArrayLike, DTypeLike

from metalrnn._layers.single_state import SingleState
from metalrnn.backend import cells


class RNN(SingleState):
    """A multi-layer `torch.nn.RNN`, with "tanh" or "relu". Like `GRU` in every other way."""

    __module__ = "metalrnn"
    _cell = cells.RNN_TANH
    _own_options = ("nonlinearity",)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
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
        if not isinstance(nonlinearity, str) or nonlinearity not in cells.RNN_BY_NONLINEARITY:
            error = ValueError if isinstance(nonlinearity, str) else TypeError
            raise error(f"nonlinearity must be 'tanh' or 'relu', got {nonlinearity!r}")
        self._cell, self._nonlinearity = cells.RNN_BY_NONLINEARITY[nonlinearity], nonlinearity
        options = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *options, 0, device, dtype, seed, weight_dtype)

    @property
    def nonlinearity(self) -> str:
        return self._nonlinearity

    @classmethod
    def from_state_dict(
        cls,
        weights: Mapping[str, ArrayLike],
        prefix: str = "",
        batch_first: bool = False,
        device: str = "auto",
        *,
        nonlinearity: str = "tanh",
        dropout: float = 0.0,
        dtype: DTypeLike = "float32",
        weight_dtype: DTypeLike | None = None,
    ) -> Self:
        """As `GRU.from_state_dict`. The weights do not tell their `nonlinearity`."""
        options = {"batch_first": batch_first, "device": device, "dropout": dropout, "dtype": dtype}
        return cls._from_weights(
            weights, prefix, weight_dtype=weight_dtype, nonlinearity=nonlinearity, **options
        )
