"""What `LSTM`, `GRU` and `RNN` share: their options and their weights."""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from numpy.typing import ArrayLike, DTypeLike, NDArray

from metalrnn import _checks
from metalrnn._layers.calls import Caller, Dropout
from metalrnn._layers.state_dicts import selected
from metalrnn._layers.weights import inferred_options, initial, loaded
from metalrnn.backend.arrays import DType
from metalrnn.backend.cell import Cell
from metalrnn.backend.spec import LayerSpec, NetworkSpec

MAX_SIZE = 2**31 - 1
MAX_LAYERS = 4096

_OPTIONS = ("num_layers", "bias", "batch_first", "dropout", "bidirectional")


class Recurrent:
    """A stack of recurrent layers. Its options are read-only."""

    _cell: Cell
    _own_options: ClassVar[tuple[str, ...]] = ()  # the arguments that only its class takes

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
        weight_dtype: DTypeLike | None,
    ) -> None:
        self._spec = LayerSpec(
            self._cell,
            _checks.integer("input_size", input_size, 1, MAX_SIZE),
            H := _checks.integer("hidden_size", hidden_size, 1, MAX_SIZE),
            _checks.integer("proj_size", proj_size, 0, H - 1),
            2 if _checks.flag("bidirectional", bidirectional) else 1,
            _checks.flag("bias", bias),
            floats := _checks.float_dtype(dtype),
            _checks.weight_type(weight_dtype, floats),
        )
        layers = _checks.integer("num_layers", num_layers, 1, MAX_LAYERS)
        self._network = NetworkSpec(self._spec, layers)
        self._dropout = _checks.probability("dropout", dropout)
        self._caller = Caller(self._network, _checks.flag("batch_first", batch_first), device)
        self._parameters = initial(self._network, _checks.seed(seed))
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
        return self._network.num_layers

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
    def weight_dtype(self) -> DType:
        """The type that `weight_ih` and `weight_hh` are kept in: `dtype`, unless it is narrower."""
        return self._spec.matrix_type.dtype(self.dtype)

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
        weight_dtype: DTypeLike | None = None,
    ) -> Self:
        """A module with the weights whose names start with `prefix`, and the sizes they imply.

        The names are those of torch's module or cell, of a Keras layer, or of an `mlx.nn` layer.
        """
        options = {"batch_first": batch_first, "device": device, "dropout": dropout, "dtype": dtype}
        return cls._from_weights(weights, prefix, weight_dtype=weight_dtype, **options)

    @classmethod
    def _from_weights(cls, weights: Mapping[str, ArrayLike], prefix: str, **options: Any) -> Self:
        own = selected(cls._cell, cls.__name__, weights, prefix)
        projects = "proj_size" in cls._own_options
        module = cls(**options, **inferred_options(cls._cell, cls.__name__, projects, own))
        module.load_state_dict(own)
        return module

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """A copy of every parameter, under torch's names. Narrow weights come as float32."""
        return self._parameters.values()

    def load_state_dict(self, weights: Mapping[str, ArrayLike]) -> None:
        """Replace every parameter with a copy from `weights`. After an error, none has changed."""
        self._parameters = loaded(self._network, weights)

    def __repr__(self) -> str:
        usual = {"num_layers": 1, "bias": True, "nonlinearity": "tanh"}
        values = {name: getattr(self, name) for name in (*_OPTIONS, *self._own_options)}
        options = "".join(f"{n}={v!r}, " for n, v in values.items() if v != usual.get(n, 0))
        narrow = f", weight_dtype='{self.weight_dtype}'" if self._spec.matrix_type else ""
        return (
            f"{type(self).__name__}({self.input_size}, {self.hidden_size}, {options}"
            f"device={self._caller.asked_for!r}, dtype='{self.dtype}'{narrow})"
        )

    def __getstate__(self) -> dict[str, Any]:
        """Only names and arrays, so that a pickle does not depend on our private classes."""
        names = "input_size", "hidden_size", *_OPTIONS, *self._own_options
        options = {name: getattr(self, name) for name in names}
        options |= {"device": self._caller.asked_for, "dtype": self.dtype.name}
        if not self._spec.matrix_type:
            return {"options": options, "weights": self._parameters.arrays}
        options["weight_dtype"] = self.weight_dtype.name
        return {"options": options, "weights": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Our public class's constructor, since that of a user's subclass may take anything.
        ours: Any = next(cls for cls in type(self).__mro__ if cls.__module__ == "metalrnn")
        ours.__init__(self, **state["options"], seed=0)
        self.load_state_dict(state["weights"])

    def _start_training(self, training: Any, seed: Any) -> Dropout | None:
        """Checks a call of `forward`, and gives its dropout."""
        if self._spec.matrix_type:
            raise ValueError(
                f"forward() needs weight_dtype=None, got weight_dtype='{self.weight_dtype}', which "
                f"is for inference: call the module itself, or train a copy from its state_dict()"
            )
        training, seed = _checks.flag("training", training), _checks.seed(seed)
        return Dropout(self._dropout, seed) if training and self._dropout else None
