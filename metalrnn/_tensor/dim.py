"""A size that only the device knows."""

import functools
import itertools
import numbers
from collections.abc import Callable
from typing import Any, TypeAlias

from metalrnn.backend.protocol import Device

# Stands for `Tensor`, which cannot be imported here because its module imports this one.
_Tensor: TypeAlias = Any

_serials = itertools.count()


@functools.total_ordering
class Dim:
    """The size of an axis that `nonzero` or a boolean mask made: at most `bound`.

    The real size stays on the device. `int(n)` reads it back, as does a comparison with anything
    but `n` itself. Dims come from a tensor's `shape`, and are not constructed directly.
    """

    __module__ = "metalrnn"

    def __init__(
        self,
        device: Device,
        bound: int,
        compute: Callable[..., _Tensor],
        parents: tuple["Dim", ...] = (),
    ) -> None:
        self._device = device
        self._bound = bound
        self._compute = compute  # gives the real size from the parents' real sizes
        self._parents = parents
        self._computed: _Tensor | None = None
        self._serial = next(_serials)
        # For a `Dim` that is a product of sizes: its static factor, and its bounded factors.
        self._factors: tuple[int, tuple[Dim, ...]] | None = None
        self._flags: _Tensor | None = None  # (bound,): which places are real

    @property
    def bound(self) -> int:
        return self._bound

    @property
    def _size(self) -> _Tensor:
        """The real size, () int64. It is computed on first use, so that views launch nothing."""
        pending = [self]  # a loop, since a line of parents may be longer than Python's stack
        while self._computed is None:
            dim = pending.pop()
            if missing := [parent for parent in dim._parents if parent._computed is None]:
                pending += [dim, *missing]
            elif dim._computed is None:
                dim._computed = dim._compute(*(parent._computed for parent in dim._parents))
        return self._computed

    def __index__(self) -> int:
        return int(self._size)

    def __bool__(self) -> bool:
        return self != 0

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Dim):
            return other is self or int(self) == int(other)
        if isinstance(other, numbers.Real):
            return 0 <= float(other) <= self._bound and int(self) == other
        return NotImplemented

    def __lt__(self, other: "Dim | float") -> bool:
        if isinstance(other, Dim):
            return other is not self and int(self) < int(other)
        return int(self) < other

    def __hash__(self) -> int:
        return hash(int(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    def __repr__(self) -> str:
        return f"<={self._bound}"


Size: TypeAlias = int | Dim
Shape: TypeAlias = tuple[Size, ...]


def bound(size: Size) -> int:
    return size.bound if isinstance(size, Dim) else size


def is_one(size: Size) -> bool:
    """Whether a size broadcasts. A `Dim` never does."""
    return not isinstance(size, Dim) and size == 1


def is_static(shape: Shape) -> bool:
    return Dim not in map(type, shape)


def described(shape: Shape) -> str:
    """A shape for an error message, with its real sizes if it has bounded ones."""
    return str(shape) if is_static(shape) else f"{shape}, really {tuple(map(int, shape))}"
