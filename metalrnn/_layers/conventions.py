"""How other libraries lay out each cell's weights."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from metalrnn.backend import cells
from metalrnn.backend.cell import Cell


class Conventions(NamedTuple):
    """An order of gates is a string of their letters in docs/equations.md.

    Attributes:
        gates: Our order, which is also torch's and MLX's.
        mlx_names: Of the input weight, the recurrent weight and the summed bias; then, for a cell
            with split gates, of those gates' recurrent bias.
        onnx_activations: The operator's `activations` for one direction.
        onnx_attributes: The values that other attributes must have. Each is 0 when left out.
        options: What our class's constructor needs to choose this cell.
    """

    gates: str
    keras_gates: str
    mlx_names: tuple[str, ...]
    onnx_operator: str
    onnx_gates: str
    onnx_activations: tuple[str, ...]
    onnx_attributes: dict[str, int]
    options: dict[str, str]

    def in_our_order(self, array: NDArray[Any], order: str) -> NDArray[Any]:
        """An array whose first axis has the gates in that `order`, rearranged."""
        blocks = dict(zip(order, np.split(array, len(order)), strict=True))
        return np.concatenate([blocks[gate] for gate in self.gates])


def _plain_rnn(nonlinearity: str) -> Conventions:
    return Conventions(
        gates="h",
        keras_gates="h",
        mlx_names=("Wxh", "Whh", "bias"),
        onnx_operator="RNN",
        onnx_gates="h",
        onnx_activations=(nonlinearity.title(),),
        onnx_attributes={},
        options={"nonlinearity": nonlinearity},
    )


CONVENTIONS: dict[Cell, Conventions] = {
    cells.LSTM: Conventions(
        gates="ifgo",
        keras_gates="ifgo",
        mlx_names=("Wx", "Wh", "bias"),
        onnx_operator="LSTM",
        onnx_gates="iofg",
        onnx_activations=("Sigmoid", "Tanh", "Tanh"),
        onnx_attributes={"input_forget": 0},
        options={},
    ),
    cells.GRU: Conventions(
        gates="rzn",
        keras_gates="zrn",
        mlx_names=("Wx", "Wh", "b", "bhn"),
        onnx_operator="GRU",
        onnx_gates="zrn",
        onnx_activations=("Sigmoid", "Tanh"),
        onnx_attributes={"linear_before_reset": 1},
        options={},
    ),
    **{cell: _plain_rnn(name) for name, cell in cells.RNN_BY_NONLINEARITY.items()},
}
