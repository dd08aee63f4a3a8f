"""Packed input, which kernels read and write where it lies."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import metalrnn as mr
import metalrnn.torch as mt
from metalrnn.backend import cells, programs, registry
from metalrnn.backend.axes import PACKED
from metalrnn.backend.cpu import choice
from metalrnn.backend.gpu.rnn import loops, sizes
from metalrnn.backend.preference import SHORT_LAUNCHES, preferring
from metalrnn.backend.spec import LayerSpec, NetworkSpec
from metalrnn.torch import _operators
from metalrnn.torch._call import Options
from tests.pytorch.support import Draw, Recorder, assert_tensors_close, compare

# In tiles of four or eight rows, some tiles end before others, and some in part.
LENGTHS = [2, 7, 1, 3, 3, 1, 6, 1, 2, 1, 4]


def packed_call(module, draw, lengths=LENGTHS):
    x = pack_sequence([draw(n, module.input_size) for n in lengths], enforce_sorted=False)
    y, state = module(x, draw.state(module, len(lengths)))
    return y.data, state


def kernel_pairs(name, device):
    cell = cells.BY_NAME[name]
    if device == "cpu":
        passes = False, True
        return [[choice.kernel_name(cell, back, *way) for back in passes] for way in choice.ways()]
    tiled, spread = 1, len(loops.TILED) + 2
    resident = len(loops.TILED) + len(loops.SPREAD["forward"])
    return [
        [loops.shaders(which, cell)[n].name for which in ("forward", "backward")]
        for n in (tiled, spread, resident)
    ]


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("lstm", lambda: nn.LSTM(5, 19, 2, bidirectional=True)),
        ("lstm", lambda: nn.LSTM(5, 19, 2, bidirectional=True, proj_size=6)),
        ("gru", lambda: nn.GRU(5, 19, bidirectional=True)),
        ("rnn_tanh", lambda: nn.RNN(5, 19, bidirectional=True)),
    ],
    ids=["lstm", "projected", "gru", "rnn"],
)
def test_each_kind_of_time_loop_matches_torch(name, make, device, target):
    module = make()
    for names in kernel_pairs(name, device):
        # A preference holds for one thread, and autograd has its own for a GPU.
        one_thread = torch.autograd.set_multithreading_enabled(False)
        with one_thread, preferring(*names), mr.profile() as profile:
            compare(module, packed_call, target)
        if device != "cpu" and not module.proj_size:
            assert set(names) <= {kernel for _, kernel in profile.kernels}


def test_inference_in_windows_and_short_launches_matches_torch(device, target, monkeypatch):
    monkeypatch.setattr(sizes, "MAX_WINDOW", 2 * len(LENGTHS) * 2 * 4 * 9)  # two steps
    module = nn.LSTM(5, 9, bidirectional=True)
    for names in kernel_pairs("lstm", device):
        with preferring(*names, SHORT_LAUNCHES), torch.no_grad():
            got = packed_call(target.convert(module), Draw(home=target.home))
            assert_tensors_close(got, packed_call(module, Draw()))


def test_long_and_short_rows_match_torch(target):
    lengths = [70, *[3] * 9, 40]
    compare(nn.GRU(5, 12, bidirectional=True), lambda *a: packed_call(*a, lengths), target)


def test_strided_data_is_read_in_place(target):
    def use(module, draw):
        data = draw(2 * module.input_size, 9).T[1:, ::2]
        y, state = module(PackedSequence(data, torch.tensor([3, 2, 2, 1])), draw.state(module, 3))
        return y.data.T.contiguous(), state

    compare(nn.LSTM(5, 7, bidirectional=True), use, target)


def test_dropout_has_one_mask_in_both_passes():
    module = mt.GRU(2, 3, 2, dropout=0.4, bidirectional=True, dtype=torch.float64)

    def use(data):
        torch.manual_seed(5)
        return module(PackedSequence(data, torch.tensor([4, 2, 1])))[0].data

    data = torch.randn(7, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(use, data)
    trained = use(data)
    module.eval()
    assert not torch.allclose(trained, use(data))


@pytest.mark.parametrize("mode", ["inference", "training"])
def test_no_buffer_grows_with_the_padding(mode, device):
    """By the plan's own sizes: one row of 2,000 steps beside 127 of 20, against 227 of 20."""
    layer = LayerSpec(cells.BY_NAME["lstm"], 16, 128, 0, 1, True, np.dtype("f4"))
    own, network = registry.get(device), NetworkSpec(layer, 2)

    def contiguous(*shape):
        return shape, torch.empty(shape, device="meta").stride(), 0

    def planned_bytes(axes, x, *tables):
        weights = [contiguous(*shape) for shape in network.weight_shapes().values()]
        layouts = x, None, None, *tables, None, *weights
        return sum(programs.program_for(own, network, mode, axes, layouts, 0.0).sizes)

    packed = planned_bytes(PACKED, contiguous(4540, 16), contiguous(128), contiguous(2001))
    assert packed < 1.5 * planned_bytes("TBF", contiguous(20, 227, 16), None, None)


def test_the_operator_is_given_the_data_unpadded():
    x = pack_sequence([torch.randn(n, 5) for n in LENGTHS], enforce_sorted=False)
    with Recorder() as recorder:
        mt.LSTM(5, 7)(x)
    [given] = [args[0] for op, args in recorder.calls if op is torch.ops.metalrnn.rnn.default]
    assert given.shape == (sum(LENGTHS), 5)


@pytest.mark.parametrize("lengths", [[2, 4], [4, 3], [4, 1], [6, 0], [7, -1], []])
def test_the_operator_refuses_lengths_that_do_not_fit_the_data(lengths):
    options = Options("gru", 5, 7, 0, 1, 1, True, PACKED, 0.0, None)
    tables = torch.tensor(lengths, dtype=torch.int64), None, None
    inputs = torch.randn(6, 5), None, None, *tables, *nn.GRU(5, 7).parameters()
    with pytest.raises(RuntimeError, match="add up to its 6 tokens"), torch.no_grad():
        _operators.forward(options, inputs, keep=False)
