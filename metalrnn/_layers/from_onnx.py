"""Makes a layer of an ONNX model's LSTM, GRU or RNN node."""

import os
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from metalrnn import _checks
from metalrnn._layers.conventions import CONVENTIONS, Conventions
from metalrnn._layers.gru import GRU
from metalrnn._layers.lstm import LSTM
from metalrnn._layers.rnn import RNN
from metalrnn._layers.state_dicts import Arrays, as_layer
from metalrnn._layers.weights import widened
from metalrnn.backend.resources import locks

if TYPE_CHECKING:
    import onnx

    from metalrnn._layers.onnx_graph import Node

_CLASSES: dict[str, type[LSTM | GRU | RNN]] = {cls.__name__: cls for cls in (LSTM, GRU, RNN)}
_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
_DIRECTIONS = ("forward", "bidirectional")
# Sigmoid, Tanh and Relu take no alpha or beta. `output_sequence` only made an output optional.
_WITHOUT_EFFECT = ("activation_alpha", "activation_beta", "output_sequence")
_READ = ("activations", "direction", "hidden_size", "layout")


def from_onnx(
    model_or_path: "onnx.ModelProto | bytes | str | os.PathLike[str]",
    node: str | None = None,
    device: str = "auto",
    *,
    dtype: DTypeLike | None = None,
    weight_dtype: DTypeLike | None = None,
) -> LSTM | GRU | RNN:
    """A layer with the weights of one LSTM, GRU or RNN node. It takes and gives torch's shapes.

    A node that the layer would not compute in the same way is refused with a `ValueError`.

    Args:
        node: The node's name. It is needed if the model has several.
        dtype: By default "float64" for weights of that type, and otherwise "float32".
        weight_dtype: As in `LSTM`.
    """
    if node is not None and not isinstance(node, str):
        raise TypeError(f"node must be a node's name or None, got a {type(node).__name__}")
    try:
        with locks.importing:
            from metalrnn._layers import onnx_graph
    except ImportError as error:
        raise ImportError(f"from_onnx needs onnx ({error}): pip install 'metalrnn[onnx]'") from None
    found = _chosen(onnx_graph.nodes(onnx_graph.load(model_or_path), tuple(_CLASSES)), node)
    try:
        attributes = found.attributes()
        directions = 1 + _DIRECTIONS.index(_one_of(attributes, "direction", _DIRECTIONS))
        batch_first = bool(_one_of(attributes, "layout", (0, 1)))
        conventions = _conventions(found, attributes, directions)
        weights = _weights(found, conventions, directions, attributes.get("hidden_size"))
        arguments = _stored_arguments(found)
    except ValueError as error:
        raise ValueError(f"cannot use the ONNX node {found.name!r}: {error}") from None
    if arguments:
        warnings.warn(
            f"the ONNX node {found.name!r} has stored values for {' and '.join(arguments)}, which "
            "a layer does not keep: pass them to each call, as its state or lengths",
            stacklevel=2,
        )
    if dtype is None:
        dtype = weights["weight_ih_l0"].dtype
    options: dict[str, Any] = {"dtype": dtype, "weight_dtype": weight_dtype, **conventions.options}
    return _CLASSES[conventions.onnx_operator].from_state_dict(
        weights, "", batch_first, device, **options
    )


def _chosen(nodes: "list[Node]", name: str | None) -> "Node":
    if not nodes:
        raise ValueError("model_or_path must have an LSTM, GRU or RNN node, and has none")
    matches = [node for node in nodes if name in (None, node.name)]
    # Branches may repeat a node's name, so the names of its outputs serve too.
    matches = matches or [node for node in nodes if name and name in node.proto.output]
    if len(matches) == 1:
        return matches[0]
    names = [node.name for node in nodes]
    if len(set(names)) < len(names):
        names = [next(filter(None, node.proto.output), node.name) for node in nodes]
    raise ValueError(f"node must be one of the model's recurrent nodes {names}, got {name!r}")


def _one_of(attributes: dict[str, Any], name: str, allowed: tuple[Any, ...]) -> Any:
    """The first of the allowed values is ONNX's default."""
    if (value := attributes.get(name, allowed[0])) not in allowed:
        raise ValueError(f"{name} must be {' or '.join(map(repr, allowed))}, got {value!r}")
    return value


def _conventions(node: "Node", attributes: dict[str, Any], directions: int) -> Conventions:
    """Those of the cell that has the node's formula."""
    operator, domain = node.proto.op_type, node.proto.domain
    candidates = [c for c in CONVENTIONS.values() if c.onnx_operator == operator]
    if not candidates or domain not in ("", "ai.onnx"):
        raise ValueError(f"it must be ONNX's own LSTM, GRU or RNN, got {operator} of {domain!r}")
    usual = candidates[0]
    for name, wanted in usual.onnx_attributes.items():
        if (value := attributes.get(name, 0)) != wanted:
            raise ValueError(f"metalrnn has the formula of {name}={wanted}, got {name}={value!r}")
    for name, value in attributes.items():
        if name not in (*_READ, *_WITHOUT_EFFECT, *usual.onnx_attributes):
            raise ValueError(f"metalrnn has no {name}, got {name}={value!r}")

    given = attributes.get("activations") or list(usual.onnx_activations * directions)
    for candidate in candidates:
        # The operator's own default lists both directions, even for a node that has one.
        for count in (directions, 2):
            if str(given).lower() == str(list(candidate.onnx_activations * count)).lower():
                return candidate
    allowed = " or ".join(str(list(c.onnx_activations * directions)) for c in candidates)
    raise ValueError(f"activations must be {allowed}, got {given}")


def _inputs(node: "Node") -> dict[str, str]:
    """The names of the tensors that the node is given, by the operator's names for them."""
    return {role: name for role, name in zip(_INPUTS, node.proto.input, strict=False) if name}


def _weights(node: "Node", conventions: Conventions, D: int, H: Any) -> Arrays:
    inputs = _inputs(node)
    if "P" in inputs and ((peepholes := node.constant(inputs["P"])) is None or peepholes.any()):
        raise ValueError(f"metalrnn has no peepholes, got {inputs['P']!r} for input P")
    W, R = _stored(node, "W", axes=3), _stored(node, "R", axes=3)
    H = R.shape[2] if H is None else H
    if not isinstance(H, int):
        raise ValueError(f"hidden_size must be an integer, got {H!r}")
    rows = len(conventions.gates) * H
    _checks.shape(
        "input R", R.shape, (D, rows, H), "(directions, gates * hidden_size, hidden_size)"
    )
    _checks.shape("input W", W.shape, (D, rows, W.shape[2]))
    arrays = [W, R]
    if "B" in inputs:
        B = _stored(node, "B", axes=2)
        _checks.shape("input B", B.shape, (D, 2 * rows))
        arrays += np.split(B, 2, axis=1)
    order = conventions.onnx_gates
    return as_layer([[conventions.in_our_order(a[d], order) for a in arrays] for d in range(D)])


def _stored(node: "Node", role: str, axes: int) -> NDArray[Any]:
    if (name := _inputs(node).get(role)) is None:
        raise ValueError(f"input {role} is missing")
    if (array := node.constant(name)) is None:
        raise ValueError(f"input {role} must be stored in the model, and {name!r} is not")
    array = np.asarray(widened(array))
    if array.dtype.kind != "f" or array.ndim != axes or not array.size:
        raise ValueError(
            f"input {role} must be floats with {axes} axes, none empty; "
            f"got {array.dtype} of shape {array.shape}"
        )
    return array if array.dtype == np.float64 else array.astype(np.float32)


def _stored_arguments(node: "Node") -> list[str]:
    """The inputs that a call takes, for which the model has values that are not the defaults."""
    found = []
    for role, name in _inputs(node).items():
        if role in ("sequence_lens", "initial_h", "initial_c"):
            value = node.constant(name)
            if value is not None and value.any():
                found.append(f"{role} ({name!r})")
    return found
