"""Writes a finding as a program that needs neither the case file nor the fuzzer."""

import inspect
import math
import re
from collections.abc import Iterator
from typing import Any

from metalrnn._fuzz import arguments, arrays, operations
from metalrnn._fuzz.arguments import Recipe
from metalrnn._fuzz.case import Call, Gates, Program, Recurrent, Step
from metalrnn._fuzz.check_program import MISSING_CHECK
from metalrnn._fuzz.check_recurrent import ONE_MASK, module_key
from metalrnn._fuzz.compare import Problem
from metalrnn._fuzz.runner import Finding
from metalrnn._fuzz.spelling import Source, spell, spell_index
from metalrnn._fuzz.targets import TORCH_DEVICES, Abilities, Interface, Target

_LONGEST_LITERAL = 24  # elements; a larger array is spelled as the call that makes it

# What a script may use, each after those that use it.
_HELPERS = (
    *(arrays.contents, arrays.as_tensor, arrays.bounded, arrays.bounded_rows),
    *(arrays.layout_of, arrays.disguise, arrays.integers, arrays.uniform),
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
    problem = finding.problem
    writer = _Writer(target, abilities, interface)
    body = "\n".join(writer.case(finding.case, problem)) + "\n"
    if re.search(r"(?<![.\w])tensor\(", body):
        body = f"{_TO_TORCH}\n{body}"
    for helper in _HELPERS:
        if re.search(rf"\b{helper.__name__}\(", body):
            body = f"{_without_annotations(helper)}\n{body}"
    imports = [line for use, line in _IMPORTS.items() if use in body]
    return "\n".join([*dict.fromkeys([*imports, writer.import_line]), "", body])


def _without_annotations(function: Any) -> str:
    signature = inspect.signature(function)
    plain = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    body = inspect.getsource(function).partition('"""\n')[2]
    return f"def {function.__name__}{inspect.Signature(plain)}:\n{body}"


class _Writer:
    def __init__(self, target: Target, abilities: Abilities, interface: Interface) -> None:
        self._interface, self._is_library = interface, abilities.is_library
        self._placement: dict[str, Any] = {"device": abilities.device} if abilities.device else {}
        module, _, self._name = (target.source or "metalrnn:").partition(":")
        self.import_line = f"import {module}"
        self._factory: str | None = None  # unless it depends on the cell
        self._namespace = "mr"
        if target.source is None:
            self.import_line += " as mr"
        elif module == "torch" and self._name in TORCH_DEVICES:
            self._namespace, self._placement = "torch.nn", {"device": self._name}
        else:
            self._factory = f"{module}.{self._name}"
        self._modules: dict[tuple[object, ...], str] = {}
        self._loaded: dict[str, dict[str, Recipe]] = {}

    def case(self, case: tuple[Call, ...], problem: Problem) -> Iterator[str]:
        """In the order of `Checker`: a late backward pass follows the next call's forward pass."""
        waiting: list[str] = []
        for index, call in enumerate(case):
            fails = problem.kind == "wrong" and index == problem.call
            is_late = isinstance(call, Recurrent) and call.late_backward and self._is_library
            is_late = is_late and index + 1 < len(case)
            now, later = self._call(call, f"_{index + 1}" if is_late else "")
            if fails:
                self._add_assertion(problem, call, now, later)
            now += waiting if is_late else waiting + later
            waiting = later if is_late else []
            if call.prefer:
                now = [f"with {Source('preferring')(*call.prefer)}:", *(f"    {s}" for s in now)]
            yield from [""] * bool(index) + now

    def _call(self, call: Call, suffix: str) -> tuple[list[str], list[str]]:
        """The lines of a call, and those of its backward pass."""
        if isinstance(call, Program):
            return [self._step(number, step) for number, step in enumerate(call.steps)], []
        if isinstance(call, Gates):
            return self._gates(call), []
        lines, rnn = self._module(call)
        recipes = arguments.inputs(call)
        lines += [line for name, recipe in recipes.items() for line in _array(name, recipe)]
        controls = arguments.step_controls(call)
        for name, data in controls.items():
            view = call.views.get(name)
            lines.append(f"{name} = {Source('disguise')(data, *view) if view else spell(data)}")
        writer = self._torch_passes if self._interface.uses_torch else self._array_passes
        forward, backward = writer(call, rnn, [*recipes, *controls], suffix)
        return lines + forward, backward

    def _module(self, call: Recurrent) -> tuple[list[str], Source]:
        lines, uses_torch = [], self._interface.uses_torch
        if (key := module_key(call)) not in self._modules:
            rnn = self._modules[key] = f"rnn{len(self._modules) + 1}".replace("rnn1", "rnn")
            options = call.changed_options() | self._placement
            if call.dtype == "float64" and not uses_torch:
                options["dtype"] = call.dtype
            factory = Source(self._factory or f"{self._namespace}.{call.kind.upper()}")
            made = factory(call.input_size, call.hidden_size, **options)
            lines.append(
                f"{rnn} = {made.double() if call.dtype == 'float64' and uses_torch else made}"
            )
        rnn, recipes = self._modules[key], arguments.weights(call)
        if uses_torch:
            lines.append(
                f"parameters = {{n.split('.')[-1]: p for n, p in {rnn}.named_parameters()}}"
            )
        if self._loaded.get(rnn) != recipes:
            self._loaded[rnn] = recipes
            lines += [
                "weights = {",
                *(f"    {n!r}: {_expression(r)}," for n, r in recipes.items()),
                "}",
            ]
            if uses_torch:
                lines += ["with torch.no_grad():", "    for name, data in weights.items():"]
                lines.append("        parameters[name].copy_(torch.tensor(data.copy()))")
            else:
                lines.append(f"{rnn}.load_state_dict(weights)")
        return lines, Source(rnn)

    def _array_passes(
        self, call: Recurrent, rnn: Source, names: list[str], suffix: str
    ) -> tuple[list[str], list[str]]:
        lines = self._contained(call, names)
        given = [Source("x"), *_state(call)]
        controls = {name: Source(name) for name in ("lengths", "resets") if name in names}
        if call.mode == "inference":
            return [*lines, f"{_outputs(call)} = {rnn(*given, **controls)}"], []
        options: dict[str, Any] = {"training": False} if call.mode == "eval" else {}
        options |= {"seed": call.dropout_seed} if call.drops else {}
        lines.append(
            f"{_outputs(call)}, tape{suffix} = {rnn.forward(*given, **controls, **options)}"
        )
        self._again = f"{rnn.forward(*given, **controls)}[0]"
        lines += [f"{name}{suffix} = {name}" for name in call.gradients if suffix]
        gradients = {name: Source(name + suffix) for name in call.gradients}
        return lines, [f"g = {rnn.backward(Source('tape' + suffix), **gradients)}"]

    def _contained(self, call: Recurrent | Gates, names: list[str]) -> list[str]:
        if call.container == "array" or not self._is_library:
            return []
        mr, lines = Source("mr"), []
        if isinstance(call, Recurrent) and call.container != "tensor":
            size = call.batch if call.container == "bounded batch" else call.steps
            lines.append(f"rows = {Source('bounded_rows')(size, **self._placement)}")
        for name in names:
            data = Source(name)
            axis = arguments.bounded_axis(call, name) if isinstance(call, Recurrent) else None
            if axis is not None:
                tensor = Source("bounded")(data, axis, Source("rows"))
            elif name in call.views:
                tensor = Source("as_tensor")(data, **self._placement)
            else:
                tensor = mr.asarray(data, **self._placement)
            lines.append(f"{name} = {tensor}")
        return lines

    def _torch_passes(
        self, call: Recurrent, rnn: Source, names: list[str], suffix: str
    ) -> tuple[list[str], list[str]]:
        lines = [f"device = next({rnn}.parameters()).device"]
        for name in names:
            made = (
                f"tensor({name})" if name in call.views else f"torch.tensor({name}, device=device)"
            )
            is_leaf = name in ("x", "h0", "c0") and call.mode != "inference"
            lines.append(f"{name} = {made}{'.requires_grad_()' * is_leaf}")
        packs = "lengths" in names and self._interface.packs
        controls = {n: Source(n) for n in ("lengths", "resets")[packs:] if n in names}
        x, tools = Source("x"), Source("torch.nn.utils.rnn")
        if packs:
            lengths = Source("lengths").tolist()
            x = tools.pack_padded_sequence(x, lengths, call.batch_first, enforce_sorted=False)
        lines += [f"torch.manual_seed({call.dropout_seed})"] * call.drops
        lines.append(f"{rnn}.train({call.mode == 'training'})")
        forward = rnn(x, *_state(call), **controls)
        self._again = f"{forward}[0].data.cpu()"
        lines += ["with torch.no_grad():"] * (call.mode == "inference")
        lines.append(f"{'    ' * (call.mode == 'inference')}{_outputs(call)} = {forward}")
        if packs:
            padded = tools.pad_packed_sequence(
                Source("y"), call.batch_first, total_length=call.steps
            )
            lines.append(f"y, _ = {padded}")
        outputs = [Source(name.removeprefix("grad_")) for name in call.gradients]
        backward = Source("torch.autograd.backward")(outputs, list(map(Source, call.gradients)))
        return lines, [f"{rnn}.zero_grad()", str(backward)] if call.gradients else []

    def _gates(self, call: Gates) -> list[str]:
        recipes, mr = arguments.gate_inputs(call), Source("mr")
        given = Source("preactivation"), Source("c_prev")
        gradients = {name: Source(name) for name in call.gradients}
        return [
            *(line for name, recipe in recipes.items() for line in _array(name, recipe)),
            *self._contained(call, list(recipes)),
            f"h, c = {mr.lstm_gates(*given, **self._placement)}",
            "grad_preactivation, grad_c_prev = "
            f"{mr.lstm_gates_backward(*given, **gradients, **self._placement)}",
        ]

    def _step(self, number: int, step: Step) -> str:
        mr, options = Source("mr"), step.options
        operation, inputs = operations.OPERATIONS[step.op], [Source(f"t{n}") for n in step.inputs]
        if step.op == "array":
            is_short = math.prod(options["shape"]) <= _LONGEST_LITERAL
            data = (arrays.contents if is_short else Source("contents"))(**options)
            return f"t{number} = {mr.asarray(data, **self._placement)}"
        if step.op == "full":
            made = mr.full(
                options["shape"], options["value"], dtype=options["dtype"], **self._placement
            )
            return f"t{number} = {made}"
        result = operation.call(mr, *inputs, **options)
        if operation.effect == "write":
            return str(inputs[0] if result is None else result)
        return f"t{number} = {result}"

    def _add_assertion(
        self, problem: Problem, call: Call, now: list[str], later: list[str]
    ) -> None:
        name, uses_torch = problem.output, self._interface.uses_torch
        if problem.likely == MISSING_CHECK:
            number = int(name.removeprefix("t"))
            attempt = [f"    {now[number]}", "    np.asarray(t0)  # the error may wait for a read"]
            failure = f"    raise AssertionError('{problem.claim} was not raised')"
            now[number:] = ["try:", *attempt, failure, f"except {problem.claim}:", "    pass"]
            return
        lines = later if later and name not in ("y", "h", "c") else now
        raw = name.removeprefix("input ")
        if isinstance(call, Recurrent) and name.startswith("grad_"):
            of = name.removeprefix("grad_")
            if of in ("x", "h0", "c0"):
                raw = f"{of}.grad" if uses_torch else f"g.{of}"
            else:
                raw = f"parameters[{of!r}].grad" if uses_torch else f"g.weights.get({of!r})"
        if problem.likely == ONE_MASK:
            lines.append(f"again = lambda: {self._again}")
        if "{got}" in problem.claim:
            lines.append(
                f"got = {raw}.detach().cpu().numpy()" if uses_torch else f"got = np.asarray({raw})"
            )
        lines.append(f"assert {problem.claim.format(raw=raw, got='got')}")


def _state(call: Recurrent) -> list[Source]:
    return [Source("(h0, c0)" if call.kind == "lstm" else "h0")] if call.state else []


def _outputs(call: Recurrent) -> str:
    return "y, (h, c)" if call.kind == "lstm" else "y, h"


def _expression(recipe: Recipe) -> Source:
    made = Source("uniform")(*recipe[: 3 if recipe.dtype == "float32" else 4])
    return Source("disguise")(made, *recipe.view) if recipe.view else made


def _array(name: str, recipe: Recipe) -> list[str]:
    nans = [f"{name}[{spell_index(index)}] = np.nan" for index in recipe.nans]
    return [f"{name} = {_expression(recipe)}", *nans]
