"""A call as ONNX's standard operators, one a layer, for both of torch's exporters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import dropout
from torch.nn.utils.rnn import PackedSequence

from metalrnn._layers.conventions import CONVENTIONS
from metalrnn.backend.program import LENGTHS, RESETS, X
from metalrnn.torch import _cells, _equations
from metalrnn.torch._call import (
    Inputs,
    Options,
    check_shapes,
    has_c,
    initial_state,
    results_as_given,
    time_major,
    title,
    weights_by_layer,
)

_CONVENTIONS = {cell.name: conventions for cell, conventions in CONVENTIONS.items()}


def is_exporting() -> bool:
    is_traced = is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return bool(is_traced and torch.onnx.is_in_onnx_export())


def run(options: Options, inputs: Inputs) -> list[Tensor]:
    """Those of y, h and c that the module has, as far as the exporter needs them."""
    lengths, resets = inputs[LENGTHS], inputs[RESETS]
    _check(options, resets)
    if is_compiling():  # the older exporter would warn of each size that is compared
        check_shapes(options, inputs)
    x = time_major(options.axes, inputs[X])
    initial, count = initial_state(options, inputs), options.directions
    if lengths is not None:
        lengths = lengths.reshape(-1).to(x.device, torch.int32)

    finals = []
    for layer, directions in enumerate(weights_by_layer(options, inputs)):
        if layer and options.dropout:
            x = dropout(x, options.dropout)
        state = [part[layer * count : (layer + 1) * count] for part in initial]
        y, *final = _operator(options, x, *_weights(options, directions), lengths, *state)
        x = y.transpose(1, 2).flatten(2)  # from (T, D, B, H)
        finals.append(final)
    final = [torch.cat(parts) for parts in zip(*finals, strict=True)]
    if lengths is not None:  # ONNX Runtime gives a row of no steps a state of zeros
        has_steps = (lengths > 0).unsqueeze(-1)
        final = [torch.where(has_steps, *pair) for pair in zip(final, initial, strict=True)]
    return results_as_given(options, x, final)


def run_packed(
    options: Options, packed: PackedSequence, state: Inputs, weights: Inputs
) -> list[Tensor]:
    """Torch's own operator, which the older exporter merges with the packing around it."""
    _check(options, None)
    if is_compiling():
        raise NotImplementedError(
            "this ONNX exporter cannot take a PackedSequence: pass the padded input with lengths="
        )
    data, batch_sizes = packed[:2]
    parts = list(state[: 2 if has_c(options) else 1])
    if parts[0] is None:
        B: Any = batch_sizes[0]  # a tensor, so that the trace does not fix it
        shape = options.num_layers * options.directions, B, options.hidden_size
        parts = [data.new_zeros(shape)] * len(parts)
    operator = getattr(torch, _cells.BY_NAME[options.cell].aten)
    settings = options.bias, options.num_layers, options.dropout, options.dropout > 0
    hx = parts if has_c(options) else parts[0]
    return list(operator(data, batch_sizes, hx, weights, *settings, options.directions == 2))


def _check(options: Options, resets: Tensor | None) -> None:
    if options.proj_size:
        raise NotImplementedError(
            f"ONNX's {title(options)} has no projection: proj_size must be 0, "
            f"got {options.proj_size}"
        )
    if resets is not None:
        raise NotImplementedError(
            "ONNX's recurrent operators have no resets: export the call without resets=, "
            "and zero the state between calls"
        )


def _weights(options: Options, directions: Sequence[dict[str, Tensor]]) -> list[Tensor | None]:
    """ONNX's W (D, G*H, I), R (D, G*H, H) and B (D, 2*G*H). Exporters fold them into constants."""
    order, H = _gate_order(options), options.hidden_size

    def joined(*fields: str) -> Tensor:
        rows = [
            [weights[field][gate * H : (gate + 1) * H] for field in fields for gate in order]
            for weights in directions
        ]
        return torch.cat([torch.cat(own).unsqueeze(0) for own in rows])

    bias = joined("bias_ih", "bias_hh") if options.bias else None
    return [joined("weight_ih"), joined("weight_hh"), bias]


def _operator(options: Options, *tensors: Any) -> Sequence[Tensor]:
    """(X, W, R, B, sequence_lens, *initial state) give (Y, *final state)."""
    if not is_compiling():
        results: Sequence[Tensor] = _Traced.apply(options, *tensors)  # type: ignore[no-untyped-call]
        return results
    if not hasattr(getattr(torch.onnx, "ops", None), "symbolic_multi_out"):
        raise NotImplementedError(
            f"with dynamo=True, ONNX export needs torch.onnx.ops, which torch {torch.__version__} "
            "lacks: pass dynamo=False"
        )
    shapes = _result_shapes(options, tensors)
    return torch.onnx.ops.symbolic_multi_out(
        _CONVENTIONS[options.cell].onnx_operator,
        tensors,
        _attributes(options),
        dtypes=[tensors[0].dtype] * len(shapes),
        shapes=shapes,
    )


def _attributes(options: Options) -> dict[str, Any]:
    return {
        "hidden_size": int(options.hidden_size),
        "direction": "bidirectional" if options.directions == 2 else "forward",
        **_cell_attributes(options),
    }


def _result_shapes(options: Options, tensors: Inputs) -> list[tuple[int, ...]]:
    T, B, _ = tensors[0].shape
    state = options.directions, B, int(options.hidden_size)
    return [(T, *state), *[state] * (2 if has_c(options) else 1)]


class _Traced(torch.autograd.Function):
    """The operator for the older exporter, which runs `forward` and then writes `symbolic`."""

    @staticmethod
    def forward(ctx: Any, options: Options, *tensors: Any) -> tuple[Tensor, ...]:
        # That exporter follows the model's branches on real values, so these must be right.
        x, W, R, B, lengths, *state = tensors
        order = _gate_order(options)
        back = [order.index(gate) for gate in range(len(order))]
        fields = [W, R, *([] if B is None else B.chunk(2, 1))]
        weights = [
            field[direction].unflatten(0, (len(order), -1))[back].flatten(0, 1)
            for direction in range(options.directions)
            for field in fields
        ]
        layer = options._replace(num_layers=1, axes="TBF")
        h, c, *_ = *state, None
        y, *final = _equations.run(layer, (x, h, c, lengths, None, None, *weights))
        return y.unflatten(2, (options.directions, -1)).transpose(1, 2), *final

    @staticmethod
    def symbolic(graph: Any, options: Any, *values: Any) -> Any:
        options = Options(*options)
        inputs = [_absent(graph) if value is None else value for value in values]
        # This exporter wants each attribute's type as a suffix of its name.
        attributes = {
            f"{name}_{'i' if isinstance(value, int) else 's'}": value
            for name, value in _attributes(options).items()
        }
        operator, outputs = _CONVENTIONS[options.cell].onnx_operator, 3 if has_c(options) else 2
        return graph.op(operator, *inputs, outputs=outputs, **attributes)


def _absent(graph: Any) -> Any:
    """An optional input that is left out."""
    value = graph.op("prim::Constant")
    value.setType(torch.OptionalType.ofTensor())
    return value


def _gate_order(options: Options) -> list[int]:
    """For each gate in ONNX's order, its position in torch's."""
    conventions = _CONVENTIONS[options.cell]
    return [conventions.gates.index(gate) for gate in conventions.onnx_gates]


def _cell_attributes(options: Options) -> dict[str, Any]:
    """What makes the operator compute as torch does. A choice of activation is spelled out."""
    conventions = _CONVENTIONS[options.cell]
    found: dict[str, Any] = {name: n for name, n in conventions.onnx_attributes.items() if n}
    if conventions.options:
        found["activations"] = list(conventions.onnx_activations) * options.directions
    return found
