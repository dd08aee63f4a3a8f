"""Runs a cell once, and records each operator that it calls.

What could make the record untrue of other data is refused before it runs.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge
from torch.overrides import TorchFunctionMode

from metalrnn.backend.traced.graph import check_limit
from metalrnn.torch import _internals
from metalrnn.torch._scan import decompositions, refusals
from metalrnn.torch._scan.memory import Memory
from metalrnn.torch._scan.products import split_at_joins
from metalrnn.torch._scan.refusals import Line, refusal, users_line
from metalrnn.torch._scan.values import (
    Backward,
    Call,
    Level,
    Value,
    constant,
    detached,
    leaves,
    replaced,
)

MAX_CALLS = 2000

# They take no more than a shape and a type from their first argument.
_LIKE = {"empty_like", "zeros_like", "ones_like", "full_like"}
_LIKE |= {"new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"}
# Methods of `Tensor` that call no operator, and why each is refused.
_UNSEEN = dict.fromkeys(["tolist", "numpy", "__array__", "__dlpack__"], refusals.READS_DATA)
_UNSEEN |= dict.fromkeys(["register_hook", "retain_grad"], refusals.HOOK)


class _Methods(TorchFunctionMode):
    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _UNSEEN:
            raise refusal(name, _UNSEEN[name])
        func = decompositions.cosine_similarity if func is torch.cosine_similarity else func
        return func(*args, **kwargs or {})


class Recorder:
    def __init__(self) -> None:
        self._memory, self._calls = Memory(), 0
        self._operators = _internals.dispatch_mode(self._on_operator)
        # Custom functions, by their nodes in autograd's graph: each one's call, and its outputs.
        self._functions: dict[Any, tuple[Call, list[GradientEdge], torch.device]] = {}
        self._is_in_backward = False

    def add_input(self, tensor: Tensor, level: Level, is_writable: bool = False) -> Value:
        flows = tensor.requires_grad and torch.is_grad_enabled()
        value = Value(tuple(tensor.shape), tensor.dtype, level, flows)
        self._memory.bind(tensor, value, is_input=not is_writable)
        return value

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with _Methods(), self._operators:
            yield

    def value(self, tensor: Tensor, name: str, line: Line) -> Value:
        """`name` and `line` are those of the operation that uses the tensor."""
        node = tensor.grad_fn
        is_new = isinstance(node, BackwardCFunction) and node not in self._functions
        if is_new and not self._is_in_backward:
            self._add_function(node, line)
        value = self._memory.read(tensor, name, line)
        # A backward may use its function's own outputs. It is given what the forward computed.
        while self._is_in_backward and (call := value.call) and call.name in ("custom", "detach"):
            value = call.inputs[call.outputs.index(value)]
        return value

    def origin(self, tensor: Tensor) -> Line | None:
        """Where the cell made a tensor, if it did."""
        if not any(tensor is known for known in self._memory.tensors()):
            return None
        call = self._memory.read(tensor, "", users_line()).call
        return call.line if call else None

    def _on_operator(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, line = op.overloadpacket.__name__, users_line()
        tensors = [*leaves([args, [*kwargs.values()]], Tensor)]
        with self._operators:  # autograd splits such operators up, but only where it is running
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        _check_operator(op, name, args, line)
        if name == "detach" and not self._memory.knows(args[0]):
            return op(*args)  # autograd is saving it for an operator, which will be refused by name
        if name in _LIKE or name == "lift_fresh" or not tensors:
            result = op(*args, **kwargs)
            for tensor in leaves(result, Tensor):
                values = torch.zeros_like(tensor) if "empty" in name else tensor.clone()
                self._memory.bind(tensor, constant(values))
            return result
        if name.endswith("_") and torch.Tag.inplace_view not in op.tags:
            return self._change_in_place(op, name, args, kwargs, line)
        if _internals.is_mutating(op) and not name.endswith("_"):
            raise refusal(name, refusals.CHANGES_UNSEEN, line)

        self._calls += 1
        check_limit("operations", self._calls, MAX_CALLS)
        call = self._call(op, name, args, kwargs, line)
        stand_ins = self._decomposed(call, args, kwargs)
        result = op(*args, **kwargs)
        for index, tensor in enumerate(leaves(result, Tensor)):
            value = call.add_output(tensor.shape, tensor.dtype)
            value = stand_ins[index] if index < len(stand_ins) else value
            self._memory.bind(tensor, value if torch.is_grad_enabled() else detached(value, line))
        return result

    def _call(self, op: Any, name: str, args: Any, kwargs: dict[str, Any], line: Line) -> Call:
        def value(tensor: Tensor) -> Value:
            return self.value(tensor, name, line)

        if name.endswith("_"):  # it changes only a shape, as `squeeze_` does
            name = name[:-1]
            op = getattr(torch.ops.aten, name)
        elif name in ("view", "_unsafe_view"):  # the same values may have other strides next time
            if isinstance(args[1], torch.dtype):
                raise refusal("a view as another type", refusals.UNKNOWN, line)
            op = torch.reshape
        keywords = {key: replaced(item, Tensor, value) for key, item in kwargs.items()}
        return Call(name, op, replaced(args, Tensor, value), keywords, line)

    def _decomposed(self, call: Call, args: Any, kwargs: dict[str, Any]) -> list[Value]:
        """The values that take the place of a call's first outputs, if it has a better form."""
        if split := split_at_joins(call):
            return [split]
        is_in_loop = any(value.level is Level.STATE for value in call.inputs)
        simpler = decompositions.IN_THE_LOOP.get(call.name) if is_in_loop else None
        if simpler is None:
            return []
        return self._values_from(simpler, args, kwargs, call.name, call.line)

    def _values_from(
        self, function: Callable[..., Any], args: Any, kwargs: Any, name: str, line: Line
    ) -> list[Value]:
        with self._operators:
            result = function(*args, **kwargs)
        return [self._memory.read(tensor, name, line) for tensor in leaves(result, Tensor)]

    def _change_in_place(self, op: Any, name: str, args: Any, kwargs: Any, line: Line) -> Any:
        target = args[0]
        if not (isinstance(target, Tensor) and hasattr(torch.ops.aten, name[:-1])):
            raise refusal(name, refusals.CHANGES_UNSEEN, line)
        self.value(target, name, line)
        self._memory.check_writable(target, name, line)

        def anew(*args: Any, **kwargs: Any) -> Tensor:
            simpler = decompositions.ANYWHERE.get(name[:-1])
            result = simpler(*args, **kwargs) if simpler else NotImplemented
            if result is NotImplemented:
                result = getattr(torch.ops.aten, name[:-1])(*args, **kwargs)
            return result.to(target.dtype)  # type: ignore[no-any-return]

        (value,) = self._values_from(anew, args, kwargs, name, line)
        self._memory.write(
            target, value if torch.is_grad_enabled() else detached(value, line), line
        )
        return op(*args, **kwargs)

    def _add_function(self, node: Any, line: Line) -> None:
        """A custom function's forward has been recorded like any code that runs without gradients.

        Only autograd's graph shows that it was one, and which tensors went in and came out.
        """
        name, known = node.name(), [t for t in self._memory.tensors() if t.requires_grad]
        outputs = list({t.output_nr: t for t in known if t.grad_fn is node}.values())
        inputs = []
        for source, number in node.next_functions:
            if source is not None:
                found = [t for t in known if t.grad_fn is source and t.output_nr == number]
                found += [source.variable] if hasattr(source, "variable") else []
                if not found:
                    raise refusal(name, refusals.FOREIGN, line)
                inputs.append(found[0])
        results = [self._memory.read(tensor, name, line) for tensor in outputs]
        args = results, [self.value(tensor, name, line) for tensor in inputs]
        call = Call("custom", Backward(), args, {}, line)
        edges = [GradientEdge(node, tensor.output_nr) for tensor in outputs]
        self._functions[node] = call, edges, outputs[0].device
        for tensor in outputs:
            self._memory.bind(tensor, call.add_output(tensor.shape, tensor.dtype))

    def record_backwards(self) -> None:
        """Let autograd run the backward of each custom function, on stand-ins for gradients."""
        self._is_in_backward = True
        for node, (call, outputs, home) in self._functions.items():
            grads = [torch.ones(v.shape, dtype=v.dtype, device=home) for v in call.outputs]
            level = call.outputs[0].level
            call.op.incoming = [self.add_input(grad, level, is_writable=True) for grad in grads]
            found: list[Tensor | None] = []

            def stop(gradients: Any, _: Any, found: list[Any] = found) -> None:
                found += gradients
                raise _Finished

            inputs = [GradientEdge(*edge) for edge in node.next_functions if edge[0] is not None]
            with node.register_hook(stop), self.recording(), contextlib.suppress(_Finished):
                torch.autograd.grad(outputs, inputs, grads, retain_graph=True, allow_unused=True)
            call.op.gradients = [
                None if gradient is None else self.value(gradient, node.name(), call.line)
                for gradient, (source, _) in zip(found, node.next_functions, strict=False)
                if source is not None
            ]


class _Finished(Exception):
    """Keeps autograd from going past a custom function, to the hooks of a parameter."""


def _check_operator(op: Any, name: str, args: Sequence[Any], line: Line) -> None:
    tags = op.tags
    if torch.Tag.nondeterministic_seeded in tags:
        raise refusal(name, refusals.IS_RANDOM, line)
    if name == "index":  # its shape depends on data only if an index is a mask
        reads_data = any(index.dtype is torch.bool for index in leaves(args[1], Tensor))
    else:
        reads_data = (
            torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags
        )
    if reads_data:
        what = "item(), bool() or float() of a tensor" if name == "_local_scalar_dense" else name
        raise refusal(what, refusals.READS_DATA, line)
    if "batch_norm" in name and any(arg is True for arg in args):
        raise refusal("batch_norm in training", refusals.MIXES_ROWS, line)
    if name == "as_strided":
        raise refusal(name, "its result depends on strides. Use slices, view and permute", line)
