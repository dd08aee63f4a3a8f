"""Compares a `Scan` with its cell's own Python loop in float64."""

import copy

import torch
from torch import nn

import metalrnn.torch as mt
from metalrnn._tools.fuzz.plain_loop import plain_loop
from metalrnn.backend import accuracy
from metalrnn.torch._scan.values import leaves, replaced

T, B, I, H = 5, 3, 7, 12


def flat(nest):
    return list(leaves(nest, torch.Tensor))


def each(nest, function):
    return replaced(nest, torch.Tensor, function)


def home_of(device):
    return "cuda" if device == "cuda" else "cpu"


def assert_close(got, want, dtype=torch.float32):
    tolerance = accuracy.TOLERANCE[torch.empty(0, dtype=dtype).numpy().dtype]
    for index, (a, b) in enumerate(zip(flat(got), flat(want), strict=True)):
        error = accuracy.error(a.detach().cpu().double(), b.detach().cpu().double())
        assert error <= tolerance, f"tensor {index} is off by {error:.2g}"


def gradients(results, sources):
    generator = torch.Generator().manual_seed(1)
    results = [tensor for tensor in flat(results) if tensor.is_floating_point()]
    loss = sum((t * torch.randn(t.shape, generator=generator).to(t)).sum() for t in results)
    sources = [tensor for tensor in sources if tensor.requires_grad]
    return torch.autograd.grad(loss, sources, allow_unused=True, materialize_grads=True)


def compare(cell, x, state, *constants, device="cpu", dtype=torch.float32, output=None, **options):
    """Values and every gradient. Gives the layer."""
    reverse = options.pop("reverse", False)

    def prepared(home, kind):
        def moved(tensor):
            is_float = tensor.is_floating_point()
            return tensor.detach().to(home, kind if is_float else None).requires_grad_(is_float)

        own = copy.deepcopy(cell).to(home, kind) if isinstance(cell, nn.Module) else cell
        arguments = each((x, state, *constants), moved)
        parameters = own.parameters() if isinstance(own, nn.Module) else ()
        return own, arguments, [*flat(arguments), *parameters]

    own, arguments, sources = prepared("cpu", torch.float64)
    want = plain_loop(own, *arguments, output=output, reverse=reverse, **options)
    want = want, gradients(want, sources)
    own, arguments, sources = prepared(home_of(device), dtype)
    layer = mt.Scan(own, output=output, reverse=reverse, backend=device)
    with torch.autograd.set_multithreading_enabled(False):  # `preferring` holds for one thread
        got = layer(*arguments, **options)
        assert_close((got, gradients(got, sources)), want, dtype)
    return layer


def ragged(steps=T, rows=B):
    lengths = [(steps, 0, steps - 2, 1)[row % 4] for row in range(rows)]
    return {"lengths": lengths, "resets": torch.rand(steps, rows) < 0.3}
