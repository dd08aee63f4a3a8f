"""Reads an ONNX model: its nodes at any depth, and the values that it stores for their inputs."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import external_data_helper, helper, inliner, numpy_helper
from onnx.reference import ReferenceEvaluator

_RANDOM = ("Random", "Bernoulli", "Multinomial")  # how such operators' names start


class Node(NamedTuple):
    """A node, with the tensors and the earlier nodes of its graph and of the graphs around that."""

    proto: onnx.NodeProto
    model: onnx.ModelProto
    stored: dict[str, onnx.TensorProto]
    earlier: tuple[onnx.NodeProto, ...]

    @property
    def name(self) -> str:
        """A node need not have a name. It then goes by its first output's."""
        return self.proto.name or next(filter(None, self.proto.output), "")

    def attributes(self) -> dict[str, Any]:
        """By name, with text decoded."""
        return {a.name: _decoded(helper.get_attribute_value(a)) for a in self.proto.attribute}

    def constant(self, name: str) -> NDArray[Any] | None:
        """A tensor's value, or None if that is known only when the model runs.

        Exporters often store their own library's weights, with nodes that rearrange them.
        """
        wanted, needed = {name}, []
        for node in reversed(self.earlier):  # a node comes after all that it reads
            if wanted.intersection(node.output):
                if _decoded(node.op_type).startswith(_RANDOM) or _subgraphs(node):
                    return None
                wanted = wanted.difference(node.output).union(filter(None, node.input))
                needed.append(node)
        if not wanted <= self.stored.keys():
            return None
        tensors = [self.stored[source] for source in wanted]
        in_nodes = [attribute.t for node in needed for attribute in node.attribute]
        if any(map(external_data_helper.uses_external_data, tensors + in_nodes)):
            raise ValueError(f"{name!r} is in a separate file: pass the model's path instead")
        try:
            if not needed:
                return numpy_helper.to_array(tensors[0])
            outputs = [helper.make_empty_tensor_value_info(name)]
            graph = helper.make_graph(needed[::-1], "constant", [], outputs, tensors)
            model = helper.make_model(graph, opset_imports=self.model.opset_import)
            (value,) = ReferenceEvaluator(model).run(None, {})
            return np.asarray(value)
        except Exception as error:  # onnx reports damage with errors of many types
            raise ValueError(f"{name!r} is damaged or cannot be computed: {error}") from error


def load(model_or_path: Any) -> onnx.ModelProto:
    """The model, with its own functions replaced by their nodes."""
    if not isinstance(model_or_path, onnx.ModelProto | bytes | str | os.PathLike):
        raise TypeError(
            "model_or_path must be an onnx.ModelProto, its bytes or a path, "
            f"got a {type(model_or_path).__name__}"
        )
    what, model = "model_or_path", model_or_path
    try:
        if isinstance(model, bytes):
            model = onnx.load_model_from_string(model)
        elif not isinstance(model, onnx.ModelProto):
            what += f" {os.fspath(model)!r}"
            model = onnx.load(model)
        whole: onnx.ModelProto = inliner.inline_local_functions(model) if model.functions else model
    except OSError:
        raise
    except Exception as error:
        raise ValueError(f"{what} is not a whole ONNX model: {error}") from error
    if not whole.HasField("graph"):
        raise ValueError(f"{what} is not a whole ONNX model: it has no graph")
    return whole


def nodes(model: onnx.ModelProto, operators: tuple[str, ...]) -> list[Node]:
    """Those whose type ends in one of these names, also inside branches and loops."""

    def walk(
        graph: onnx.GraphProto,
        outer: dict[str, onnx.TensorProto],
        before: tuple[onnx.NodeProto, ...],
    ) -> Iterator[Node]:
        stored = outer | {tensor.name: tensor for tensor in graph.initializer}
        for index, node in enumerate(graph.node):
            if _decoded(node.op_type).endswith(operators):
                yield Node(node, model, stored, (*before, *graph.node[:index]))
            for inner in _subgraphs(node):
                yield from walk(inner, stored, (*before, *graph.node[:index]))

    return list(walk(model.graph, {}, ()))


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_decoded, value)]
    return value.decode(errors="replace") if isinstance(value, bytes) else value
