"""A tensor program as it is drawn: its steps, their values in the model, and new operands."""

import math
from typing import Any

import numpy as np

from metalrnn._tools.fuzz import shapes
from metalrnn._tools.fuzz.case import Statement
from metalrnn._tools.fuzz.model import Interpreter
from metalrnn._tools.fuzz.operations import DTYPES
from metalrnn._tools.fuzz.sampler import Sampler, weighted
from metalrnn._tools.fuzz.shapes import Bounded, Shape

LARGEST = 40_000  # elements; an action does not grow a tensor past this

# Sizes past one threadgroup's share of a copy or a compaction, and past one launch of a scatter.
_LONG = (1024, 2049, 4097, 8191, 8192, 8193, 16385, 24577)
_RANKS = weighted({1: 10, 2: 16, 3: 10, 4: 3, 0: 1, 6: 1, 8: 1})
_FLOAT_CONTENTS: tuple[dict[str, Any], ...] = (
    *[{}] * 4,
    {"scale": 120.0},
    {"scale": 8.0},
    {"whole": (-2, 2)},
    {"specials": True},
)


class Builder:
    """A tensor is named by the number of the step that made it."""

    def __init__(self, sampler: Sampler, float64: bool) -> None:
        self.sampler = sampler
        self.steps: list[Statement] = []
        self._interpreter = Interpreter()
        self._dtypes = ("float32",) * 4 + ("uint8",) * 2 + DTYPES[: None if float64 else -1]
        self._rows: dict[Bounded, int] = {}  # for each bounded size, indices of that size
        self._results: list[int] = []

    def add(self, op: str, *inputs: int, **options: Any) -> int:
        self.steps.append(Statement(op, inputs, options))
        value, number = self._interpreter.run(self.steps[-1]), len(self.steps) - 1
        if op == "nonzero":
            self._rows[value.shape[0]] = number  # type: ignore[index]
        if isinstance(value.data, np.ndarray):
            self._results.append(number)
        return number

    def shape(self, t: int) -> Shape:
        return self._interpreter.values[t].shape

    def dtype(self, t: int) -> str:
        name: str = self._interpreter.values[t].data.dtype.name
        return name if name in self._dtypes else "float32"

    def is_writable(self, t: int) -> bool:
        return bool(self._interpreter.values[t].data.flags.writeable)

    def elements(self, shape: Shape) -> int:
        return math.prod(max(shapes.capacity(size), 1) for size in shape)

    def any_dtype(self) -> str:
        return self.sampler.pick(self._dtypes)

    def relative(self, dtype: str) -> str:
        """A type to mix with `dtype`, avoiding pairs that promote to float64, which GPUs lack."""
        other = self.any_dtype()
        is_wide = bool({dtype, other} & {"int32", "int64"})
        return dtype if is_wide and "float" in dtype + other else other

    def recent(self) -> int:
        """Mostly the last result, so that operations form chains."""
        if not self._results:
            shape: Shape = self._new_shape()
            if shape and self.sampler.one_in(3):
                axis = self.sampler.below(len(shape))
                rows = self.add("nonzero", self.mask(shape[axis : axis + 1]), axis=0)
                shape = shapes.taken(shape, self.shape(rows), axis)
            return self.operand(shape, self.any_dtype())
        back = self.sampler.pick((0, 0, 0, 0, 0, 1, 2, 3))
        return self._results[-1 - back % len(self._results)]

    def forget(self, count: int) -> None:
        """Keep later actions away from the last results."""
        del self._results[-count:]

    def floats(self, t: int) -> int:
        return t if self.dtype(t).startswith("float") else self.operand(self.shape(t), "float32")

    def array(self, shape: tuple[int, ...], dtype: str, **contents: Any) -> int:
        if not contents and dtype.startswith("float"):
            contents = self.sampler.pick(_FLOAT_CONTENTS)
        elif not contents and dtype != "bool" and self.sampler.one_in(3):
            contents = {"whole": (0, 3)}  # so that some are equal, and some zero
        return self.add("array", shape=shape, dtype=dtype, seed=self.sampler.seed(), **contents)

    def operand(self, shape: Shape, dtype: str, **contents: Any) -> int:
        """A new tensor, often a view of other memory."""
        t = self._viewed(tuple(map(shapes.capacity, shape)), dtype, contents)
        for axis, size in enumerate(shape):
            if isinstance(size, Bounded):
                t = self.add("take", t, self._rows_of(size), axis=axis)
        return t

    def other_operand(self, shape: Shape, dtype: str) -> int:
        """A tensor or a Python scalar that broadcasts to the shape."""
        style = self.sampler.pick(("same", "same", "same", "smaller", "smaller", "scalar", "full"))
        if style in ("scalar", "full"):
            values = {"b": (True, False), "f": (1.5, 0.0, -0.25, 3)}.get(
                np.dtype(dtype).kind, (3, 0, 100)
            )
            value = self.sampler.pick(values)
            if style == "scalar":
                return self.add("scalar", value=value)
            return self.add("full", shape=(1,) * len(shape[:1]), value=value, dtype=dtype)
        if style == "smaller":
            ones = self.sampler.subset(range(len(shape)))
            shape = tuple(1 if axis in ones else size for axis, size in enumerate(shape))
            shape = shape[self.sampler.below(2) :]
        return self.operand(shape, dtype)

    def mask(self, shape: Shape, dtype: str | None = None) -> int:
        whole = self.sampler.pick(((0, 1), (0, 1), (0, 1), (0, 7), (0, 7), (1, 1), (0, 0)))
        return self.operand(
            shape, dtype or self.sampler.pick(("bool",) * 13 + self._dtypes), whole=whole
        )

    def indices(self, t: int, axis: int, may_overrun: bool = True) -> int:
        """Indices into an axis: with duplicates and negative ones, at times bounded or wrong."""
        shape, sampler = self.shape(t), self.sampler
        size = shapes.real(shape[axis])
        most = max(1, LARGEST * max(shapes.capacity(shape[axis]), 1) // self.elements(shape))
        count: shapes.Size = min(
            sampler.pick(_LONG) if sampler.one_in(25) else sampler.size(), most
        )
        if sampler.one_in(5):
            count = self.shape(self.add("nonzero", self.mask((count,)), axis=0))[0]
        if may_overrun and sampler.one_in(15):
            whole = sampler.pick(((0, size), (-size - 1, 0)))
        elif size and isinstance(shape[axis], int):
            whole = (sampler.pick((0, -size)), size - 1)
        elif size and may_overrun:  # the real size may differ by then, with the target's rounding
            whole = (-size, size - 1)
        else:
            whole, count = (0, 0), 0
        return self.operand((count,), sampler.pick(("int64", "int32")), whole=whole)

    def _new_shape(self) -> tuple[int, ...]:
        sampler, rank = self.sampler, self.sampler.pick(_RANKS)
        sizes = [sampler.size() if rank < 4 else sampler.below(3) + 1 for _ in range(rank)]
        if rank and sampler.one_in(6):
            sizes[sampler.below(rank)] = sampler.pick((0, 0, 0, *_LONG))
        if rank > 1 and sampler.one_in(12):  # a plane of more than one tile
            sizes[-2:] = [sampler.pick((31, 32, 33, 65)) for _ in range(2)]
        for axis in sorted(range(rank), key=sizes.__getitem__)[:-1]:
            if math.prod(filter(None, sizes)) > LARGEST:
                sizes[axis] = min(sizes[axis], 2 if max(sizes) < LARGEST // 4 else 1)
        return tuple(sizes)

    def _rows_of(self, size: Bounded) -> int:
        """Indices of a bounded size, or of an equal one where `nonzero` did not make it."""
        if size not in self._rows:
            t = next(t for t in self._results if size in self.shape(t))
            others = tuple(
                axis for axis in range(len(self.shape(t))) if axis != self.shape(t).index(size)
            )
            counts = self.add("sum", self.add("eq", t, t), axis=others)
            mask = self.add("ge", counts, self.add("scalar", value=0))
            self._rows[size] = self.add("nonzero", mask, axis=0)
        return self._rows[size]

    def _viewed(self, shape: tuple[int, ...], dtype: str, contents: dict[str, Any]) -> int:
        view, axis = ("offset", 0) if self.sampler.one_in(5) else self.sampler.view() or ("", 0)
        if not view or not shape:
            return self.array(shape, dtype, **contents)
        axis = 0 if view == "offset" else axis % len(shape)
        sizes = list(shape)
        if view == "transposed":
            axes = list(range(len(shape)))
            axes[axis], axes[axis - 1] = axes[axis - 1], axes[axis]
            source = self.array(tuple(shape[a] for a in axes), dtype, **contents)
            return self.add("permute_dims", source, axes=tuple(axes))
        if view == "flipped":
            return self.add("flip", self.array(shape, dtype, **contents), axis=axis)
        if view == "broadcast":
            sizes[axis] = 1
            return self.add(
                "broadcast_to", self.array(tuple(sizes), dtype, **contents), shape=shape
            )
        step = 2 if view == "stepped" else 1
        sizes[axis] = shape[axis] * step + 2
        key = ((None, None, None),) * axis + ((1, -1, step),)
        return self.add("index", self.array(tuple(sizes), dtype, **contents), key=key)
