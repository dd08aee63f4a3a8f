"""The names and shapes of a network's parameters, which are torch's."""

import functools
from collections.abc import Mapping, Sequence

from metalrnn.backend.protocol import Array, LayerSpec, Weights


def layer_specs(first: LayerSpec, num_layers: int) -> list[LayerSpec]:
    later = first._replace(input_size=first.directions * first.output_size)
    return [first] + [later] * (num_layers - 1)


def parameter_name(field: str, layer: int, direction: int) -> str:
    """Torch's name for a field of `Weights`."""
    return f"{field}_l{layer}{'_reverse' if direction else ''}"


def parameter_shapes(spec: LayerSpec) -> dict[str, tuple[int, ...]]:
    """The shape of each field of `Weights` that a layer has, in torch's order."""
    rows = spec.gates * spec.hidden_size
    shapes: dict[str, tuple[int, ...]] = {
        "weight_ih": (rows, spec.input_size),
        "weight_hh": (rows, spec.output_size),
    }
    if spec.bias:
        shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
    if spec.proj_size:
        shapes["weight_hr"] = (spec.proj_size, spec.hidden_size)
    return shapes


def named_shapes(specs: Sequence[LayerSpec]) -> dict[str, tuple[int, ...]]:
    """The shape of every parameter of a stack of layers, in torch's order."""
    return {
        parameter_name(field, layer, direction): shape
        for layer, spec in enumerate(specs)
        for direction in range(spec.directions)
        for field, shape in parameter_shapes(spec).items()
    }


def layer_weights(arrays: Mapping[str, Array], spec: LayerSpec, layer: int) -> list[Weights]:
    """One layer's share of a dict with torch's names. What the dict lacks is None."""
    return [Weights(*map(arrays.get, _names(layer, d))) for d in range(spec.directions)]


@functools.lru_cache(256)
def _names(layer: int, direction: int) -> tuple[str, ...]:
    return tuple(parameter_name(field, layer, direction) for field in Weights._fields)
