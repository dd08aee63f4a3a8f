"""The cells that the fuzzer knows, by the `kind` of their calls. No other file tells them apart.

The table is apart from the backend's on purpose: a wrong entry there must not be wrong here too.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class CellFacts(NamedTuple):
    title: str  # in reports
    class_name: str  # in metalrnn, metalrnn.torch and torch.nn alike
    gates: int
    states: tuple[str, ...]
    frequency: int  # how often it is drawn, against the others
    options: Mapping[str, Any] = {}  # the constructor's arguments that choose this cell
    may_project: bool = False
    # Its activation has a kink and no bound, so rounding can switch a gradient on or off.
    is_piecewise_linear: bool = False

    @property
    def initial_states(self) -> tuple[str, ...]:
        return tuple(f"{name}0" for name in self.states)

    @property
    def gradients(self) -> tuple[str, ...]:
        """The names of the incoming gradients."""
        return tuple(f"grad_{name}" for name in ("y", *self.states))

    def joined(self, parts: Sequence[Any]) -> Any:
        """A state as modules take it: a tuple, but a single part stands alone."""
        return tuple(parts) if len(self.states) > 1 else parts[0]

    def split(self, state: Any) -> dict[str, Any]:
        """The parts, by name, of a state that a module returned."""
        return dict(zip(self.states, state if len(self.states) > 1 else [state], strict=True))


# The keys are also the names of the golden reference's cells, and appear in kernels' names.
CELLS = {
    "lstm": CellFacts("LSTM", "LSTM", 4, ("h", "c"), frequency=3, may_project=True),
    "gru": CellFacts("GRU", "GRU", 3, ("h",), frequency=2),
    "rnn_tanh": CellFacts("tanh RNN", "RNN", 1, ("h",), frequency=2),
    "rnn_relu": CellFacts(
        "ReLU RNN",
        "RNN",
        1,
        ("h",),
        frequency=2,
        options={"nonlinearity": "relu"},
        is_piecewise_linear=True,
    ),
}
DEFAULT = "lstm"
OF_GATES = "lstm"  # the cell whose kernels a "gates" call runs


def of_class(class_name: str) -> list[str]:
    return [kind for kind, cell in CELLS.items() if cell.class_name == class_name]


def of_factory(name: str, factory: Any) -> list[str]:
    """The cells that a user's factory makes, as its name says."""
    if "gru" in name.lower():
        return of_class("GRU")
    if "rnn" in name.lower() and "lstm" not in name.lower():
        try:  # many an LSTM is called "RNN", but none has this argument
            factory(1, 1, nonlinearity="tanh")
        except Exception:
            return of_class("LSTM")
        return of_class("RNN")
    return of_class("LSTM")
