"""Inputs on which other libraries' recurrent modules have given wrong answers or crashed."""

import gc

import psutil
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import metalrnn.torch as mt
from tests.pytorch.support import (
    LAYERS,
    Draw,
    assert_tensors_close,
    compare,
    map_state,
    plain_call,
)


def test_batch_first_output_is_not_transposed(target):
    compare(nn.LSTM(64, 128, batch_first=True), lambda lstm, draw: lstm(draw(2, 4, 64)), target)


def test_a_batch_first_classifier_trains_with_adam(target):
    def train(model, draw):
        lstm, head = model
        x, labels = draw.constant(64, 10, 128), (draw.constant(64, 1) > 0).to(draw.dtype)
        optimizer = torch.optim.Adam(model.parameters(), eps=1e-3)
        for step in range(2):
            loss = nn.functional.binary_cross_entropy(head(lstm(x)[0][:, -1]).sigmoid(), labels)
            if step:
                return loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    compare(nn.ModuleList([nn.LSTM(128, 32, batch_first=True), nn.Linear(32, 1)]), train, target)


@pytest.mark.parametrize(("T", "B"), [(3, 5), (4, 4)])
def test_batch_first_backward_from_a_sum(T, B, target):
    def use(lstm, draw):
        return lstm(draw(B, T, 10))[0].sum()

    compare(nn.LSTM(10, 20, batch_first=True), use, target)


def test_three_equal_sized_layers_keep_their_own_states_and_gradients(target):
    compare(nn.LSTM(6, 6, num_layers=3), plain_call, target)


@pytest.mark.parametrize("num_layers", [1, 2])
def test_bidirectional_batch_first_on_a_transposed_view(num_layers, target):
    lstm = nn.LSTM(5, 5, num_layers, batch_first=True, bidirectional=True)
    compare(lstm, lambda lstm, draw: lstm(draw(4, 2, 5).transpose(0, 1)), target)


def test_one_shape_without_biases_and_then_with_them(target):
    for bias in (False, True):
        compare(nn.LSTM(3, 4, num_layers=2, bias=bias), plain_call, target)


def test_packed_rows_of_equal_length_match_the_dense_call(target):
    lstm, x = target.convert(nn.LSTM(2, 2)), torch.randn(3, 2, 2, device=target.home)
    packed, state = lstm(pack_padded_sequence(x, [3, 3]))
    assert_tensors_close((packed.data.view(3, 2, 2), state), lstm(x))


def test_a_gru_trains_on_packed_input(target):
    def train(gru, draw):
        x = pack_padded_sequence(draw.constant(5, 3, 4), [5, 2, 1])
        optimizer = torch.optim.SGD(gru.parameters(), lr=0.1)
        for _ in range(3):
            gru(x)[0].data.square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return gru(x)

    compare(nn.GRU(4, 6), train, target)


def test_no_state_keeps_the_grus_hidden_bias_at_step_zero(target):
    gru, x = target.convert(nn.GRU(4, 3)), torch.randn(3, 1, 4, device=target.home)
    assert_tensors_close(gru(x), gru(x, x.new_zeros(1, 1, 3)))


def test_saturated_gates_and_a_large_cell_state(target):
    def use(lstm, draw):
        h, c = draw.state(lstm, 3)
        return lstm(draw(60, 3, 4), (h, c + 50))

    lstm = nn.LSTM(4, 6)
    nn.init.constant_(lstm.bias_ih_l0, 50)
    compare(lstm, use, target)


@pytest.mark.parametrize("kind", LAYERS)
def test_one_state_expanded_over_the_layers(kind, target):
    def use(module, draw):
        state = map_state(lambda part: part[0].expand(2, -1, -1), draw.state(module, 3))
        return module(draw(5, 3, 4), state)

    compare(kind(4, 6, num_layers=2), use, target)


def test_backward_in_eval_mode(target):
    compare(nn.LSTM(1, 1).eval(), lambda lstm, draw: lstm(draw(1, 1, 1)), target)


def test_a_state_for_one_row_is_refused_for_a_larger_batch(target):
    cell, draw = target.convert(nn.GRUCell(4, 6)), Draw(home=target.home)
    with pytest.raises(RuntimeError, match="Input batch size 3 doesn't match hidden0 batch size 1"):
        cell(draw(3, 4), draw(1, 6))


def test_memory_levels_off_over_many_calls_and_shapes():
    lstm, process = mt.LSTM(4, 6), psutil.Process()

    def resident_after(shapes):
        for steps, rows in shapes:
            lstm(torch.ones(steps, rows, 4))[0].sum().backward()
        gc.collect()
        return process.memory_info().rss

    before = resident_after([(steps, 2) for steps in range(600, 0, -2)])
    later = [(steps, 1) for steps in range(1, 600)] + [(3, 2)] * 2000
    assert resident_after(later) - before < 4 * 2**20
