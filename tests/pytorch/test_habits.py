"""What released models do to their recurrent modules. Each test names a library that does it."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import metalrnn.torch as mt
from tests.pytorch.support import LAYERS, B, H, I, T, compare, map_state, plain_call

layers = pytest.mark.parametrize("kind", LAYERS)


def test_stanza_packs_by_hand_and_learns_its_initial_state(target):
    def use(model, draw):
        state = tuple(part.expand(4, B, H) for part in model.initial)
        return model.lstm(PackedSequence(draw(9, I), torch.tensor([3, 3, 2, 1])), state)

    model = nn.Module()
    model.lstm = nn.LSTM(I, H, 2, batch_first=True, bidirectional=True)
    model.initial = nn.ParameterList([torch.randn(4, 1, H), torch.randn(4, 1, H)])
    compare(model, use, target)


def test_stanza_adds_a_highway_round_a_packed_layer():
    def use(model, draw):
        x = pack_padded_sequence(draw(T, B, I), [5, 4, 1])
        y = model["lstm"](x)[0].data + model["gate"](x.data).sigmoid()
        return model["next"](PackedSequence(y, x.batch_sizes))

    parts = {"lstm": nn.LSTM(I, H), "gate": nn.Linear(I, H), "next": nn.LSTM(H, H)}
    compare(nn.ModuleDict(parts), use)


def test_stanza_loops_over_a_cell_with_recurrent_dropout_and_a_shrinking_batch(target):
    def use(cell, draw):
        (h, c), mask, outputs = draw.state(cell, B), draw.constant(B, H) > 0, []
        for rows in (3, 3, 2, 1):
            h, c = cell(draw(rows, I), (h[:rows] * mask[:rows], c[:rows]))
            outputs.append(h)
        return outputs, c

    compare(nn.LSTMCell(I, H), use, target)


@layers
@pytest.mark.parametrize("lengths", [[2, 5, 3], [5, 5, 5], [1, 1, 4]])
def test_kokoro_flattens_and_packs_unsorted_transposed_input(kind, lengths, target):
    def use(module, draw):
        x = draw(B, I, T).transpose(1, 2)
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        module.flatten_parameters()
        y, state = module(packed, draw.state(module, B))
        return pad_packed_sequence(y, batch_first=True)[0], state

    compare(kind(I, H, batch_first=True, bidirectional=True), use, target)


@layers
def test_neuralhydrology_writes_the_forget_bias_between_single_steps(kind, target):
    def use(module, draw):
        state, outputs = None, []
        with torch.no_grad():
            for step in range(3):
                y, state = module(draw.constant(1, B, I), state)
                module.bias_hh_l0.data[H : 2 * H] = step
                outputs.append(y)
        return outputs, module(draw(1, B, I), state)

    compare(kind(I, H), use, target)


@layers
def test_stable_baselines_loop_over_episode_starts_equals_one_call_with_resets(kind, target):
    starts = torch.tensor([[1, 0, 0, 1, 0], [0, 0, 0, 0, 0], [0, 1, 1, 0, 1]]).swapaxes(0, 1)

    def inputs(module, draw):
        return draw(B, T, module.input_size).swapaxes(0, 1), draw.state(module, B)

    def loop(module, draw):
        (x, state), outputs = inputs(module, draw), []
        for features, start in zip(x, starts.to(x), strict=True):
            state = map_state((1 - start).view(1, B, 1).mul, state)
            y, state = module(features[None], state)
            outputs.append(y)
        return torch.cat(outputs), state

    def one_call(module, draw):
        return module(*inputs(module, draw), resets=starts.bool())

    module = kind(I, H, num_layers=2)
    compare(module, loop, target)
    compare(module, one_call, target, expected=loop)


def test_cleanrl_initialises_by_parameter_name():
    def use(lstm, draw):
        for name, parameter in lstm.named_parameters():
            if "bias" in name:
                nn.init.constant_(parameter, 0)
            elif "weight" in name:
                nn.init.eye_(parameter)
        return plain_call(lstm, draw)

    compare(nn.LSTM(I, H), use)


def test_fastai_sets_a_dropped_non_leaf_weight_before_each_call(target):
    def use(model, draw):
        assert isinstance(model.lstm, nn.RNNBase)
        model.lstm.flatten_parameters = lambda: None
        del model.lstm.weight_hh_l0
        state, outputs = None, []
        for _ in range(3):
            model.lstm.weight_hh_l0 = model.raw * (draw.constant(4 * H, H) > 0) * 2
            y, state = model.lstm(draw(B, T, I), state)
            state = map_state(torch.Tensor.detach, state)
            outputs.append(y * (draw.constant(B, 1, H) > 0))
        return outputs

    model = nn.Module()
    model.lstm = nn.LSTM(I, H, batch_first=True)
    model.raw = nn.Parameter(model.lstm.weight_hh_l0.detach().clone())
    compare(model, use, target)


def test_pyannote_feeds_rearranged_features(target):
    lstm = nn.LSTM(I, H, 2, batch_first=True, bidirectional=True)
    compare(lstm, lambda lstm, draw: lstm(draw(B, I, T).permute(0, 2, 1)), target)


def test_demucs_feeds_overlapping_frames(target):
    def use(lstm, draw):
        frames = draw(H, 16).as_strided((H, 3, 8), (16, 4, 1))  # 8 wide, with a hop of 4
        return lstm(frames.permute(2, 1, 0))[0]

    compare(nn.LSTM(H, H, 2, bidirectional=True), use, target)


@layers
def test_flair_reads_the_modules_internals(kind):
    theirs, ours = kind(I, H, 2), mt.convert(kind(I, H, 2))
    assert isinstance(ours, kind)
    assert ours._flat_weights_names == theirs._flat_weights_names
    assert ours.all_weights[1][0] is ours.weight_ih_l1
    assert ours.double()._flat_weights[0].dtype == torch.float64
