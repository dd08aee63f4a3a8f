"""The operations of tensor programs.

Each is written once, over a namespace `xp`: the target's, NumPy's for the model, or one that
spells the call for a reproduction. Their names and options are part of the case-file format.
"""

import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from metalrnn._tools.fuzz import schema, shapes
from metalrnn._tools.fuzz.arrays import contents

DTYPES = ("float32", "int32", "uint8", "bool", "int8", "int16", "int64", "float16", "float64")


class Operation(NamedTuple):
    call: Callable[..., Any]  # (xp, *inputs, **options)
    shape: Callable[..., shapes.Shape]  # (*the inputs' shapes, **options)
    # "view" shares its first input's memory, and "write" changes it and has no result.
    effect: Literal["new", "view", "write"] = "new"
    # Floats may be off by the rounding of each result, or of each term of a sum.
    rounds: Literal["", "results", "terms"] = ""


def index_of(key: tuple[Any, ...]) -> tuple[Any, ...]:
    """A stored key has [start, stop, step] for a slice. The ellipsis keeps the result a view."""
    return (*(slice(*item) if isinstance(item, tuple) else item for item in key), ...)


def _view(call: Callable[..., Any]) -> Operation:
    return Operation(call, shapes.of_view(call), "view")


def _function(name: str, rounds: Literal["", "results"] = "") -> Operation:
    return Operation(
        lambda xp, *inputs: getattr(xp, name)(*inputs), shapes.broadcast, "new", rounds
    )


def _operator(name: str, rounds: Literal["", "results"] = "") -> Operation:
    function = getattr(operator, name)
    if name in ("iadd", "isub", "imul", "itruediv"):
        return Operation(lambda xp, a, b: function(a, b), shapes.broadcast, "write", rounds)
    return Operation(lambda xp, *inputs: function(*inputs), shapes.broadcast, "new", rounds)


def _reduction(name: str) -> Operation:
    return Operation(lambda xp, a, **o: getattr(xp, name)(a, **o), shapes.reduced, "new", "terms")


OPERATIONS: dict[str, Operation] = {
    "array": Operation(lambda xp, **o: xp.asarray(contents(**o)), shapes.given),
    "full": Operation(
        lambda xp, shape, value, dtype: xp.full(shape, value, dtype=dtype), shapes.given
    ),
    "scalar": Operation(lambda xp, value: value, lambda value: ()),
    "index": _view(lambda xp, a, key: a[index_of(key)]),
    # Unlike "index", this one may cut a bounded axis.
    "slice": Operation(
        lambda xp, a, axis, start, step: a[(*[slice(None)] * axis, slice(start, None, step))],
        shapes.sliced,
        "view",
    ),
    "permute_dims": _view(lambda xp, a, axes: xp.permute_dims(a, axes)),
    "expand_dims": _view(lambda xp, a, axis: xp.expand_dims(a, axis=axis)),
    "squeeze": _view(lambda xp, a, axis: xp.squeeze(a, axis=axis)),
    "flip": _view(lambda xp, a, axis: xp.flip(a, axis=axis)),
    "reshape": Operation(lambda xp, a, shape: xp.reshape(a, shape), shapes.given, "view"),
    "broadcast_to": Operation(lambda xp, a, shape: xp.broadcast_to(a, shape), shapes.given, "view"),
    "as_strided": Operation(
        lambda xp, a, shape, strides, offset: xp.as_strided(a, shape, strides, offset),
        shapes.given,
        "view",
    ),
    "copy": Operation(lambda xp, a: a.copy(), shapes.first),
    "astype": Operation(lambda xp, a, dtype: xp.astype(a, dtype), shapes.first),
    "concat": Operation(lambda xp, *parts, axis: xp.concat(list(parts), axis=axis), shapes.joined),
    "stack": Operation(lambda xp, *parts, axis: xp.stack(list(parts), axis=axis), shapes.stacked),
    "take": Operation(lambda xp, a, i, axis: xp.take(a, i, axis=axis), shapes.taken),
    # The model gives these two their bounded size, which depends on the data.
    "nonzero": Operation(lambda xp, a, axis: xp.nonzero(a)[axis], lambda a, axis: ()),
    "select": Operation(lambda xp, a, mask: a[mask], lambda a, mask: a[len(mask) :]),
    "assign": Operation(lambda xp, a, b: operator.setitem(a, ..., b), shapes.broadcast, "write"),
    "put": Operation(lambda xp, a, where, b: operator.setitem(a, where, b), shapes.first, "write"),
    "index_add": Operation(
        lambda xp, a, i, b, axis: xp.index_add(a, i, b, axis=axis), shapes.first, "write", "results"
    ),
    **{name: _operator(name, "results") for name in ("add", "sub", "mul", "truediv")},
    **{name: _operator(name, "results") for name in ("iadd", "isub", "imul", "itruediv")},
    **{name: _operator(name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    **{name: _operator(name) for name in ("and_", "or_", "xor", "invert")},
    "where": _function("where"),
    **{name: _function(name, "results") for name in ("sigmoid", "sigmoid_backward")},
    **{name: _function(name, "results") for name in ("tanh", "tanh_backward")},
    "binary_cross_entropy_backward": _function("binary_cross_entropy_backward", "results"),
    "binary_cross_entropy": Operation(
        lambda xp, p, target: xp.binary_cross_entropy(p, target), shapes.scalar, "new", "results"
    ),
    "sum": _reduction("sum"),
    "mean": _reduction("mean"),
    "matmul": Operation(lambda xp, a, b: a @ b, shapes.product, "new", "terms"),
}

_number = schema.integer(-(2**31), 2**31)
_axis = schema.integer(0, 7)
_slice = schema.list_of(schema.optional(_number), 3)

OPTIONS: dict[str, schema.Reader] = {
    "shape": schema.shape,
    "dtype": schema.one_of(*DTYPES),
    "seed": schema.seed,
    "scale": schema.real(0, 1e6),
    "whole": schema.pair(_number, _number),
    "specials": schema.flag,
    "value": schema.satisfying(
        lambda v: type(v) in (bool, int, float) and abs(v) <= 2**62, "a finite number or a boolean"
    ),
    "key": schema.list_of(
        lambda v, where: (
            _slice(v, where) if type(v) is list else schema.optional(_number)(v, where)
        ),
        16,
    ),
    "axes": schema.list_of(_axis, 8),
    "axis": lambda v, where: (
        schema.list_of(_axis, 8) if type(v) is list else schema.optional(_axis)
    )(v, where),
    "keepdims": schema.flag,
    "start": schema.integer(0, 2**31),
    "step": schema.integer(1, 2**31),
    "strides": schema.list_of(_number, 8),
    "offset": schema.integer(0, schema.MAX_ELEMENTS),
}
