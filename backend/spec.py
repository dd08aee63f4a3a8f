"""The fixed sizes of a network, and the names and shapes of its parameters, which are torch's."""

from typing import NamedTuple

from metalrnn.backend.arrays import Array, DType
from metalrnn.backend.cell import Cell
from metalrnn.backend.weight_types import WeightType


class Weights(NamedTuple):
    """One direction's parameters, or their gradients: C-contiguous, at any offset."""

    weight_ih: Array  # (G*H, I)
    weight_hh: Array  # (G*H, P)
    bias_ih: Array | None  # (G*H,)
    bias_hh: Array | None  # (G*H,)
    weight_hr: Array | None  # (P, H)


class LayerSpec(NamedTuple):
    cell: Cell
    input_size: int
    hidden_size: int
    proj_size: int  # 0 for none
    directions: int
    bias: bool
    dtype: DType
    # How the weights are stored. Narrow ones are C-contiguous, and serve only a forward pass in
    # float32. The backward pass takes the same values as `wide` has them.
    matrix_type: WeightType = WeightType.WIDE  # of weight_ih and weight_hh
    other_type: WeightType = WeightType.WIDE  # of the biases and weight_hr; never INT8

    def wide(self) -> "LayerSpec":
        return self._replace(matrix_type=WeightType.WIDE, other_type=WeightType.WIDE)

    def type_of(self, name: str) -> WeightType:
        """That of a field of `Weights`, or of a parameter."""
        return self.matrix_type if name.startswith(("weight_ih", "weight_hh")) else self.other_type

    @property
    def output_size(self) -> int:
        """P."""
        return self.proj_size or self.hidden_size

    def state_sizes(self) -> list[int]:
        """P, and C if the cell has a state besides h."""
        c = [self.cell.c_states * self.hidden_size] if self.cell.c_states else []
        return [self.output_size, *c]

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each field of `Weights` that a direction has, in torch's order."""
        rows = self.cell.gates * self.hidden_size
        shapes: dict[str, tuple[int, ...]] = {
            "weight_ih": (rows, self.input_size),
            "weight_hh": (rows, self.output_size),
        }
        if self.bias:
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
        if self.proj_size:
            shapes["weight_hr"] = (self.proj_size, self.hidden_size)
        return shapes


class NetworkSpec(NamedTuple):
    """A stack of layers. The later ones differ from the first only in their input size."""

    first: LayerSpec
    num_layers: int = 1
    every_c: bool = False  # whether each step's c is a result, as in MLX. For one layer only

    def layers(self) -> list[LayerSpec]:
        first = self.first
        later = first._replace(input_size=first.directions * first.output_size)
        return [first] + [later] * (self.num_layers - 1)

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every parameter, in torch's order."""
        return {
            parameter_name(field, layer, direction): shape
            for layer, spec in enumerate(self.layers())
            for direction in range(spec.directions)
            for field, shape in spec.weight_shapes().items()
        }


def parameter_name(field: str, layer: int, direction: int) -> str:
    """Torch's name for a field of `Weights`."""
    return f"{field}_l{layer}{'_reverse' if direction else ''}"
