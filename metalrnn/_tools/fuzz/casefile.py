"""Case files: versioned JSON that holds data only. Nothing in one is imported or evaluated."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from metalrnn._tools.fuzz import cell_source, model, operations, schema
from metalrnn._tools.fuzz.case import (
    TORCH_MODES,
    Call,
    Case,
    Gates,
    RandomCell,
    Recurrent,
    Statement,
    TensorProgram,
)
from metalrnn._tools.fuzz.cells import CELLS
from metalrnn._tools.fuzz.schema import Invalid

FORMAT = "metalrnn-fuzz-case"
VERSION = 1

MAX_BYTES = 2**20
MAX_CALLS = 256
MAX_WORK = 2**31  # of all the calls together: see `Recurrent.work`
MAX_WEIGHTS = 2**25
_MAX_STEPS = 256

_size, _count = schema.integer(1, 2**16), schema.integer(0, 2**16)
_place = schema.pair(_count, _count)
_ARGUMENTS = ("x", "h0", "c0", "grad_y", "grad_h", "grad_c")
_GATE_ARGUMENTS = ("preactivation", "c_prev", "grad_h", "grad_c")

_COMMON: dict[str, schema.Reader] = {
    "kind": schema.text,
    "prefer": schema.list_of(schema.text),
}
_FLOATS: dict[str, schema.Reader] = {
    "dtype": schema.one_of("float32", "float64"),
    "seed": schema.seed,
    "gradient_exponent": schema.integer(-40, 0),
}
_read_recurrent = schema.record(
    _COMMON
    | _FLOATS
    | dict.fromkeys(("steps", "batch", "proj_size"), _count)
    | dict.fromkeys(("input_size", "hidden_size"), _size)
    | dict.fromkeys(("weight_seed", "dropout_seed"), schema.seed)
    | dict.fromkeys(("bias", "batch_first", "bidirectional", "unbatched"), schema.flag)
    | dict.fromkeys(("state", "nan_padding", "nan_weight", "late_backward"), schema.flag)
    | dict.fromkeys(("packed", "warm", "recompute"), schema.flag)
    | {
        "num_layers": schema.integer(1, 64),
        "dropout": schema.real(0, 1),
        "mode": schema.one_of("inference", "training", "eval"),
        "gradients": schema.list_of(schema.one_of("grad_y", "grad_h", "grad_c")),
        "lengths": schema.optional(schema.list_of(_count)),
        "resets": schema.optional(schema.list_of(_place)),
        "outliers": schema.record(dict.fromkeys(_ARGUMENTS, schema.outlier)),
        "torch_mode": schema.one_of(*TORCH_MODES),
        "weight_dtype": schema.one_of("float16", "bfloat16", "int8"),
        "nan_at": schema.optional(_place),
        "container": schema.one_of("array", "tensor", "bounded batch", "bounded time"),
        "scales": schema.record(dict.fromkeys((*_ARGUMENTS, "weights", "biases"), schema.scale)),
        "views": schema.record(
            dict.fromkeys((*_ARGUMENTS, "weights", "lengths", "resets"), schema.view)
        ),
    }
)
_read_gates = schema.record(
    _COMMON
    | _FLOATS
    | {
        "shape": schema.shape,
        "gradients": schema.list_of(schema.one_of("grad_h", "grad_c")),
        "container": schema.one_of("array", "tensor"),
        "scales": schema.record(dict.fromkeys(_GATE_ARGUMENTS, schema.scale)),
        "views": schema.record(dict.fromkeys(_GATE_ARGUMENTS, schema.view)),
    }
)
_read_step = schema.record(
    {
        "op": schema.one_of(*operations.OPERATIONS),
        "inputs": schema.list_of(_count, 8),
        "options": schema.record(operations.OPTIONS),
    },
    required=["op"],
)
_read_program = schema.record(_COMMON | {"steps": schema.list_of(_read_step, _MAX_STEPS)})
_width = schema.integer(1, cell_source.MAX_WIDTH)
_read_cell_step = schema.record(
    {
        "op": schema.one_of(*cell_source.OPERATIONS),
        "inputs": schema.list_of(_count, 3),
        "options": schema.record({"size": _width, "start": _count}),
    },
    required=["op"],
)
_read_cell = schema.record(
    _COMMON
    | {name: _FLOATS[name] for name in ("dtype", "seed")}
    | dict.fromkeys(("steps", "batch"), schema.integer(1, 64))
    | dict.fromkeys(("x", "state", "constants"), schema.list_of(_width, 8))
    | dict.fromkeys(("training", "reverse", "batch_first"), schema.flag)
    | {
        "body": schema.list_of(_read_cell_step, 32),
        "new_state": schema.list_of(_count, 8),
        "output": schema.one_of(*cell_source.OUTPUTS),
        "lengths": schema.optional(schema.list_of(_count)),
        "resets": schema.optional(schema.list_of(_place)),
    }
)


class CaseFileError(Exception):
    """A file that cannot be replayed."""


def dumps(case: Case, note: str = "") -> str:
    """One line for each call, or for each step of a program. Defaults are left out."""
    calls = []
    for call in case:
        stored = changed_fields(call)
        if isinstance(call, TensorProgram):
            stored["steps"] = [changed_fields(step) for step in call.steps]
        elif isinstance(call, RandomCell):
            stored["body"] = [changed_fields(step) for step in call.body]
        calls.append(json.dumps(stored).replace('{"op"', '\n    {"op"'))
    head = json.dumps({"format": FORMAT, "version": VERSION, "note": note})
    return head[:-1] + ', "calls": [\n  ' + ",\n  ".join(calls) + "\n]}\n"


def save(case: Case, folder: Path, note: str) -> Path:
    """The name comes from the case, so that no other finding is overwritten."""
    name = f"{case[-1].kind}-{hashlib.sha256(dumps(case).encode()).hexdigest()[:10]}.json"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(dumps(case, note), encoding="utf-8")
    return folder / name


def load(path: Path) -> Case:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise Invalid(f"it is too large: a case file has at most {MAX_BYTES:,} bytes")
        return loads(content)
    except OSError as error:
        raise CaseFileError(f"cannot read {path}: {error.strerror}") from None
    except Invalid as error:
        raise CaseFileError(f"cannot replay {path}: {error}") from None


def loads(content: str | bytes) -> Case:
    try:
        stored = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise Invalid(f"it is not valid JSON ({error})") from None
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise Invalid(f'it is not a case file, which has "format": "{FORMAT}"')
    version = stored.get("version")
    if type(version) is not int or version != VERSION:
        got = schema.shown(version)
        raise Invalid(f"its version is {got}, and this release of metalrnn reads version {VERSION}")
    parts = {
        "format": schema.text,
        "version": schema.seed,
        "note": schema.text,
        "calls": schema.list_of(_call, MAX_CALLS),
    }
    case: Case = schema.record(parts, required=["calls"])(stored, "")["calls"]
    if not case:
        raise Invalid("it has no calls")
    if (work := sum(call.work for call in case if isinstance(call, Recurrent))) > MAX_WORK:
        raise Invalid(f"it is too large: {work:,} multiplications, and the limit is {MAX_WORK:,}")
    return case


def changed_fields(item: Call | Statement) -> dict[str, Any]:
    values = asdict(item)
    return {
        field.name: values[field.name]
        for field in fields(item)
        if field.name == "kind" or values[field.name] not in (field.default, {})
    }


def _call(value: Any, where: str) -> Call:
    readers: dict[str, Callable[[Any, str], Call]] = {
        **dict.fromkeys(CELLS, _recurrent),
        "gates": _gates,
        "program": _program,
        "cell": _cell,
    }
    kind = value.get("kind") if isinstance(value, dict) else None
    return readers[schema.one_of(*readers)(kind, f"{where}.kind")](value, where)


def _recurrent(value: Any, where: str) -> Recurrent:
    call = Recurrent(**_read_recurrent(value, where))
    T, B, lengths, cell = call.steps, call.batch, call.lengths, call.cell
    places = [*(call.resets or ()), *filter(None, [call.nan_at])]
    rules = {
        "proj_size must be less than hidden_size": call.proj_size < call.hidden_size,
        f"a {cell.title} has no proj_size": cell.may_project or not call.proj_size,
        f"gradients must be among {', '.join(cell.gradients)}": set(call.gradients)
        <= set(cell.gradients),
        "packed needs lengths and no resets": not call.packed
        or (lengths is not None and call.resets is None),
        "gradients must not repeat": len(set(call.gradients)) == len(call.gradients),
        "nan_weight needs a state and no resets": not call.nan_weight
        or (call.state and call.resets is None),
        "weight_dtype needs float32, and weights that it can hold": not call.weight_dtype
        or (call.dtype == "float32" and call.fits_narrow_types),
        "an inference call has no gradients": call.mode != "inference" or not call.gradients,
        **_lengths_rule(call),
        "resets and nan_at must be [step, row] within the sizes": all(
            t < T and b < B for t, b in places
        ),
        "an unbatched call has a batch of 1, no lengths and no bounded size": not call.unbatched
        or (B == 1 and lengths is None and not call.container.startswith("bounded")),
        f"it is too large: the limit is {MAX_WEIGHTS:,} weights, and as many activations": max(
            call.work // (max(T, 1) * max(B, 1)),
            T * B * (call.input_size + 8 * call.num_layers * call.hidden_size),
        )
        <= MAX_WEIGHTS,
    }
    _enforce(rules, where)
    return call


def _lengths_rule(call: Recurrent | RandomCell) -> dict[str, bool]:
    lengths = call.lengths
    holds = lengths is None or (
        len(lengths) == call.batch and max(lengths, default=0) <= call.steps
    )
    return {"lengths must be one for each row, from 0 to steps": holds}


def _enforce(rules: dict[str, bool], where: str) -> None:
    for rule, holds in rules.items():
        if not holds:
            raise Invalid(f"{where}: {rule}")


def _cell(value: Any, where: str) -> RandomCell:
    stored = _read_cell(value, where)
    call = RandomCell(**stored | {"body": tuple(Statement(**s) for s in stored.get("body", ()))})
    are_inside = all(t < call.steps and b < call.batch for t, b in call.resets or ())
    rules = {"x and state must each have a width": bool(call.x and call.state)}
    rules["resets must be [step, row] within the sizes"] = are_inside
    _enforce(rules | _lengths_rule(call), where)
    return call


def _gates(value: Any, where: str) -> Gates:
    call = Gates(**_read_gates(value, where))
    if not call.shape:
        raise Invalid(f"{where}.shape must have an axis")
    return call


def _program(value: Any, where: str) -> TensorProgram:
    stored = _read_program(value, where)
    program = TensorProgram(
        **stored | {"steps": tuple(Statement(**step) for step in stored.get("steps", ()))}
    )
    try:
        model.values(program)
    except Invalid as flaw:
        raise Invalid(f"{where}.{flaw}") from None
    return program
