"""Trials of ONNX Runtime, which only infers."""

import functools
import logging
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from metalrnn._tools.bench.cases import Case, Floats, data
from metalrnn._tools.bench.runner import PreparedCall
from metalrnn.backend.cpu.threads import get_num_threads
from metalrnn.backend.spec import parameter_name


def recurrent(case: Case, device: str, training: bool, int8: bool = False) -> PreparedCall:
    given, layers = data(case), range(case.layers)
    feed = {"x0": given.x}
    for name, state in zip("hc", given.state, strict=True):
        feed |= {f"{name}_in{n}": part for n, part in enumerate(np.split(state, case.layers))}
    outputs = [f"x{case.layers}"] + [f"{name}_out{n}" for name in "hc" for n in layers]

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_num_threads()
    options.log_severity_level = 3  # errors only
    graph = _model(case, feed, outputs)
    model = quantised(graph) if int8 else graph.SerializeToString()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def results(returned: list[Floats]) -> dict[str, Floats]:
        h, c = np.split(np.concatenate(returned[1:]), 2)
        return {"y": returned[0], "h": h, "c": c}

    return PreparedCall(lambda: session.run(outputs, feed), results)


in_int8 = functools.partial(recurrent, int8=True)


def quantised(model: onnx.ModelProto, seven_bits: bool = True) -> bytes:
    """With weights of eight bits, its sums saturate on an x86 that lacks VNNI. Both are as fast."""
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        logging.disable(logging.WARNING)  # its advice on preparing a model is for other operators
        try:
            quantize_dynamic(model, path, reduce_range=seven_bits)
        finally:
            logging.disable(logging.NOTSET)
        return path.read_bytes()


def _model(case: Case, feed: dict[str, Floats], outputs: list[str]) -> onnx.ModelProto:
    constants: dict[str, Any] = {"merged": np.array([case.T, case.B, -1])}
    if (lengths := case.lengths()) is not None:
        constants["lengths"] = lengths.astype(np.int32)
    nodes = []
    for n in range(case.layers):
        constants[f"W{n}"] = _stacked(case, "weight_ih", n)
        constants[f"R{n}"] = _stacked(case, "weight_hh", n)
        constants[f"B{n}"] = np.hstack([_stacked(case, "bias_ih", n), _stacked(case, "bias_hh", n)])
        nodes += _layer(case, n)

    def declare(name: str, shape: tuple[int, ...] | None = None) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

    graph = helper.make_graph(
        nodes,
        case.name,
        [declare(name, array.shape) for name, array in feed.items()],
        [declare(name) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)


def _layer(case: Case, n: int) -> list[onnx.NodeProto]:
    """From x{n} to x{n + 1}, by way of ONNX's (T, D, B, H)."""
    lengths = "lengths" if case.shortest else ""
    lstm = helper.make_node(
        "LSTM",
        [f"x{n}", f"W{n}", f"R{n}", f"B{n}", lengths, f"h_in{n}", f"c_in{n}"],
        [f"y{n}", f"h_out{n}", f"c_out{n}"],
        hidden_size=case.H,
        direction="bidirectional" if case.directions == 2 else "forward",
    )
    nodes = [lstm]
    if case.directions == 2:
        nodes.append(helper.make_node("Transpose", [f"y{n}"], [f"rows{n}"], perm=[0, 2, 1, 3]))
    return [*nodes, helper.make_node("Reshape", [nodes[-1].output[0], "merged"], [f"x{n + 1}"])]


def _stacked(case: Case, field: str, layer: int) -> Floats:
    """A parameter of all directions, in ONNX's order of gates."""
    directions = []
    for direction in range(case.directions):
        i, f, g, o = np.split(data(case).weights[parameter_name(field, layer, direction)], 4)
        directions.append(np.concatenate([i, o, f, g]))
    return np.stack(directions)
