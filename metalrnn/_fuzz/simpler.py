"""A case's simpler neighbours: changes that its draws tie together, and Hypothesis cannot make."""

from collections.abc import Iterator
from dataclasses import fields, replace

from metalrnn._fuzz import model, shapes
from metalrnn._fuzz.case import Call, Case, Program, Step
from metalrnn._fuzz.schema import Invalid

# Fields that can go back to their defaults whatever the others are.
_INDEPENDENT = (
    "dropout",
    "seed",
    "weight_seed",
    "dropout_seed",
    "nan_padding",
    "nan_weight",
    "late_backward",
)
_SMALL_SIZES = (1, 2, 3, 4)


def simpler_cases(case: Case) -> Iterator[Case]:
    for index, call in enumerate(case):
        if len(case) > 1:
            yield (*case[:index], *case[index + 1 :])
        for simpler in _simpler_calls(call):
            yield (*case[:index], simpler, *case[index + 1 :])


def _simpler_calls(call: Call) -> Iterator[Call]:
    if call.prefer:
        yield replace(call, prefer=())
    for name in call.prefer:
        yield replace(call, prefer=tuple(other for other in call.prefer if other != name))
    if isinstance(call, Program):
        yield from filter(_is_valid, _simpler_programs(call))
        return
    for name in call.gradients:
        yield replace(call, gradients=tuple(other for other in call.gradients if other != name))
    for name in call.views:
        yield replace(call, views={k: v for k, v in call.views.items() if k != name})
    for name in call.scales:
        yield replace(call, scales={k: v for k, v in call.scales.items() if k != name})
    for field in fields(call):
        if field.name in _INDEPENDENT and getattr(call, field.name) != field.default:
            yield replace(call, **{field.name: field.default})  # type: ignore[arg-type]


def _simpler_programs(program: Program) -> Iterator[Program]:
    """Some of these are not valid."""
    steps = program.steps
    for count in range(1, len(steps)):
        yield replace(program, steps=steps[:count])
    values = dict(enumerate(model.values(program)))
    dtypes = {number: str(getattr(value.data, "dtype", "")) for number, value in values.items()}
    for number in reversed(range(len(steps))):
        is_used = any(number in step.inputs for step in steps)
        heirs = [n for n in steps[number].inputs if dtypes.get(n) == dtypes.get(number)]
        for heir in heirs if is_used else [number]:
            yield replace(program, steps=_without(steps, number, heir))
    for number, value in values.items():
        if steps[number].inputs and dtypes[number] and shapes.is_static(value.shape):
            fresh = _fresh(steps[steps[number].inputs[0]], value.shape, dtypes[number])
            yield replace(program, steps=(*steps[:number], fresh, *steps[number + 1 :]))
    for size in {size for step in steps for size in step.options.get("shape", ())}:
        for smaller in _SMALL_SIZES[: max(size - 1, 0)]:
            resized = tuple(_resized(step, size, smaller) for step in steps)
            yield replace(program, steps=resized)
            yield replace(program, steps=tuple(map(_near_the_start, resized)))


def _is_valid(program: Program) -> bool:
    try:
        return bool(model.values(program))
    except Invalid:
        return False


def _without(steps: tuple[Step, ...], number: int, heir: int) -> tuple[Step, ...]:
    """Those that used the step's result get the heir's."""
    return tuple(
        replace(step, inputs=tuple(heir if n == number else n - (n > number) for n in step.inputs))
        for step in (*steps[:number], *steps[number + 1 :])
    )


def _fresh(source: Step, shape: shapes.Shape, dtype: str) -> Step:
    """An array to stand for a step's result, with values like those of the step's input."""
    contents = source.options if source.op == "array" else {}
    return Step("array", (), contents | {"shape": shape, "dtype": dtype})


def _resized(step: Step, old: int, new: int) -> Step:
    if "shape" not in step.options:
        return step
    shape = tuple(new if size == old else size for size in step.options["shape"])
    return replace(step, options=step.options | {"shape": shape})


def _near_the_start(step: Step) -> Step:
    """Indices that still fit when their axis has shrunk."""
    if "whole" not in step.options or step.options.get("dtype") not in ("int32", "int64"):
        return step
    return replace(step, options=step.options | {"whole": (0, 0)})
