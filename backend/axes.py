"""The caller's axes, as in `Signature.axes`, and the three that kernels take."""

from collections.abc import Sequence
from typing import Any

from metalrnn.backend.layout import Layout
from metalrnn.backend.spec import NetworkSpec

PACKED = "(TB)F"  # one row for each token: see `protocol.Boundaries`


def of_sequence(axes: str) -> str:
    """The axes that x and y really have. Packed input is stored like one long sequence."""
    return "TF" if axes == PACKED else axes


def steps_and_rows(axes: str, shape: Sequence[Any]) -> tuple[Any, Any]:
    """T and B of a sequence as it is stored. An axis that is absent counts as 1."""
    axes = of_sequence(axes)
    time, batch = axes.find("T"), axes.find("B")
    return shape[time] if time >= 0 else 1, shape[batch] if batch >= 0 else 1


def of_state(axes: str) -> str:
    """A state has its layers and directions where a time-major sequence has T."""
    return "TBF" if axes == PACKED else axes.replace("BT", "TB")


def state_leading(axes: str, planes: int, B: Any) -> tuple[Any, ...]:
    """The sizes of a state's axes before its last. It has a plane for each layer and direction."""
    return tuple(planes if axis == "T" else B for axis in of_state(axes)[:-1])


def state_shapes(network: NetworkSpec, axes: str, B: Any) -> list[tuple[Any, ...]]:
    """The caller's shapes of h, and of c if there is one."""
    leading = state_leading(axes, network.num_layers * network.first.directions, B)
    return [(*leading, size) for size in network.first.state_sizes()]


def time_major(axes: str, layout: Layout) -> Layout:
    """A caller's array as (T, B, F), or as (T, B) if it has no features."""
    found = dict(zip(axes, zip(layout.shape, layout.strides, strict=True), strict=False))
    shape, strides = zip(
        *[found.get(a, (1, 0)) for a in "TBF" if a != "F" or a in found], strict=True
    )
    return Layout(shape, strides, layout.offset)


def as_given(axes: str, layout: Layout) -> Layout:
    """The reverse of `time_major`."""
    return layout.permuted(["TBF".index(axis) for axis in axes])
