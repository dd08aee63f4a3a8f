"""The lines of a reproduction that make each kind of call."""

import math
from typing import Any, NamedTuple

from metalrnn._tools.fuzz import arguments, arrays, operations
from metalrnn._tools.fuzz.arguments import ArraySpec
from metalrnn._tools.fuzz.case import Gates, Recurrent, Statement, TensorProgram
from metalrnn._tools.fuzz.check_recurrent import module_key
from metalrnn._tools.fuzz.spelling import Source, spell, spell_index

_LONGEST_LITERAL = 24  # elements; a larger array is spelled as the call that makes it
_MR = Source("mr")


class Lines(NamedTuple):
    forward: list[str]
    backward: list[str]
    unseeded: str = ""  # an expression for y from one more training call


def program_lines(call: TensorProgram, device: str | None) -> Lines:
    return Lines([_step(f"t{number}", step, device) for number, step in enumerate(call.steps)], [])


def gates_lines(call: Gates, device: str | None) -> Lines:
    specs = arguments.gate_inputs(call)
    given = Source("preactivation"), Source("c_prev")
    backward = _MR.lstm_gates_backward(*given, **_named(call.gradients), device=device)
    lines = [*_arrays(specs), *_contained(call, list(specs), device)]
    lines.append(f"h, c = {_MR.lstm_gates(*given, device=device)}")
    return Lines([*lines, f"grad_preactivation, grad_c_prev = {backward}"], [])


class ArrayWriter:
    """Writes the recurrent calls of one case, for modules with metalrnn's interface."""

    def __init__(self, factories: dict[str, str], device: str | None) -> None:
        self._factories, self._device = factories, device
        self._modules: dict[tuple[object, ...], str] = {}
        self._loaded: dict[str, dict[str, ArraySpec]] = {}

    def lines(self, call: Recurrent, suffix: str) -> Lines:
        """`suffix` keeps what a late backward pass needs apart from the next call's names."""
        lines = []
        if (key := module_key(call)) not in self._modules:
            self._modules[key] = f"rnn{len(self._modules) + 1}" if self._modules else "rnn"
            lines.append(f"{self._modules[key]} = {self._construct(call)}")
        rnn, weights = self._modules[key], arguments.weights(call)
        if self._loaded.get(rnn) != weights:
            self._loaded[rnn] = weights
            items = (f"    {name!r}: {_expression(spec)}," for name, spec in weights.items())
            lines += ["weights = {", *items, "}"]
            lines += [
                line for n, r in weights.items() for line in _replacements(f"weights[{n!r}]", r)
            ]
            lines += self._load(rnn)

        specs, controls = arguments.inputs(call), arguments.step_controls(call)
        lines += _arrays(specs)
        for name, data in controls.items():
            view = call.views.get(name)
            lines.append(f"{name} = {Source('as_view')(data, *view) if view else spell(data)}")
        passes = self._passes(call, Source(rnn), [*specs, *controls], suffix)
        return passes._replace(forward=lines + passes.forward)

    def gradient(self, of: str) -> str:
        return f"g.{of}" if of in ("x", "h0", "c0") else f"g.weights.get({of!r})"

    def in_numpy(self, result: str) -> str:
        return f"np.asarray({result})"

    def _construct(self, call: Recurrent) -> Source:
        types = {"dtype": call.dtype, "weight_dtype": call.weight_dtype}
        return self._module(call, **{k: v for k, v in types.items() if v not in ("float32", "")})

    def _module(self, call: Recurrent, **options: Any) -> Source:
        options = (
            call.changed_options() | options | ({"device": self._device} if self._device else {})
        )
        return Source(self._factories[call.kind])(call.input_size, call.hidden_size, **options)

    def _load(self, rnn: str) -> list[str]:
        return [f"{rnn}.load_state_dict(weights)"]

    def _passes(self, call: Recurrent, rnn: Source, names: list[str], suffix: str) -> Lines:
        lines = _contained(call, names, self._device)
        given = [Source("x"), *_state(call)]
        controls = _named([name for name in ("lengths", "resets") if name in names])
        if call.mode == "inference":
            return Lines([*lines, f"{_outputs(call)} = {rnn(*given, **controls)}"], [])
        options: dict[str, Any] = {"training": False} if call.mode == "eval" else {}
        options |= {"seed": call.dropout_seed} if call.drops else {}
        options |= {"recompute": True} if call.recompute and self._device else {}
        forward = rnn.forward(*given, **controls, **options)
        lines.append(f"{_outputs(call)}, tape{suffix} = {forward}")
        lines += [f"{name}{suffix} = {name}" for name in call.gradients if suffix]
        backward = rnn.backward(Source(f"tape{suffix}"), **_named(call.gradients, suffix))
        return Lines(lines, [f"g = {backward}"], f"{rnn.forward(*given, **controls)}[0]")


class TorchWriter(ArrayWriter):
    """The same for modules with torch's interface."""

    def __init__(self, factories: dict[str, str], device: str | None, packs: bool) -> None:
        super().__init__(factories, device)
        self._packs = packs
        self._recomputes: dict[str, bool] = {}  # by the module's name

    def gradient(self, of: str) -> str:
        return f"{of}.grad" if of in ("x", "h0", "c0") else f"parameters[{of!r}].grad"

    def in_numpy(self, result: str) -> str:
        return f"{result}.detach().cpu().double().numpy()"

    def _construct(self, call: Recurrent) -> Source:
        if call.weight_dtype:
            return self._module(call).to(Source(f"torch.{call.weight_dtype}"))
        return self._module(call).double() if call.dtype == "float64" else self._module(call)

    def _load(self, rnn: str) -> list[str]:
        return [
            "with torch.no_grad():",
            f"    for name, parameter in {rnn}.named_parameters():",
            "        parameter.copy_(torch.tensor(weights[name.split('.')[-1]].copy()))",
        ]

    def _passes(self, call: Recurrent, rnn: Source, names: list[str], suffix: str) -> Lines:
        is_inference = call.mode == "inference"
        lines = [f"device = next({rnn}.parameters()).device"]
        for name in names:
            made = f"tensor({name})" if name in call.views else f"torch.tensor({name}).to(device)"
            if call.weight_dtype and name not in ("lengths", "resets"):
                made += f".to(torch.{call.weight_dtype})"
            is_leaf = name in ("x", "h0", "c0") and not is_inference
            lines.append(f"{name} = {made}.requires_grad_()" if is_leaf else f"{name} = {made}")
        lines.append(f"{rnn}.train({call.mode == 'training'})")
        if call.recompute != self._recomputes.get(str(rnn), False):
            self._recomputes[str(rnn)] = call.recompute
            lines.append(f"{rnn}.recompute = {call.recompute}")

        x, tools = Source("x"), Source("torch.nn.utils.rnn")
        controls = _named([name for name in ("lengths", "resets") if name in names])
        packs = (self._packs or call.packed) and "lengths" in controls
        if packs:
            lengths = controls.pop("lengths").tolist()
            x = tools.pack_padded_sequence(x, lengths, call.batch_first, enforce_sorted=False)
        function, statements = rnn, []
        if call.torch_mode or call.warm:
            function, state = Source("function"), next(iter(_state(call)), None)
            made = str(Source("prepared")(rnn, call.torch_mode, call.warm, x, state, **controls))
            statements.append(f"function = {made}")
        if call.drops:
            statements.append(f"torch.manual_seed({call.dropout_seed})")
        forward = function(x, *_state(call), **controls)
        statements += _in_torch_mode(call, f"{_outputs(call)} = {forward}")
        lines += _inside("torch.no_grad()", statements) if is_inference else statements
        if packs:
            padded = tools.pad_packed_sequence(Source("y"), call.batch_first, 0.0, call.steps)
            lines.append(f"y, _ = {padded}")

        outputs = [Source(name.removeprefix("grad_")) for name in call.gradients]
        incoming = list(map(Source, call.gradients))
        backward = [
            f"{rnn}.zero_grad()",
            *_in_torch_mode(call, str(Source("torch.autograd.backward")(outputs, incoming))),
            f"parameters = {{n.split('.')[-1]: p for n, p in {rnn}.named_parameters()}}",
        ]
        return Lines(lines, backward if outputs else [], f"{forward}[0].data.cpu()")


def _in_torch_mode(call: Recurrent, statement: str) -> list[str]:
    return _inside(f"entered({call.torch_mode!r})", [statement]) if call.torch_mode else [statement]


def _inside(context: str, statements: list[str]) -> list[str]:
    return [f"with {context}:", *(f"    {statement}" for statement in statements)]


def _step(name: str, step: Statement, device: str | None) -> str:
    operation, options = operations.OPERATIONS[step.op], step.options
    inputs = [Source(f"t{number}") for number in step.inputs]
    if step.op == "array":
        is_short = math.prod(options["shape"]) <= _LONGEST_LITERAL
        result = _MR.asarray(
            (arrays.contents if is_short else Source("contents"))(**options), device
        )
    elif step.op == "full":
        result = _MR.full(options["shape"], options["value"], dtype=options["dtype"], device=device)
    else:
        result = operation.call(_MR, *inputs, **options)
    if operation.effect == "write":
        return str(inputs[0] if result is None else result)
    return f"{name} = {result}"


def _contained(call: Recurrent | Gates, names: list[str], device: str | None) -> list[str]:
    if call.container == "array" or device is None:
        return []
    lines = []
    if isinstance(call, Recurrent) and call.container != "tensor":
        size = call.batch if call.container == "bounded batch" else call.steps
        lines.append(f"rows = bounded_rows({size}, {device!r})")
    for name in names:
        axis = arguments.bounded_axis(call, name) if isinstance(call, Recurrent) else None
        if axis is not None:
            lines.append(f"{name} = bounded({name}, {axis}, rows)")
        else:
            carry = "as_tensor" if name in call.views else "mr.asarray"
            lines.append(f"{name} = {carry}({name}, {device!r})")
    return lines


def _named(names: list[str] | tuple[str, ...], suffix: str = "") -> dict[str, Source]:
    return {name: Source(name + suffix) for name in names}


def _state(call: Recurrent) -> list[Source]:
    return [_joined(call, call.cell.initial_states)] if call.state else []


def _outputs(call: Recurrent) -> str:
    return f"y, {_joined(call, call.cell.states)}"


def _joined(call: Recurrent, names: tuple[str, ...]) -> Source:
    return Source(repr(call.cell.joined(list(map(Source, names)))))


def _expression(spec: ArraySpec) -> Source:
    dtype = () if spec.dtype == "float32" else (spec.dtype,)
    made = Source("uniform")(spec.key, spec.shape, spec.scale, *dtype)
    return Source("as_view")(made, *spec.view) if spec.view else made


def _arrays(specs: dict[str, ArraySpec]) -> list[str]:
    lines = []
    for name, spec in specs.items():
        lines.append(f"{name} = {_expression(spec)}")
        lines += _replacements(name, spec)
    return lines


def _replacements(name: str, spec: ArraySpec) -> list[str]:
    return [
        f"{name}[{spell_index(index)}] = {'np.nan' if math.isnan(value) else repr(value)}"
        for index, value in spec.replaced
    ]
