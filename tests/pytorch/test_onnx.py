"""Both of torch's ONNX exporters, checked in ONNX Runtime on sizes that they were not given."""

import copy

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import metalrnn.torch as mt
from tests.pytorch.support import B, H, I, T, assert_tensors_close, floats

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
    "ignore::torch.jit.TracerWarning",
    "ignore::UserWarning:torch",
)
both_exporters = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])


class Model(nn.Module):
    def __init__(self, call, *modules):
        super().__init__()
        self.call, self.parts = call, nn.ModuleList(modules)

    def forward(self, x, h, lengths):
        return tuple(floats(self.call(*self.parts, x, h, lengths)))


def inputs(steps, rows, shortest=1):
    lengths = torch.tensor([shortest, steps, *torch.randint(1, steps, (rows - 2,))])
    return torch.randn(steps, rows, I), torch.randn(4, rows, H), lengths


def exported(model, dynamo, path):
    axes = {"x": {0: "T", 1: "B"}, "h": {1: "B"}, "lengths": {0: "B"}}
    sizes = {"dynamic_shapes" if dynamo else "dynamic_axes": axes}
    torch.onnx.export(
        model.eval(), inputs(T, B), path, input_names=list(axes), dynamo=dynamo, **sizes
    )
    graph = onnx.load(path)
    onnx.checker.check_model(graph)
    assert {node.domain for node in graph.graph.node} == {""}
    return [node.op_type for node in graph.graph.node if node.op_type in ("LSTM", "GRU", "RNN")]


def check_in_onnx_runtime(path, model, shortest=1):
    session, given = onnxruntime.InferenceSession(path), inputs(9, 7, shortest)
    feed = dict(zip(("x", "h", "lengths"), given, strict=True))
    got = session.run(None, {i.name: feed[i.name].numpy() for i in session.get_inputs()})
    assert_tensors_close(list(map(torch.from_numpy, got)), model(*given))


@both_exporters
def test_every_layer_and_cell(dynamo, tmp_path):
    def call(lstm, gru, tanh, relu, lstm_cell, gru_cell, rnn_cell, x, h, lengths):
        layers = lstm(x, (h, h.cos())), gru(x.transpose(0, 1)), tanh(x[:, 0]), relu(x, h[:2])
        return layers, lstm_cell(x[0], (h[0], h[1])), gru_cell(x[1]), rnn_cell(x[0, 0], h[0, 0])

    theirs = Model(
        call,
        nn.LSTM(I, H, 2, bidirectional=True, dropout=0.5),
        nn.GRU(I, H, batch_first=True),
        nn.RNN(I, H, bias=False),
        nn.RNN(I, H, nonlinearity="relu", bidirectional=True),
        *(kind(I, H) for kind in (nn.LSTMCell, nn.GRUCell, nn.RNNCell)),
    ).eval()
    operators = exported(mt.convert(copy.deepcopy(theirs)), dynamo, tmp_path / "model.onnx")
    assert sorted(operators) == ["GRU"] * 2 + ["LSTM"] * 3 + ["RNN"] * 3
    check_in_onnx_runtime(tmp_path / "model.onnx", theirs)


@both_exporters
def test_a_layer_may_be_the_whole_model(dynamo, tmp_path):
    layer, x, path = mt.GRU(I, H, recompute=True).eval(), torch.randn(T, B, I), tmp_path / "m.onnx"
    torch.onnx.export(layer, (x,), path, input_names=["x"], dynamo=dynamo)
    got = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_tensors_close(list(map(torch.from_numpy, got)), layer(x))


@both_exporters
def test_lengths_become_sequence_lens(dynamo, tmp_path):
    gru = mt.GRU(I, H, 2, bidirectional=True)
    model = Model(lambda gru, x, h, lengths: gru(x, h, lengths=lengths), gru)
    assert exported(model, dynamo, tmp_path / "model.onnx") == ["GRU", "GRU"]
    check_in_onnx_runtime(tmp_path / "model.onnx", model, shortest=0)


@pytest.mark.parametrize("has_state", [False, True])
def test_the_older_exporter_takes_packed_input(has_state, tmp_path):
    def call(lstm, x, h, lengths):
        packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
        y, state = lstm(packed, (h[:2], h[2:]) if has_state else None)
        return pad_packed_sequence(y)[0], state

    theirs = Model(call, nn.LSTM(I, H, bidirectional=True))
    assert exported(mt.convert(copy.deepcopy(theirs)), False, tmp_path / "model.onnx") == ["LSTM"]
    check_in_onnx_runtime(tmp_path / "model.onnx", theirs)


def test_the_older_exporter_sees_the_real_values_while_it_traces(tmp_path):
    def call(lstm, x, h, lengths):
        seen.append((x, lengths, lstm(x, lengths=lengths)))
        return seen[-1][-1]

    seen, lstm = [], mt.LSTM(I, H, 2, bidirectional=True)
    exported(Model(call, lstm), False, tmp_path / "model.onnx")
    x, lengths, results = seen[0]
    assert_tensors_close(results, lstm(x, lengths=lengths))


@both_exporters
def test_torchs_own_modules_export_as_usual_under_install(dynamo, tmp_path):
    model, path = nn.GRU(I, H).eval(), tmp_path / "model.onnx"
    x = torch.randn(T, B, I)
    with mt.install():
        torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=dynamo)
    assert "GRU" in [node.op_type for node in onnx.load(path).graph.node]
    got = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_tensors_close(list(map(torch.from_numpy, got)), model(x))


@pytest.mark.parametrize(
    ("call", "options", "word"),
    [
        (lambda lstm, x, *_: lstm(x), {"proj_size": 2}, "proj_size must be 0, got 2"),
        (lambda lstm, x, *_: lstm(x, resets=x[..., 0] > 0), {}, "have no resets"),
    ],
)
def test_what_onnx_lacks_is_refused_by_name(call, options, word, tmp_path):
    with pytest.raises(NotImplementedError, match=word):
        exported(Model(call, mt.LSTM(I, H, **options)), False, tmp_path / "model.onnx")
