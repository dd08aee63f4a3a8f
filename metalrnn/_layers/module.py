"""What `LSTM` and `GRU` share: their options and their weights."""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from numpy.typing import ArrayLike, DTypeLike, NDArray

from metalrnn import _checks
from metalrnn._layers import weights as _weights
from metalrnn._layers.calls import Caller
from metalrnn._network import Dropout
from metalrnn.backend.parameters import layer_specs
from metalrnn.backend.protocol import Cell, DType, LayerSpec

MAX_SIZE = 2**31 - 1
MAX_LAYERS = 4096


class Recurrent:
    """A stack of recurrent layers. Its options are read-only."""

    _cell: ClassVar[Cell]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int,
        bias: bool,
        batch_first: bool,
        dropout: float,
        bidirectional: bool,
        proj_size: int,
        device: str,
        dtype: DTypeLike,
        seed: int | None,
    ) -> None:
        self._spec = LayerSpec(
            self._cell,
            _checks.integer("input_size", input_size, 1, MAX_SIZE),
            H := _checks.integer("hidden_size", hidden_size, 1, MAX_SIZE),
            _checks.integer("proj_size", proj_size, 0, H - 1),
            2 if _checks.flag("bidirectional", bidirectional) else 1,
            _checks.flag("bias", bias),
            _checks.float_dtype(dtype),
        )
        layers = _checks.integer("num_layers", num_layers, 1, MAX_LAYERS)
        self._specs = layer_specs(self._spec, layers)
        self._dropout = _checks.probability("dropout", dropout)
        self._caller = Caller(self._specs, _checks.flag("batch_first", batch_first), device)
        self._parameters = _weights.initial(self._specs, _checks.seed(seed))
        if dropout and layers == 1:
            message = f"dropout={dropout} does nothing with num_layers=1: it acts between layers"
            warnings.warn(message, stacklevel=3)

    @property
    def input_size(self) -> int:
        return self._spec.input_size

    @property
    def hidden_size(self) -> int:
        return self._spec.hidden_size

    @property
    def num_layers(self) -> int:
        return len(self._specs)

    @property
    def bias(self) -> bool:
        return self._spec.bias

    @property
    def batch_first(self) -> bool:
        return self._caller.batch_first

    @property
    def dropout(self) -> float:
        return self._dropout

    @property
    def bidirectional(self) -> bool:
        return self._spec.directions == 2

    @property
    def dtype(self) -> DType:
        return self._spec.dtype

    @property
    def device(self) -> str:
        """The device's name. A module made with "auto" may still send a call to the CPU."""
        return self._caller.home.name

    @classmethod
    def from_state_dict(
        cls,
        weights: Mapping[str, ArrayLike],
        prefix: str = "",
        batch_first: bool = False,
        device: str = "auto",
        *,
        dropout: float = 0.0,
        dtype: DTypeLike = "float32",
    ) -> Self:
        """A module with the weights whose names start with `prefix`, and the sizes they imply.

        The names are those of torch's module, or of its cell.
        """
        own = _weights.selected(weights, prefix)
        options = _weights.inferred_options(cls._cell, own)
        module = cls(
            batch_first=batch_first, dropout=dropout, device=device, dtype=dtype, **options
        )
        module.load_state_dict(own)
        return module

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """A copy of every parameter, under torch's names."""
        return {name: array.copy() for name, array in self._parameters.arrays.items()}

    def load_state_dict(self, weights: Mapping[str, ArrayLike]) -> None:
        """Replace every parameter with a copy from `weights`. After an error, none has changed."""
        self._parameters = _weights.loaded(self._specs, weights)

    def __repr__(self) -> str:
        usual = {"num_layers": 1, "bias": True}
        names = ["num_layers", "bias", "batch_first", "dropout", "bidirectional", "proj_size"]
        values = {name: getattr(self, name, 0) for name in names}
        options = "".join(f"{n}={v}, " for n, v in values.items() if v != usual.get(n, 0))
        return (
            f"{type(self).__name__}({self.input_size}, {self.hidden_size}, {options}"
            f"device={self._caller.asked_for!r}, dtype='{self.dtype}')"
        )

    def __getstate__(self) -> dict[str, Any]:
        """Only names and arrays, so that a pickle does not depend on our private classes."""
        names = "input_size hidden_size num_layers bias batch_first dropout bidirectional proj_size"
        options = {name: getattr(self, name) for name in names.split() if hasattr(self, name)}
        options |= {"device": self._caller.asked_for, "dtype": self.dtype.name}
        return {"options": options, "weights": self._parameters.arrays}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Recurrent.__init__(self, **{"proj_size": 0, "seed": 0} | state["options"])
        self.load_state_dict(state["weights"])

    def _new_dropout(self, training: Any, seed: Any) -> Dropout | None:
        training, seed = _checks.flag("training", training), _checks.seed(seed)
        return Dropout(self._dropout, seed) if training and self._dropout else None
