"""Draws tensor programs. Each action adds one operation, after the operands that it needs."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from hypothesis import strategies as st

from metalrnn._tools.fuzz import shapes
from metalrnn._tools.fuzz.builder import LARGEST, Builder
from metalrnn._tools.fuzz.case import TensorProgram
from metalrnn._tools.fuzz.sampler import Sampler, weighted
from metalrnn._tools.fuzz.shapes import Bounded, Refusal, Shape

_ACTIONS_AT_MOST = 12
_TILED_SIDES = (8, 15, 16, 17, 31, 32, 33, 65)
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def draw_program(sampler: Sampler, float64: bool) -> TensorProgram:
    builder = Builder(sampler, float64)
    action = _action(builder)
    with contextlib.suppress(Refusal):  # a step that must raise ends the program
        for _ in range(_ACTIONS_AT_MOST):
            if not sampler.draw(action):
                break
    return TensorProgram(steps=tuple(builder.steps))


@st.composite
def _action(draw: st.DrawFn, builder: Builder) -> bool:
    """A strategy of its own, so that Hypothesis can delete an action as a whole."""
    sampler = Sampler(draw)
    if builder.steps and not sampler.below(9):
        return False
    sampler.pick(_ACTIONS)(builder, builder.recent())
    return True


def _index(b: Builder, t: int) -> None:
    key: list[Any] = []
    for size in b.shape(t):
        if b.sampler.one_in(8) and len(b.shape(t)) + key.count(None) < 8:
            key.append(None)
        key.append((None, None, None) if isinstance(size, Bounded) else _item(b.sampler, size))
    b.add("index", t, key=tuple(key))


def _slice(b: Builder, t: int) -> None:
    if shape := b.shape(t):
        bounded = [axis for axis, size in enumerate(shape) if isinstance(size, Bounded)]
        axis = b.sampler.pick(bounded or [0])
        b.add("slice", t, axis=axis, start=b.sampler.below(3), step=b.sampler.below(2) + 1)


def _item(sampler: Sampler, size: int) -> Any:
    if size and sampler.one_in(5):
        return sampler.below(2 * size) - size
    step = sampler.pick((1, 1, 1, 2, -1, -1, 3, -2))
    low, high = (
        sampler.pick((0, 0, 1, 1, 2, size // 2)),
        sampler.pick((size, size, size - 1, size // 2)),
    )
    return (low, high, step) if step > 0 else (high, low - 1 if low else None, step)


def _rearrange(b: Builder, t: int) -> None:
    shape, sampler = b.shape(t), b.sampler
    op = sampler.pick(("expand_dims", "permute_dims", "permute_dims", "flip", "squeeze", "reshape"))
    if op == "permute_dims":
        left = list(range(len(shape)))
        b.add(op, t, axes=tuple(left.pop(-1 - sampler.below(len(left))) for _ in shape))
    elif op == "flip" and shape:
        b.add(op, t, axis=sampler.below(len(shape)))
    elif op == "squeeze" and 1 in shape:
        b.add(op, t, axis=shape.index(1))
    elif op == "reshape" and shapes.is_static(shape) and len(shape) > 1:
        sizes, axis = tuple(map(shapes.real, shape)), sampler.below(len(shape) - 1)
        merged = (*sizes[:axis], sizes[axis] * sizes[axis + 1], *sizes[axis + 2 :])
        b.add(op, t, shape=sampler.pick((merged, sizes[::-1], (math.prod(sizes),))))
    elif len(shape) < 8:
        b.add("expand_dims", t, axis=sampler.below(len(shape) + 1))


def _as_strided(b: Builder, t: int) -> None:
    shape = tuple(b.sampler.below(5) + 1 for _ in range(b.sampler.below(3) + 1))
    strides = tuple(b.sampler.pick((1, 2, 0, -1, 3, -4, 5)) for _ in shape)
    reach = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    offset = b.sampler.pick((0, 1, 12)) - sum(r for r in reach if r < 0)
    storage = b.array((offset + sum(r for r in reach if r > 0) + 1,), b.dtype(t))
    b.add("as_strided", storage, shape=shape, strides=strides, offset=offset)


def _convert(b: Builder, t: int) -> None:
    if b.sampler.one_in(3):
        b.add("copy", t)
    else:
        b.add("astype", t, dtype=b.any_dtype())


def _transpose(b: Builder, t: int) -> None:
    """Planes large enough for a tiled copy, which chains of other actions seldom make."""
    planes = b.sampler.pick(((), (), (2,)))
    shape = (*planes, b.sampler.pick(_TILED_SIDES), b.sampler.pick(_TILED_SIDES))
    t = b.operand(shape, b.any_dtype())
    if b.sampler.one_in(2):
        t = b.add("take", t, b.add("nonzero", b.mask(shape[:1]), axis=0), axis=0)
    axes = (*range(len(planes)), len(shape) - 1, len(shape) - 2)
    b.add("copy", b.add("permute_dims", t, axes=axes))


def _join(b: Builder, t: int) -> None:
    shape, sampler = b.shape(t), b.sampler
    static = [axis for axis, size in enumerate(shape) if isinstance(size, int)]
    if b.elements(shape) * 3 > LARGEST:
        return
    if static and sampler.one_in(2) and 0 not in shape:
        axis = sampler.pick(static)
        other = b.operand((*shape[:axis], sampler.below(3), *shape[axis + 1 :]), b.dtype(t))
        b.add("concat", *sampler.pick(((t, other), (other, t, t))), axis=axis)
    elif len(shape) < 8:
        b.add("stack", t, b.operand(shape, b.dtype(t)), axis=sampler.below(len(shape) + 1))


def _take(b: Builder, t: int) -> None:
    if b.shape(t):
        axis = b.sampler.below(len(b.shape(t)))
        b.add("take", t, b.indices(t, axis), axis=axis)


def _bound(b: Builder, t: int) -> None:
    """Pick rows by a mask, which makes a bounded size."""
    shape, sampler = b.shape(t), b.sampler
    if not shape:
        return
    if sampler.one_in(3):
        b.add("select", t, b.mask(shape[: sampler.below(min(len(shape), 2)) + 1], "bool"))
    elif sampler.one_in(5):
        b.add("nonzero", t, axis=sampler.below(len(shape)))
    else:
        axis = sampler.below(len(shape))
        b.add("take", t, b.add("nonzero", b.mask((shape[axis],)), axis=0), axis=axis)


def _compact_many(b: Builder, t: int) -> None:
    """A mask that takes more threadgroups than a group has threads. It is slow, and so rare."""
    if b.sampler.one_in(8):
        b.add("nonzero", b.array((130 * 4096 + 1,), "bool"), axis=0)
        b.forget(2)


def _mix_bounds(b: Builder, t: int) -> None:
    """Combine two bounded sizes that have the same bound, and may differ in their real size."""
    size = b.sampler.below(6) + 2
    first, second = (b.add("nonzero", b.mask((size,)), axis=0) for _ in range(2))
    if shapes.real(b.shape(first)[0]) != shapes.real(b.shape(second)[0]):
        b.add(b.sampler.pick(("add", "lt", "matmul")), first, second)


def _write(b: Builder, t: int) -> None:
    t = t if b.is_writable(t) else b.add("copy", t)
    kind = np.dtype(b.dtype(t)).kind
    arithmetic = {"b": (), "f": ("iadd", "isub", "imul", "itruediv")}.get(
        kind, ("iadd", "isub", "imul")
    )
    shape = b.shape(t)
    if shape and b.sampler.one_in(4):
        source = b.add("flip", t, axis=0)  # it overlaps the destination
    else:
        source = b.other_operand(shape, b.dtype(t))
    b.add(b.sampler.pick(("assign", "assign", *arithmetic)), t, source)


def _scatter(b: Builder, t: int) -> None:
    shape, dtype = b.shape(t), b.dtype(t)
    if not shape:
        return
    t = t if b.is_writable(t) else b.add("copy", t)
    if dtype != "bool" and not b.sampler.one_in(3):
        axis = b.sampler.below(len(shape))
        indices = b.indices(t, axis)
        values = b.operand(shapes.taken(shape, b.shape(indices), axis), dtype)
        b.add("index_add", t, indices, values, axis=axis)
    elif b.sampler.one_in(3):
        b.add("put", t, b.mask(shape[:1], "bool"), b.other_operand(shape[1:], dtype))
    else:
        indices = b.indices(t, 0, may_overrun=False)
        b.add("put", t, indices, b.operand(shapes.taken(shape, b.shape(indices), 0), dtype))


def _arithmetic(b: Builder, t: int) -> None:
    kind, sampler = np.dtype(b.dtype(t)).kind, b.sampler
    ops = [*(("add", "sub", "mul", "truediv") * 2 if kind != "b" else ()), *_COMPARISONS]
    op = sampler.pick(ops + ([] if kind == "f" else ["and_", "or_", "xor", "invert"]))
    if op == "invert":
        b.add(op, t)
        return
    is_mixed = kind != "b" and op not in ("and_", "or_", "xor") and sampler.one_in(6)
    other = b.other_operand(b.shape(t), b.relative(b.dtype(t)) if is_mixed else b.dtype(t))
    b.add(op, *sampler.pick(((t, other), (other, t))))


def _where(b: Builder, t: int) -> None:
    b.add("where", b.mask(b.shape(t), "bool"), t, b.other_operand(b.shape(t), b.dtype(t)))


def _activation(b: Builder, t: int) -> None:
    t = b.floats(t)
    name = b.sampler.pick(("sigmoid", "tanh"))
    y = b.add(name, t)
    if b.sampler.below(3):
        b.add(f"{name}_backward", b.operand(b.shape(y), b.dtype(y)), y)


def _loss(b: Builder, t: int) -> None:
    p = b.add("sigmoid", b.floats(t))
    target = b.operand(b.shape(p), b.dtype(p), whole=(0, 1))
    if b.sampler.one_in(3):
        target = b.add("sigmoid", target)
    if b.sampler.one_in(2):
        b.add("binary_cross_entropy", p, target)
    else:
        b.add("sigmoid_backward", b.add("binary_cross_entropy_backward", p, target), p)


def _reduce(b: Builder, t: int) -> None:
    if b.shape(t) and b.sampler.one_in(4):
        t = b.add(
            "slice", t, axis=0, start=shapes.capacity(b.shape(t)[0]), step=1
        )  # leaves nothing
    axes = b.sampler.subset(range(len(b.shape(t))))
    options = {"axis": axes[0] if len(axes) == 1 else axes} if axes else {}
    b.add(b.sampler.pick(("sum", "sum", "mean")), t, **options, keepdims=b.sampler.one_in(4))


def _product(b: Builder, t: int) -> None:
    if not b.shape(t) or b.dtype(t) == "bool":
        return
    shape, sampler = b.shape(t), b.sampler
    width = min(sampler.size(), max(1, LARGEST // max(b.elements(shape), 1)) * 2)
    batch: Shape = shape[:-2] if sampler.one_in(2) else ()
    if sampler.one_in(3) and len(shape) > 1:
        b.add("matmul", b.operand((*batch, width, shape[-2]), b.dtype(t)), t)
    else:
        right: Shape = (shape[-1],) if sampler.one_in(6) else (*batch, shape[-1], width)
        b.add("matmul", t, b.operand(right, b.dtype(t)))


_WEIGHTS: dict[Callable[[Builder, int], None], int] = {
    _index: 5,
    _slice: 2,
    _rearrange: 5,
    _convert: 5,
    _transpose: 2,
    _arithmetic: 10,
    _reduce: 5,
    _bound: 5,
    _write: 5,
    _scatter: 4,
    _join: 4,
    _take: 3,
    _activation: 4,
    _loss: 3,
    _product: 3,
    _where: 1,
    _as_strided: 1,
    _mix_bounds: 2,
    _compact_many: 1,
}
_ACTIONS = weighted(_WEIGHTS)
