"""Writes a finding as a program that needs neither the case file nor the fuzzer."""

import inspect
import re
from collections.abc import Iterator
from importlib import resources
from typing import Any

from metalrnn._tools.fuzz import arrays
from metalrnn._tools.fuzz.case import Call, Gates, RandomCell, Recurrent, TensorProgram
from metalrnn._tools.fuzz.cell_source import source
from metalrnn._tools.fuzz.cells import CELLS
from metalrnn._tools.fuzz.check_program import MISSING_CHECK
from metalrnn._tools.fuzz.check_recurrent import ONE_MASK
from metalrnn._tools.fuzz.compare import Problem
from metalrnn._tools.fuzz.protocol import MLX_TARGETS, Abilities, Interface, Target
from metalrnn._tools.fuzz.runner import Finding
from metalrnn._tools.fuzz.script_calls import (
    ArrayWriter,
    Lines,
    TorchWriter,
    gates_lines,
    program_lines,
)
from metalrnn._tools.fuzz.spelling import Source

# The functions that a script may paste. Each is listed after the functions that call it.
_HELPERS = (
    *(arrays.contents, arrays.as_tensor, arrays.bounded, arrays.bounded_rows),
    *(arrays.layout_of, arrays.as_view, arrays.integers, arrays.uniform),
)
_IMPORTS = {
    "hashlib.": "import hashlib",
    "math.": "import math",
    "np.": "import numpy as np",
    "torch.": "import torch",
    "preferring(": "from metalrnn.backend.preference import preferring",
}
_TO_TORCH = """def tensor(data):
    storage, *layout = layout_of(data if min(data.strides) >= 0 else data.copy())
    return torch.tensor(storage, device=device).as_strided(*layout)
"""


def reproduction(
    finding: Finding, target: Target, abilities: Abilities, interface: Interface
) -> str:
    """It ends in the assertion that fails, unless the target raises, crashes or hangs first."""
    if isinstance(last := finding.case[-1], RandomCell):
        return _of_a_cell(last, finding.problem, abilities.device)
    module, _, name = (target.source or "").partition(":")
    if target.source is None:
        module, factory, device = "metalrnn as mr", "mr.{}", abilities.device
    elif module == "torch":
        factory, device = "torch.nn.{}", name
    elif target.source in MLX_TARGETS:
        module, factory, device = f"{__package__}.mlx_module as mlx", "mlx.{}", target.source
    else:
        factory, device = f"{module}.{name}", None
    factories = {kind: factory.format(cell.class_name) for kind, cell in CELLS.items()}
    writer = ArrayWriter(factories, device)
    if interface.uses_torch:
        writer = TorchWriter(factories, device, interface.packs)

    body = "\n".join(_case(finding, writer, abilities.device)) + "\n"
    if re.search(r"(?<![.\w])tensor\(", body):
        body = f"{_TO_TORCH}\n{body}"
    for helper in _HELPERS:
        if re.search(rf"\b{helper.__name__}\(", body):
            body = f"{_without_annotations(helper)}\n{body}"
    if interface.uses_torch and re.search(r"\bprepared\(", body):
        body = f"{_torch_modes_source()}\n\n{body}"
    imports = [line for use, line in _IMPORTS.items() if use in body]
    return "\n".join([*dict.fromkeys([*imports, f"import {module}"]), "", body])


def _of_a_cell(call: RandomCell, problem: Problem, device: str | None) -> str:
    setup, *parts = source(call)
    lines = "\n".join(parts).splitlines()
    if problem.kind == "wrong":
        lines.append(f"got = results[{problem.output!r}].detach().cpu().numpy()")
        lines.append(f"assert {problem.claim.format(got='got')}")
    imports = [*_IMPORTS.values(), "import metalrnn.torch as mt", "import torch.nn.functional as F"]
    home = "cuda" if device == "cuda" else "cpu"
    settings = f"dtype, home, backend = torch.{call.dtype}, {home!r}, {device!r}"
    one_thread = "torch.autograd.set_multithreading_enabled(False)"
    block = f"with {Source('preferring')(*call.prefer)}, {one_thread}:"
    start = [*imports, "", _without_annotations(arrays.uniform), settings, setup, block]
    return "\n".join([*start, *(f"    {line}" for line in lines), ""])


def _case(finding: Finding, writer: ArrayWriter, device: str | None) -> Iterator[str]:
    """In the order of `Checker`: a late backward pass follows the next call's forward pass."""
    case, problem = finding.case, finding.problem
    waiting: list[str] = []
    for index, call in enumerate(case):
        is_late = False
        if isinstance(call, TensorProgram):
            lines = program_lines(call, device)
        elif isinstance(call, Gates):
            lines = gates_lines(call, device)
        else:
            assert isinstance(call, Recurrent)
            is_late = call.late_backward and device is not None and index + 1 < len(case)
            lines = writer.lines(call, f"_{index + 1}" if is_late else "")
        if problem.kind == "wrong" and index == problem.call:
            lines = _with_assertion(lines, problem, call, writer)
        now = lines.forward + waiting + ([] if is_late else lines.backward)
        waiting = lines.backward if is_late else []
        if call.prefer:
            now = [f"with {Source('preferring')(*call.prefer)}:", *(f"    {s}" for s in now)]
        yield from ["", *now] if index else now


def _with_assertion(lines: Lines, problem: Problem, call: Call, writer: ArrayWriter) -> Lines:
    raw = problem.output.removeprefix("input ")
    if problem.likely == MISSING_CHECK:
        *before, last = lines.forward[: int(raw.removeprefix("t")) + 1]
        attempt = [f"    {last}", "    np.asarray(t0)  # the error may wait for a read"]
        failure = f"    raise AssertionError('{problem.claim} was not raised')"
        return Lines(
            [*before, "try:", *attempt, failure, f"except {problem.claim}:", "    pass"], []
        )

    if isinstance(call, Recurrent) and problem.output.startswith("grad_"):
        raw = writer.gradient(raw.removeprefix("grad_"))
    check = [f"assert {problem.claim.format(raw=raw, got='got')}"]
    if "{got}" in problem.claim:
        check.insert(0, f"got = {writer.in_numpy(raw)}")
    if problem.likely == ONE_MASK:
        check.insert(0, f"again = lambda: {lines.unseeded}")
    if lines.backward and raw not in ("y", "h", "c"):
        return lines._replace(backward=lines.backward + check)
    return lines._replace(forward=lines.forward + check)


def _torch_modes_source() -> str:
    """The file less its docstring. It is read, since importing it would load torch here."""
    text = (resources.files(__package__) / "torch_modes.py").read_text(encoding="utf-8")
    return text.split('"""', 2)[2].lstrip()


def _without_annotations(function: Any) -> str:
    signature = inspect.signature(function)
    plain = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    body = inspect.getsource(function).partition('"""\n')[2]
    return f"def {function.__name__}{inspect.Signature(plain)}:\n{body}"
