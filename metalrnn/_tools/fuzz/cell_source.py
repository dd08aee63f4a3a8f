"""A `RandomCell` as Python source. The checker runs that text, and a finding's script shows it.

The text is made of the templates here, and of numbers. No text from a case file gets into it.
"""

from typing import NamedTuple

from metalrnn._tools.fuzz.case import RandomCell, Statement

MAX_WIDTH = 1200


def _same(*templates: str) -> dict[str, str]:
    return {template.partition("(")[0].split(".")[-1]: template for template in templates}


# In a template a, b and c are values of the width w, and n and k are the step's `size` and `start`.
# W, Q, V, S and P are new parameters, of the shapes (n, w), (w, w), (w,), (n,) and ().
# U and D lead up to a layer that is too wide for one band of a GPU's product, and down again.
# Each formula is finite wherever its arguments are.
_KEEPING_THE_WIDTH = {
    **_same(*(f"torch.{name}({{a}})" for name in ("tanh", "sigmoid", "relu", "abs", "neg"))),
    **_same(*(f"torch.{name}({{a}})" for name in ("sin", "cos", "atan", "erf", "square"))),
    **_same("torch.sign({a})", "torch.floor({a} * 3)", "torch.round({a} * 3)", "F.softsign({a})"),
    **_same(*(f"F.{name}({{a}})" for name in ("softplus", "logsigmoid", "elu", "selu"))),
    **_same(*(f"F.{name}({{a}})" for name in ("silu", "gelu", "mish", "hardswish"))),
    **_same("torch.maximum({a}, {b})", "torch.minimum({a}, {b})"),
    **_same("F.leaky_relu({a}, 0.2)", "F.hardtanh({a}, -0.5, 0.25)", "F.softshrink({a}, 0.25)"),
    **_same(*(f"torch.{name}({{a}}, {{b}})" for name in ("add", "sub", "mul"))),
    **_same("torch.logaddexp({a}, {b})", "torch.addcmul({a}, {b}, {c}, value=0.5)"),
    **_same("torch.clamp({a}, -0.25, 0.5)", "torch.lerp({a}, {b}, {c}.sigmoid())"),
    # Torch's gradient of it has a float32 sixth, even in float64.
    "hardsigmoid": "F.hardsigmoid({a} * 4).detach() * {a}",
    "exp": "torch.exp(-{a}.abs())",
    "expm1": "torch.expm1({a}.clamp(max=2))",
    "log": "torch.log({a} * {a} + 0.125)",
    "log1p": "torch.log1p({a}.abs())",
    "sqrt": "torch.sqrt({a} * {a} + 0.25)",
    "rsqrt": "torch.rsqrt({a}.abs() + 0.5)",
    "pow": "({a}.abs() + 0.5) ** {b}.tanh()",
    "asin": "torch.asin({a}.tanh() * 0.75)",
    "acos": "torch.acos({a}.tanh() * 0.75)",
    "asinh": "torch.asinh({a})",
    "acosh": "torch.acosh({a}.abs() + 1.25)",
    "maxout": "torch.stack([{a}, {b}, {c}], 1).amax(1)",
    "cube": "{a}.clamp(-2, 2) ** 3",
    "div": "{a} / ({b}.abs() + 0.5)",
    "number": "1.5 - 0.75 * {a}",
    "where": "torch.where({a} > 0.125, {b}, {c})",
    "logic": "{c} * (({a} >= 0.25) & ~({b} < -0.25) | ({a} < -0.5))",
    "detach": "{a}.detach() * {b}",
    "spike": "Spike.apply({a}, {P})",
    "straight through": "{a} * Rounded.apply({V})",
    "in place": "({a} * 2).add_({b}).sigmoid_()",
    "assign": "assigned({a}, {b}, {k})",
    "gain": "{a} * {V}",
    "shift": "{a} + {V}",
    "learnt number": "{a} * {P}",
    "by a row's number": "{a} * {b}[:, -1:]",
    "centre": "{a} - {a}.mean(1, keepdim=True)",
    "layer norm": "F.layer_norm({a}, [{w}], {V}, {V}, 0.01)",
    "rms norm": "F.rms_norm({a}, [{w}], {V}, 0.01)",
    "normalize": "F.normalize({a}, dim=1, eps=0.5)",
    "softmax": "{a}.softmax(1)",
    "log softmax": "{a}.log_softmax(-1)",
    "cumsum": "{a}.cumsum(1) / {w}",
    "flip": "{a}.flip(1)",
    "roll": "{a}.roll({k}, 1)",
    "group norm": (
        "F.group_norm(torch.cat([{a}, {b}, {c}, {a}], 1), 2, eps=0.01).narrow(1, {k} + {w}, {w})"
    ),
    "two heads": "(torch.stack([{a}, {b}], 1) @ {Q}).sum(1)",
    "wide layer": "F.linear(F.linear({a}, {U}).tanh(), {D})",
    "three products": "{a} @ {Q} + {a}.sin() @ {Q} - {a}.abs() @ {Q}",
}
_TO_SIZE = {
    "linear": "F.linear({a}, {W}, {S})",
    "product": "{a} @ {W}.T",
    "product on the right": "({W} @ {a}.T).T",
    "computed weights": "F.linear({a}, {W} * {V}.sigmoid())",
    "product of a join": "F.linear(torch.cat([{a}, {b}], 1), torch.cat([{W}, {W}], 1), {S})",
}
_TO_ONE = {
    "sum": "{a}.sum(1, keepdim=True) / {w}",
    "amax": "{a}.amax(1, keepdim=True)",
    "max": "{a}.max(1, keepdim=True).values",
    "var": "{a}.var(1, keepdim=True, correction=0)",
    "logsumexp": "{a}.logsumexp(1, keepdim=True)",
    "dot": "({a} @ {V}).unsqueeze(1) / {w}",
}
OPERATIONS = _KEEPING_THE_WIDTH | _TO_SIZE | _TO_ONE
OPERATIONS |= {"slice": "{a}[:, {k} : {k} + {n}]", "join": "torch.cat([{a}, {other}], 1)"}
PRODUCTS = (*_TO_SIZE, "cumsum", "flip", "two heads", "dot", "wide layer", "three products")

OUTPUTS = {
    "": "None",
    "state": "lambda state: state",
    "spike": "lambda state: Spike.apply(state[-1], state[0].new_ones(()))",
    "readout": "lambda state: (state[0].tanh() * 2, state[-1].sum(1, keepdim=True))",
}

_HELPERS = {
    "Spike": """
class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v, threshold):
        ctx.save_for_backward(v - threshold)
        return (v > threshold).to(v.dtype)

    @staticmethod
    def backward(ctx, grad):
        grad = grad / (1 + ctx.saved_tensors[0].abs()) ** 2
        return grad, -grad.sum()
""",
    "Rounded": """
class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, w):
        return (w * 4).round() / 4

    @staticmethod
    def backward(ctx, grad):
        return grad * 0.5
""",
    "assigned": """
def assigned(a, b, k):
    out = a.clone()
    tail = out[:, k:]
    out[:, : k + 1] = b[:, : k + 1]
    tail.mul_(0.5)
    return out
""",
}


class Source(NamedTuple):
    """Its parts, in order. They need `dtype`, `home`, `backend`, torch, F, mt and `uniform`."""

    setup: str
    forward: str
    results: str  # gives `results`: tensors by name


def source(call: RandomCell, rounding: str = "{}") -> Source:
    """`rounding` is a template that each step's result is put into."""
    cell = _Cell(call)
    for step in call.body:
        cell.add(step, rounding)
    last = len(cell.widths) - 1
    numbers = [*call.new_state, *[last] * len(call.state)]
    new = [cell.fitted(n, width) for n, width in zip(numbers, call.state, strict=False)]
    lines = [
        "",
        "class Cell(torch.nn.Module):",
        "    def __init__(self):",
        "        super().__init__()",
    ]
    lines += [f"        {line}" for line in cell.parameters]
    lines += ["", "    def forward(self, x, state, *constants):"]
    inputs = ", ".join(f"v{number}" for number in range(cell.inputs))
    lines += [f"        {line}" for line in (f"{inputs} = *x, *state, *constants", *cell.lines)]
    lines += [f"        return ({', '.join(f'{part}.clamp(-4, 4)' for part in new)},)", ""]
    text = "\n".join([_DRAW.format(seed=call.seed), *lines, *_arguments(call)])
    text = "".join(helper for name, helper in _HELPERS.items() if name in text) + text
    options = f"output=output, batch_first={call.batch_first}, reverse={call.reverse}"
    forward = [
        f"torch.set_grad_enabled({call.training})",
        f"layer = mt.Scan(cell, {options}, backend=backend)",
        "y, final = layer(x, state, *constants, lengths=lengths, resets=resets)",
    ]
    results = _RESULTS + (_GRADIENTS if call.training else "")
    return Source(text, "\n".join(forward), results)


_DRAW = """
drawn = {{}}

def draw(name, shape, scale=1.0):
    values = torch.tensor(uniform(f"{seed}/{{name}}", shape, scale), dtype=dtype, device=home)
    return drawn.setdefault(name, torch.nn.Parameter(values))"""
_RESULTS = """results = {f"y{n}": part for n, part in enumerate(y if type(y) is tuple else [y])}
results |= {f"final{n}": part for n, part in enumerate(final)}"""
_GRADIENTS = """
inputs = dict(drawn)
loss = sum((part * draw(f"grad_{name}", part.shape)).sum() for name, part in results.items())
found = torch.autograd.grad(loss, [*inputs.values()], allow_unused=True, materialize_grads=True)
results |= {f"grad_{name}": gradient for name, gradient in zip(inputs, found)}"""


def _arguments(call: RandomCell) -> list[str]:
    T, B = call.steps, call.batch

    def tensors(name: str, shape: tuple[int, ...], widths: tuple[int, ...]) -> str:
        each = "".join(f"draw('{name}{n}', {(*shape, w)}), " for n, w in enumerate(widths))
        return f"{name} = ({each.rstrip()})"

    lines = ["cell = Cell()", f"output = {OUTPUTS[call.output]}", tensors("x", (T, B), call.x)]
    lines += [tensors("state", (B,), call.state), tensors("constants", (B,), call.constants)]
    lines += [f"lengths = {call.lengths and list(call.lengths)}", "resets = None"]
    if call.lengths is not None:
        padding = f"torch.arange({T})[:, None, None] >= torch.tensor(lengths)[:, None]"
        lines.append(f"x = tuple(part.masked_fill(({padding}).to(home), torch.nan) for part in x)")
    if call.resets is not None:
        lines[lines.index("resets = None")] = f"resets = torch.zeros({T}, {B}, dtype=torch.bool)"
        lines += [f"resets[{t}, {b}] = True" for t, b in call.resets]
    if call.batch_first:
        lines.append("x = tuple(part.transpose(0, 1) for part in x)")
        lines += [] if call.resets is None else ["resets = resets.T"]
    return lines


class _Cell:
    def __init__(self, call: RandomCell) -> None:
        self.widths = [*call.x, *call.state, *call.constants]
        self.inputs = len(self.widths)
        self.parameters: list[str] = []
        self.lines: list[str] = []

    def fitted(self, number: int, width: int) -> str:
        """A value, cut or repeated to a width."""
        number %= len(self.widths)
        own, name = self.widths[number], f"v{number}"
        if own == 1 < width:
            return f"{name}.expand(-1, {width})"
        repeated = name if own >= width else f"{name}.repeat(1, {-(-width // own)})"
        return repeated if width % own == 0 else f"{repeated}[:, :{width}]"

    def add(self, step: Statement, rounding: str) -> None:
        a, b, c = (number % len(self.widths) for number in (*step.inputs, -1, -1, -1)[:3])
        op, w = step.op, self.widths[a]
        if op == "join" and w + self.widths[b] > MAX_WIDTH:
            op = "add"
        n, k = step.options.get("size", 1), step.options.get("start", 0) % w
        text = OPERATIONS[op]
        shapes = {"W": (n, w), "Q": (w, w), "V": (w,), "S": (n,), "P": ()}
        shapes |= {"U": (1024 + w, w), "D": (w, 1024 + w)}
        for letter, shape in shapes.items():
            while f"{{{letter}}}" in text:
                name = f"{letter}{len(self.parameters)}"
                scale = round(shape[1] ** -0.5, 3) if len(shape) == 2 else 1.0
                self.parameters.append(f"self.{name} = draw('{name}', {shape}, {scale})")
                text = text.replace(f"{{{letter}}}", f"self.{name}", 1)
        values = {"a": f"v{a}", "b": self.fitted(b, w), "c": self.fitted(c, w), "other": f"v{b}"}
        result = rounding.format(text.format(**values, w=w, n=n, k=k))
        self.lines.append(f"v{len(self.widths)} = {result}")
        other = {"slice": min(n, w - k), "join": w + self.widths[b]}
        self.widths.append(n if op in _TO_SIZE else 1 if op in _TO_ONE else other.get(op, w))
