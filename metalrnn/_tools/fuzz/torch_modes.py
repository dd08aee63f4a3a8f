"""Calls a recurrent module under one of torch's modes, through a tracer's graph, or another way.

Reproductions paste this file, so it uses nothing else of the fuzzer's.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from metalrnn._tools.fuzz.protocol import Refused


@contextlib.contextmanager
def entered(mode: str) -> Iterator[None]:
    """What both passes run in. A tracer has nothing to enter."""
    with contextlib.ExitStack() as stack:
        if mode == "dispatch mode":
            from torch.utils._python_dispatch import TorchDispatchMode  # torch's documented path

            class Dispatch(TorchDispatchMode):
                def __torch_dispatch__(
                    self, f: Any, _: Any, args: Any = (), kwargs: Any = None
                ) -> Any:
                    return f(*args, **kwargs or {})

            stack.enter_context(Dispatch())  # type: ignore[no-untyped-call]
        elif mode == "function mode":

            class Function(torch.overrides.TorchFunctionMode):
                def __torch_function__(
                    self, f: Any, _: Any, args: Any = (), kwargs: Any = None
                ) -> Any:
                    return f(*args, **kwargs or {})

            stack.enter_context(Function())
        elif mode == "saved-tensor hooks":
            # In this debug mode torch.empty is full of NaN, so memory left unwritten shows.
            stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
            torch.set_deterministic_debug_mode("warn")
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(scaled_down, scaled_up))
        yield


def scaled_down(tensor: torch.Tensor) -> Any:
    """As a quantiser does, by the largest value. The scale is a power of two, so no bit is lost."""
    if not tensor.is_floating_point() or not tensor.numel():
        return tensor.detach(), None
    scale = tensor.detach().abs().max().clamp(min=1).log2().ceil().exp2()
    return tensor.detach() / scale, scale


def scaled_up(packed: Any) -> Any:
    tensor, scale = packed
    return tensor if scale is None else tensor * scale


def prepared(rnn: Any, mode: str, warm: bool, x: Any, state: Any, **controls: Any) -> Any:
    """A function to call in place of `rnn`. Warming and tracing use other values than these."""
    parts = [] if state is None else list(state) if isinstance(state, tuple) else [state]
    is_packed = isinstance(x, PackedSequence)
    example = [other_values(tensor) for tensor in (x.data if is_packed else x, *parts)]
    if is_packed:
        order = x.sorted_indices.flip(0)
        sizes = other_batch_sizes(x.batch_sizes, same_count=mode != "jit.trace")
        example[1:1] = [sizes, order, order.argsort()]
    example += [~v if v.dtype == torch.bool else v.flip(0) // 2 for v in controls.values()]

    forward = installed(rnn) if mode == "install" else rnn

    def flat(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        first = 4 if is_packed else 1
        last = first + len(parts)
        initial = tensors[first:last] if len(parts) > 1 else tensors[first] if parts else None
        given = PackedSequence(*tensors[:4]) if is_packed else tensors[0]
        y, final = forward(given, initial, **dict(zip(controls, tensors[last:], strict=True)))
        return y.data if is_packed else y, *(final if isinstance(final, tuple) else [final])

    for _ in range(2 if warm else 0):
        flat(*example)
    graph = traced(mode, flat, example, list(rnn.parameters()))

    def call(x: Any, state: Any = None, **controls: Any) -> Any:
        parts = [] if state is None else state if isinstance(state, tuple) else [state]
        y, *final = graph(*(x if is_packed else [x]), *parts, *controls.values())
        y = PackedSequence(y, *x[1:]) if is_packed else y
        return y, tuple(final) if len(final) > 1 else final[0]

    return call


def installed(rnn: Any) -> Callable[..., Any]:
    """The `forward` of torch's own class, on the module's weights, under `install`."""
    from metalrnn.torch import install

    theirs = next(c for c in (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN) if isinstance(rnn, c))

    def forward(x: Any, state: Any) -> Any:
        with install(getattr(rnn, "backend", None)), warnings.catch_warnings():
            warnings.filterwarnings("error", "metalrnn.torch.install")  # torch's kernel ran
            return theirs.forward(rnn, x, state)

    return forward


def indirect_gradients(mode: str, flat: Any, weights: list[Any]) -> Callable[..., Any]:
    """`flat`, with the same gradients found as a batch of one, or through higher derivatives."""
    grad = torch.autograd.grad

    class Indirect(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *tensors: torch.Tensor) -> Any:
            given = [t.detach().requires_grad_(t.requires_grad) for t in tensors[: -len(weights)]]
            with torch.enable_grad():
                context.results = flat(*given)
            context.leaves = [t for t in (*given, *weights) if t.requires_grad]
            return tuple(result.detach() for result in context.results)

        @staticmethod
        def backward(context: Any, *grads: torch.Tensor) -> Any:
            results, leaves = context.results, context.leaves
            if mode == "batched gradients":
                batch = grad(results, leaves, [g[None] for g in grads], is_grads_batched=True)
                found = (gradient[0] for gradient in batch)
            else:
                # J^T v is linear in v, so differentiating it transposes J. Twice gives J^T again.
                with torch.enable_grad():
                    v = [torch.zeros_like(result, requires_grad=True) for result in results]
                    u = [torch.zeros_like(leaf, requires_grad=True) for leaf in leaves]
                    j_u = grad(grad(results, leaves, v, create_graph=True), v, u, create_graph=True)
                found = (gradient for gradient in grad(j_u, u, grads))
            return tuple(next(found) if need else None for need in context.needs_input_grad)

    apply: Callable[..., Any] = Indirect.apply
    return lambda *ts: apply(*ts, *weights) if torch.is_grad_enabled() else flat(*ts)


def traced(mode: str, flat: Any, example: list[Any], weights: list[Any]) -> Callable[..., Any]:
    """The graph of `flat`, or what else stands for it in this mode."""
    if mode in ("batched gradients", "higher derivatives"):
        return indirect_gradients(mode, flat, weights)
    if mode == "jit.trace":
        if not hasattr(torch.jit, "trace"):  # from torch 2.16 on
            raise Refused(mode)

        class Holder(torch.nn.Module):
            def forward(self, *tensors: torch.Tensor) -> Any:
                return flat(*tensors)

        holder = Holder()
        holder.weights = torch.nn.ParameterList(weights)  # or the tracer takes them for constants
        graph: Callable[..., Any] = torch.jit.trace(holder, tuple(example), check_trace=False)
        return graph
    if mode.startswith("make_fx"):
        from torch.fx.experimental.proxy_tensor import make_fx

        module = make_fx(lambda xs: flat(*xs), pre_dispatch="pre_dispatch" in mode)(example)
        return lambda *tensors: module(list(tensors))
    return lambda *tensors: flat(*tensors)


def other_values(tensor: torch.Tensor) -> torch.Tensor:
    return (0.25 - tensor.detach() / 2).requires_grad_(tensor.requires_grad)


def other_batch_sizes(sizes: torch.Tensor, same_count: bool) -> torch.Tensor:
    """As many sequences and steps in all, spread more evenly. `make_fx` fixes every shape."""
    rows, rest = int(sizes[0]), int(sizes[1:].sum())
    if same_count:
        count = len(sizes) - 1
        return torch.tensor([rows] + [rest // count + (t < rest % count) for t in range(count)])
    return torch.tensor([rows] * (1 + rest // rows) + [rest % rows] * (rest % rows > 0))
