"""One step of a cell, as calls of torch's operators on values that never change."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from metalrnn.backend.traced.graph import post_order
from metalrnn.torch._scan.refusals import Line


class Level(IntEnum):
    """What a value depends on. All below STATE is hoisted: torch computes it before the loop."""

    FIXED = 0  # parameters, buffers and constants
    STEP = 1  # x too
    STATE = 2


@dataclass(eq=False, repr=False)
class Value:
    shape: tuple[int, ...]
    dtype: torch.dtype
    level: Level
    differentiable: bool = False
    call: "Call | None" = None  # none for an input, or for a tensor that the cell spells out
    constant: Tensor | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def sources(self) -> list["Value"]:
        return self.call.inputs if self.call else []


@dataclass(eq=False, repr=False)
class Call:
    name: str  # the operator's, without its overload
    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    line: Line
    outputs: list[Value] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.inputs: list[Value] = [*leaves([self.args, [*self.kwargs.values()]], Value)]

    def add_output(self, shape: Sequence[int], dtype: torch.dtype) -> Value:
        flows = self.name != "detach" and any(value.differentiable for value in self.inputs)
        level = max(value.level for value in self.inputs)
        self.outputs.append(
            Value(tuple(shape), dtype, level, flows and dtype.is_floating_point, self)
        )
        return self.outputs[-1]

    def run(self, given: Callable[[Value], Any], op: Any = None) -> Any:
        """Call the operator, or another, with something in the place of each value."""
        kwargs = {key: replaced(item, Value, given) for key, item in self.kwargs.items()}
        return (op or self.op)(*replaced(self.args, Value, given), **kwargs)


@dataclass(eq=False, repr=False)
class Backward:
    """A custom `autograd.Function`'s, as the `op` of a call named "custom".

    The call's arguments are what the function's forward gave, and its differentiable inputs.
    """

    incoming: list[Value] = field(default_factory=list)  # the gradient of each output
    gradients: list[Value | None] = field(default_factory=list)  # that of each input


def derive(name: str, op: Any, args: Sequence[Any], shape: Sequence[int], line: Line) -> Value:
    """The result of a call that the cell did not make. It has the type of its last input."""
    call = Call(name, op, args, {}, line)
    return call.add_output(shape, call.inputs[-1].dtype)


def detached(value: Value, line: Line) -> Value:
    if not value.differentiable:
        return value
    return derive("detach", torch.detach, [value], value.shape, line)


def constant(tensor: Tensor) -> Value:
    return Value(tuple(tensor.shape), tensor.dtype, Level.FIXED, constant=tensor)


def needed_for(values: Iterable[Value]) -> list[Value]:
    return post_order(values, Value.sources)


def leaves(nest: Any, kind: type) -> Iterator[Any]:
    """The items of one kind, in tuples and lists of any depth."""
    if isinstance(nest, kind):
        yield nest
    elif isinstance(nest, tuple | list):
        for item in nest:
            yield from leaves(item, kind)


def replaced(nest: Any, kind: type, replacement: Callable[[Any], Any]) -> Any:
    """The same tuples and lists, with another item for each of the `leaves`."""
    if isinstance(nest, kind):
        return replacement(nest)
    if not isinstance(nest, tuple | list):
        return nest
    items = [replaced(item, kind, replacement) for item in nest]
    return getattr(nest, "_make", type(nest))(items)  # a named tuple has `_make`
