"""`mr.from_onnx` gives ONNX Runtime's results, or says why it cannot."""

import subprocess
import sys
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import metalrnn as mr
from tests.support import assert_close, assert_same_bits

T, B, I, H = 6, 3, 4, 5
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def make_node(operator, name="rnn", bias=True, seed=0, **attributes):
    """A node, and random weights for it."""
    D, rows = 1 + (attributes.get("direction") == "bidirectional"), GATES[operator] * H
    rng = np.random.default_rng(seed)
    shapes = {"W": (D, rows, I), "R": (D, rows, H)} | ({"B": (D, 2 * rows)} if bias else {})
    stored = {f"{name}.{key}": rng.normal(0, 0.5, s).astype("f4") for key, s in shapes.items()}
    states = "hc" if operator == "LSTM" else "h"
    inputs = ["x", *[*stored, ""][:3], "lengths", *(f"{state}0" for state in states)]
    usual = {"hidden_size": H} | ({"linear_before_reset": 1} if operator == "GRU" else {})
    outputs = [f"{name}.{output}" for output in ("y", *states)]
    return helper.make_node(operator, inputs, outputs, name, **usual | attributes), stored


def make_graph(nodes, stored, inputs=()):
    outputs = [helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in nodes[-1].output]
    tensors = [numpy_helper.from_array(array, name) for name, array in stored.items()]
    return helper.make_graph(nodes, "graph", inputs, outputs, tensors)


def make_model(nodes, stored):
    kinds = dict.fromkeys(("x", "h0", "c0"), TensorProto.FLOAT) | {"lengths": TensorProto.INT32}
    inputs = [
        helper.make_tensor_value_info(n, k, None) for n, k in kinds.items() if n not in stored
    ]
    opsets = [helper.make_opsetid("", 14)]
    return helper.make_model(make_graph(nodes, stored, inputs), opset_imports=opsets, ir_version=8)


def model_of(operator, **options):
    node, stored = make_node(operator, **options)
    return make_model([node], stored)


def assert_same_layer(layer, model):
    assert_same_bits(layer.state_dict(), mr.from_onnx(model, device="cpu").state_dict())


def test_weights_can_be_rounded_on_the_way_in():
    model = model_of("RNN")
    got = mr.from_onnx(model, weight_dtype="float16").state_dict()["weight_hh_l0"]
    assert np.array_equal(got, mr.from_onnx(model).state_dict()["weight_hh_l0"].astype("f2"))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN", "RNN Relu"])
def test_a_layer_gives_onnx_runtimes_results(kind, direction, bias, rng):
    (operator, *activation), D = kind.split(), 1 + (direction == "bidirectional")
    model = model_of(operator, bias=bias, direction=direction, activations=activation * D or None)
    x, lengths = rng.standard_normal((T, B, I), "f4"), np.array([4, T, 1], "i4")
    h0, c0 = rng.standard_normal((2, D, B, H), "f4")
    session = onnxruntime.InferenceSession(model.SerializeToString())
    want_y, *want_state = session.run(None, {"x": x, "lengths": lengths, "h0": h0, "c0": c0})

    layer = mr.from_onnx(model, device="cpu")
    assert (type(layer).__name__, layer.bias, layer.batch_first) == (operator, bias, False)
    y, state = layer(x, (h0, c0) if operator == "LSTM" else h0, lengths)
    assert_close(y, want_y.transpose(0, 2, 1, 3).reshape(T, B, D * H))
    assert_close(np.reshape(state, (-1, D, B, H)), np.array(want_state))


def test_options_and_types_follow_the_node():
    assert mr.from_onnx(model_of("GRU", layout=1, hidden_size=None), device="cpu").batch_first
    assert (
        mr.from_onnx(model_of("RNN", activations=["relu"] * 2), device="cpu").nonlinearity == "relu"
    )
    assert mr.from_onnx(model_of("GRU"), device="cpu", dtype="float64").dtype == "float64"
    node, stored = make_node("LSTM")
    bfloat16 = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)
    for kind, dtype in ("f8", "f8"), ("f2", "f4"), (bfloat16, "f4"):
        rounded = {name: array.astype(kind) for name, array in stored.items()}
        layer = mr.from_onnx(make_model([node], rounded), device="cpu")
        assert layer.dtype == dtype
        assert_same_layer(
            layer, make_model([node], {n: a.astype(dtype) for n, a in rounded.items()})
        )


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_torchs_export_comes_back_where_nodes_rearrange_the_weights(kind, tmp_path):
    torch.manual_seed(0)
    module, path = getattr(torch.nn, kind)(I, H, bidirectional=True), tmp_path / "model.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, torch.randn(T, B, I), path, dynamo=False, do_constant_folding=False
        )
    want = {name: weight.numpy() for name, weight in module.state_dict().items()}
    assert_same_bits(mr.from_onnx(path, device="cpu").state_dict(), want)


def test_a_model_may_be_bytes_or_a_file_with_its_weights_beside_it(tmp_path):
    model, path = model_of("GRU"), tmp_path / "model.onnx"
    onnx.save(model_of("GRU"), path, save_as_external_data=True, location="data", size_threshold=0)
    for source in (model.SerializeToString(), path, str(path)):
        assert_same_layer(mr.from_onnx(source, device="cpu"), model)
    with pytest.raises(ValueError, match="separate file: pass the model's path"):
        mr.from_onnx(onnx.load(path, load_external_data=False))
    (tmp_path / "data").unlink()
    with pytest.raises(ValueError, match="model.onnx.* is not a whole ONNX model.*data"):
        mr.from_onnx(path)


@pytest.mark.parametrize("named", [True, False])
def test_one_of_several_nodes_is_chosen_by_name_even_inside_a_branch(named):
    (first, outer), (second, inner) = make_node("LSTM", "a"), make_node("GRU", "b", seed=1)
    if not named:
        first.name = second.name = ""
    a, b = ("a", "b") if named else ("a.y", "b.y")
    branches = {"else_branch": make_graph([second], inner), "then_branch": make_graph([first], {})}
    model = make_model([helper.make_node("If", ["flag"], ["y", "h"], **branches)], outer)
    assert_same_layer(mr.from_onnx(model, a, "cpu"), model_of("LSTM"))
    assert_same_layer(mr.from_onnx(model, b, "cpu"), model_of("GRU", seed=1))
    for name in (None, "c"):
        with pytest.raises(
            ValueError, match=rf"node must be one of .*\['{b}', '{a}'\], got {name!r}"
        ):
            mr.from_onnx(model, name)


def test_a_node_is_found_inside_the_models_own_function():
    node, stored = make_node("RNN")
    opsets = [helper.make_opsetid("", 14)]
    model = make_model([helper.make_node("Block", node.input, node.output, domain="own")], stored)
    model.functions.append(
        helper.make_function("own", "Block", node.input, node.output, [node], opsets)
    )
    model.opset_import.append(helper.make_opsetid("own", 1))
    assert_same_layer(mr.from_onnx(model, device="cpu"), model_of("RNN"))


@pytest.mark.parametrize(
    ("operator", "attributes", "message"),
    [
        ("GRU", {"linear_before_reset": 0}, "got linear_before_reset=0"),
        ("GRU", {"linear_before_reset": None}, "got linear_before_reset=0"),
        ("LSTM", {"input_forget": 1}, "got input_forget=1"),
        ("LSTM", {"clip": 3.0}, "has no clip, got clip=3.0"),
        ("LSTM", {"activations": ["HardSigmoid", "Tanh", "Tanh"]}, "activations .*got .'HardSig"),
        ("RNN", {"direction": "bidirectional", "activations": ["Tanh", "Relu"]}, "activations"),
        ("RNN", {"direction": "reverse"}, "direction must be .*got 'reverse'"),
        ("RNN", {"layout": 2}, "layout must be 0 or 1, got 2"),
        ("RNN", {"domain": "custom"}, "ONNX's own .*got RNN of 'custom'"),
        ("GRU", {"hidden_size": 7}, r"input R must have shape \(1, 21, 7\).*got \(1, 15, 5\)"),
    ],
)
def test_another_formula_is_refused_by_name(operator, attributes, message):
    with pytest.raises(ValueError, match=f"node 'rnn': .*{message}"):
        mr.from_onnx(model_of(operator, **attributes))


def test_peepholes_are_refused_unless_they_are_zero():
    node, stored = make_node("LSTM")
    node.input.append("peep")
    zeros = np.zeros((1, 3 * H), "f4")
    layer = mr.from_onnx(make_model([node], stored | {"peep": zeros}), device="cpu")
    assert_same_layer(layer, model_of("LSTM"))
    for peepholes in ({"peep": zeros + 1}, {}):
        with pytest.raises(ValueError, match="no peepholes, got 'peep' for input P"):
            mr.from_onnx(make_model([node], stored | peepholes))


@pytest.mark.filterwarnings("error")
def test_a_stored_state_is_not_dropped_in_silence():
    node, stored = make_node("LSTM")
    stored |= {"h0": np.zeros((1, B, H), "f4"), "c0": np.ones((1, B, H), "f4")}
    with pytest.warns(UserWarning, match=r"stored values for initial_c \('c0'\), which"):
        mr.from_onnx(make_model([node], stored), device="cpu")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g: g.initializer.pop(0), "input W must be stored in the model, and 'rnn.W' is not"),
        (lambda g: setattr(g.initializer[1], "raw_data", b"1234"), "'rnn.R' is damaged"),
        (lambda g: setattr(g.initializer[0], "data_type", TensorProto.INT32), "W must be floats"),
        (lambda g: g.initializer[2].dims.reverse(), r"input B must have shape \(1, 40\)"),
        (lambda g: g.node[0].ClearField("input"), "input W is missing"),
        (lambda g: setattr(g.node[0], "op_type", "DynamicQuantizeLSTM"), "got DynamicQuantizeLSTM"),
        (lambda g: setattr(g.node[0], "op_type", "Relu"), "LSTM, GRU or RNN node, and has none"),
    ],
)
def test_an_unusable_graph_is_explained(change, message):
    model = model_of("LSTM")
    change(model.graph)
    with pytest.raises(ValueError, match=message):
        mr.from_onnx(model)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_a_value_error_if_it_is_noticed(tmp_path, rng):
    data, path = model_of("LSTM").SerializeToString(), tmp_path / "model.onnx"
    for content in (b"", data[: len(data) // 2], b"version https://git-lfs\n"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="model.onnx' is not a whole ONNX model"):
            mr.from_onnx(path)
    refused = 0
    for position in [*range(200)] * 3:  # the node, and the head of the first tensor
        try:
            mr.from_onnx(data[:position] + rng.bytes(1) + data[position + 1 :], device="cpu")
        except ValueError:
            refused += 1
    assert refused > 100


def test_wrong_arguments_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent.onnx"):
        mr.from_onnx(tmp_path / "absent.onnx")
    with pytest.raises(TypeError, match="model_or_path must be .*got a dict"):
        mr.from_onnx({})
    with pytest.raises(TypeError, match="node must be .*got a int"):
        mr.from_onnx(model_of("RNN"), 0)


def test_without_onnx_the_error_says_what_to_install():
    script = "import sys; sys.modules['onnx'] = None; import metalrnn; metalrnn.from_onnx('a')"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install 'metalrnn[onnx]'" in done.stderr.splitlines()[-1]
