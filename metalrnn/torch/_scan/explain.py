"""What `Scan.explain` prints."""

import os

from metalrnn.backend.traced import metal
from metalrnn.backend.traced.code import Loop, Pass
from metalrnn.backend.traced.graph import FUNCTIONS, REDUCTIONS
from metalrnn.torch._scan.rows import VIEWS
from metalrnn.torch._scan.trace import Trace
from metalrnn.torch._scan.values import Level


def explanation(trace: Trace) -> str:
    lines = ["Hoisted out of the loop, and computed by torch:"]
    for call in trace.hoisted.calls:
        if call.name not in VIEWS:
            value, where = call.outputs[0], f"{os.path.basename(call.line.file)}:{call.line.number}"
            is_step = value.level is Level.STEP
            shape = ", ".join(map(str, ("T",) * is_step + value.shape))
            lines.append(
                f"  {call.name} -> ({shape}), once{' for all steps' * is_step}, at {where}"
            )
    lines += ["  nothing"] * (len(lines) == 1)
    cell = trace.cell
    lines += ["", "Forward pass, in each step:", *_phases(cell.forward)]
    if cell.backward:
        lines += ["", f"Backward pass, from {cell.saved} saved floats a step and row:"]
        lines += _phases(cell.backward)
    return "\n".join(
        [*lines, "", "Metal text, for shaders/loops/scan.metal:", "", metal.header(cell)]
    )


def _phases(code: Pass) -> list[str]:
    lines = []
    for number, phase in enumerate(code.phases):
        work = ["; ".join(map(_loop, stage)) for stage in phase.stages]
        work += [f"product with a matrix of {p.depth} x {p.width}" for p in phase.products]
        lines += [f"  phase {number}", *(f"    {text}" for text in work)]
    return lines


def _loop(loop: Loop) -> str:
    functions = dict.fromkeys(i.op for i in loop.instructions if i.op in FUNCTIONS)
    reductions = {f"{w.how} along the row": None for w in loop.writes if w.how in REDUCTIONS}
    notable = ", ".join(functions | reductions)
    text = f"{len(loop.instructions)} instructions on {loop.length} columns"
    return f"{text} ({notable})" if notable else text
