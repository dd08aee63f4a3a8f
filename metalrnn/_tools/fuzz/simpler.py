"""Simpler variants of a case, the largest cuts first. They change its fields, not its draws."""

from collections.abc import Iterator
from dataclasses import MISSING, fields, replace
from typing import Any, TypeVar

from metalrnn._tools.fuzz import casefile, model, shapes
from metalrnn._tools.fuzz.case import (
    Call,
    Case,
    Gates,
    RandomCell,
    Recurrent,
    Statement,
    TensorProgram,
)
from metalrnn._tools.fuzz.schema import Invalid

_AXES = ("steps", "batch", "input_size", "hidden_size")
_SMALL_SIZES = (1, 2, 3, 4)

_WithSteps = TypeVar("_WithSteps", Recurrent, RandomCell)


def simpler_cases(case: Case) -> Iterator[Case]:
    if len(case) > 1:
        yield from ((call,) for call in case)
        yield from ((*case[:index], *case[index + 1 :]) for index in range(len(case)))
    for index, call in enumerate(case):
        for simpler in _simpler_calls(call):
            if simpler != call and _is_valid(simpler):
                yield (*case[:index], simpler, *case[index + 1 :])


def _is_valid(call: Call) -> bool:
    try:
        return bool(casefile.loads(casefile.dumps((call,))))
    except Invalid:
        return False


def _simpler_calls(call: Call) -> Iterator[Call]:
    if isinstance(call, Recurrent):
        yield from _smaller_recurrents(call)
    yield replace(call, prefer=())
    if isinstance(call, RandomCell):
        yield from _simpler_cells(call)
    else:
        yield from _simpler_programs(call) if isinstance(call, TensorProgram) else _plainer(call)
    for name in call.prefer:
        yield replace(call, prefer=tuple(other for other in call.prefer if other != name))


def _smaller_recurrents(call: Recurrent) -> Iterator[Recurrent]:
    """Large cuts come first, since each attempt that crashes costs a new process."""
    sizes = {axis: getattr(call, axis) for axis in _AXES}
    yield Recurrent(call.kind)
    yield Recurrent(
        call.kind, **sizes, **call.constructor(), mode=call.mode, gradients=call.gradients
    )
    for most in _SMALL_SIZES:
        yield _cut(call, {axis: min(size, most) for axis, size in sizes.items()})
    for axis, size in sizes.items():
        for smaller in (*_SMALL_SIZES, size // 2, size * 3 // 4, size - 1):
            if 0 < smaller < size:
                yield _cut(call, {axis: smaller})


def _cut(call: Recurrent, sizes: dict[str, Any]) -> Recurrent:
    call = replace(call, **sizes)
    call = replace(call, proj_size=min(call.proj_size, call.hidden_size - 1))
    return _fewer_tokens(call, call.steps, call.batch)


def _fewer_tokens(call: _WithSteps, T: int, B: int) -> _WithSteps:
    return replace(
        call,
        steps=T,
        batch=B,
        lengths=call.lengths and tuple(min(length, T) for length in call.lengths[:B]),
        resets=call.resets and tuple((t, b) for t, b in call.resets if t < T and b < B),
    )


def _plainer(call: Recurrent | Gates) -> Iterator[Call]:
    for field in fields(call):
        if field.name not in ("kind", *_AXES):
            default: Any = {} if field.default is MISSING else field.default
            yield replace(call, **{field.name: default})
    for name in call.gradients:
        yield replace(call, gradients=tuple(other for other in call.gradients if other != name))
    for name in call.views:
        yield replace(call, views={k: v for k, v in call.views.items() if k != name})
    if isinstance(call, Recurrent):
        yield replace(call, outliers={k: (0, value) for k, (_, value) in call.outliers.items()})
    for name in call.scales:
        yield replace(call, scales={k: v for k, v in call.scales.items() if k != name})


def _simpler_cells(call: RandomCell) -> Iterator[RandomCell]:
    first = len(call.x + call.state + call.constants)  # the number of the first step's result
    for index in reversed(range(len(call.body))):
        yield replace(call, body=call.body[index : index + 1], new_state=())
    for index in reversed(range(len(call.body))):
        for source in dict.fromkeys(call.body[index].inputs or [0]):
            # The results are one more step, so that they are renumbered too.
            steps = *[Statement("")] * first, *call.body, Statement("", call.new_state)
            *body, results = _without(steps, first + index, source)[first:]
            yield replace(call, body=tuple(body), new_state=results.inputs)
    for name in ("lengths", "resets", "reverse", "batch_first", "output", "training", "dtype"):
        yield replace(call, **{name: getattr(RandomCell, name)})
    yield replace(call, constants=())
    yield replace(call, state=call.state[:1])
    for most in (*_SMALL_SIZES, 8, 17, 65):
        x, state, constants = (
            tuple(min(width, most) for width in own) for own in (call.x, call.state, call.constants)
        )
        steps = tuple(
            replace(step, options={name: min(n, most) for name, n in step.options.items()})
            for step in call.body
        )
        yield replace(call, x=x, state=state, constants=constants, body=steps)
        yield _fewer_tokens(call, min(call.steps, most), call.batch)
        yield _fewer_tokens(call, call.steps, min(call.batch, most))


def _simpler_programs(program: TensorProgram) -> Iterator[TensorProgram]:
    steps = program.steps
    for count in range(1, len(steps)):
        yield replace(program, steps=steps[:count])
    values = dict(enumerate(model.values(program)))
    dtypes = {number: str(getattr(value.data, "dtype", "")) for number, value in values.items()}
    for number in reversed(range(len(steps))):
        is_used = any(number in step.inputs for step in steps)
        replacements = [n for n in steps[number].inputs if dtypes.get(n) == dtypes.get(number)]
        for replacement in replacements if is_used else [number]:
            yield replace(program, steps=_without(steps, number, replacement))
    for number, value in values.items():
        if steps[number].inputs and dtypes[number] and shapes.is_static(value.shape):
            fresh = _fresh(steps[steps[number].inputs[0]], value.shape, dtypes[number])
            yield replace(program, steps=(*steps[:number], fresh, *steps[number + 1 :]))
    sizes = {size for step in steps for size in step.options.get("shape", ())}
    for size in sizes:
        for smaller in _SMALL_SIZES[: max(size - 1, 0)]:
            # The array behind a slice is a little larger than the slice's partners.
            together = {other: other - size + smaller for other in sizes if other >= size}
            for changes in ({size: smaller}, together):
                resized = tuple(_resized(step, changes) for step in steps)
                yield replace(program, steps=resized)
                yield replace(program, steps=tuple(map(_near_the_start, resized)))


def _without(steps: tuple[Statement, ...], number: int, replacement: int) -> tuple[Statement, ...]:
    """Drop a step. The steps that used its result use that of step `replacement`."""
    return tuple(
        replace(
            step,
            inputs=tuple(replacement if n == number else n - (n > number) for n in step.inputs),
        )
        for step in (*steps[:number], *steps[number + 1 :])
    )


def _fresh(source: Statement, shape: shapes.Shape, dtype: str) -> Statement:
    """An array to stand for a step's result, with values like those of the step's input."""
    contents = source.options if source.op == "array" else {}
    return Statement("array", (), contents | {"shape": shape, "dtype": dtype})


def _resized(step: Statement, changes: dict[int, int]) -> Statement:
    if "shape" not in step.options:
        return step
    shape = tuple(changes.get(size, size) for size in step.options["shape"])
    return replace(step, options=step.options | {"shape": shape})


def _near_the_start(step: Statement) -> Statement:
    """Indices that still fit when their axis has shrunk."""
    if "whole" not in step.options or step.options.get("dtype") not in ("int32", "int64"):
        return step
    return replace(step, options=step.options | {"whole": (0, 0)})
