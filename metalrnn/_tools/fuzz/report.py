"""What `metalrnn fuzz` prints."""

from metalrnn._tools.fuzz.case import Call, Gates, RandomCell, TensorProgram
from metalrnn._tools.fuzz.casefile import changed_fields
from metalrnn._tools.fuzz.cells import CELLS
from metalrnn._tools.fuzz.runner import Finding, Summary

_KINDS = {kind: cell.title for kind, cell in CELLS.items()}
_KINDS |= {"gates": "gates", "program": "tensor programs", "cell": "cells"}
_SIZES = {"steps": "T", "batch": "B", "input_size": "I", "hidden_size": "H"}


def verdict(run: Summary) -> str:
    if run.finding is not None:
        return f"FAILED: case {run.finding.number + 1} has a finding."
    if not run.checked:
        return "Nothing was checked."
    return "No findings before the interrupt." if run.interrupted else "No findings."


def summary(run: Summary, name: str, seed: int, list_kernels: bool) -> str:
    """The verdict, and then what the run covered."""
    calls = ", ".join(f"{run.calls[k]:,} {title}" for k, title in _KINDS.items() if run.calls[k])
    lines = [
        verdict(run),
        f"{run.cases:,} cases in {run.seconds:.1f} s on {name} with seed {seed}; "
        f"{run.sequences:,} sequences.",
        f"Calls: {calls or 'none'}.",
    ]
    if run.skipped:
        lines.append(f"Of those, {run.skipped.total():,} were skipped, since the target lacks:")
        lines += [f"{count:>11,}  {option}" for option, count in run.skipped.most_common()]
    if known := len(run.known_kernels):
        reached = f"Reached {known - len(run.unreached)} of {known} kernels"
        lines.append(f"{reached}." if list_kernels else f"{reached}; --kernels lists them.")
        if list_kernels:
            lines.append("Launches of each kernel:")
            lines += [f"{count:>11,}  {kernel}" for kernel, count in sorted(run.kernels.items())]
            if run.unreached:
                lines += ["Never reached:", *(f"{0:>11}  {kernel}" for kernel in run.unreached)]
    return "\n".join(lines)


def finding(found: Finding) -> str:
    lines = [f"\nFINDING: {found.problem}", *filter(None, [found.remark])]
    for index, call in enumerate(found.case):
        mark = " <- fails" if len(found.case) > 1 and index == found.problem.call else ""
        lines.append(f"Call {index + 1}: {_describe(call)}{mark}")
    return "\n".join(lines)


def _describe(call: Call) -> str:
    if isinstance(call, TensorProgram):
        return "tensor program: " + ", ".join(step.op for step in call.steps)
    if isinstance(call, RandomCell):
        return f"cell, T={call.steps}, B={call.batch}: " + ", ".join(step.op for step in call.body)
    sizes = (
        [] if isinstance(call, Gates) else [f"{s}={getattr(call, n)}" for n, s in _SIZES.items()]
    )
    others = {k: v for k, v in changed_fields(call).items() if k not in ("kind", *_SIZES)}
    return f"{_KINDS[call.kind]} " + ", ".join([*sizes, *(f"{k}={v!r}" for k, v in others.items())])
