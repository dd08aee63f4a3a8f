"""Shapes are checked only as a program is planned, so whatever changes must still be seen."""

import contextlib
import math
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import metalrnn.torch as mt
from metalrnn.torch import _internals, _operators
from tests.pytorch.support import (
    CELLS,
    LAYERS,
    B,
    H,
    I,
    Recorder,
    T,
    compare,
    floats,
    needs_torchscript,
    plain_call,
)


def warmed(module, *arguments):
    for _ in range(3):
        module(*arguments)
    return module


@pytest.mark.parametrize(
    ("module", "frame"),
    [
        *[(kind(I, H), (1, B, I)) for kind in LAYERS],
        *[(kind(I, H), (B, I)) for kind in CELLS],
        (nn.LSTMCell(I, H, bias=False), (I,)),
        (nn.LSTM(I, H, proj_size=2, bidirectional=True), (2, I)),
        (nn.GRU(I, H, 2, batch_first=True), (B, 2, I)),
    ],
    ids=str,
)
def test_a_stream_of_frames_at_every_offset(module, frame, target):
    @torch.no_grad()
    def use(module, draw):
        state, outputs = None, []
        for row in draw.constant(8, math.prod(frame) + 1):
            outputs.append(module(row[1:].view(frame), state))
            state = outputs[-1] if isinstance(module, nn.RNNCellBase) else outputs[-1][1]
        return outputs

    compare(module, use, target)


@pytest.mark.parametrize(
    "module",
    [
        *[kind(I, H) for kind in LAYERS + CELLS],
        nn.LSTM(I, H, 2, proj_size=2, bidirectional=True, batch_first=True),
    ],
    ids=str,
)
def test_repeated_calls_each_have_their_own_gradients(module, target):
    compare(module, lambda module, draw: [plain_call(module, draw) for _ in range(5)], target)


def test_a_repeat_whose_saved_tensors_come_back_in_another_layout(target):
    def use(lstm, draw):
        def transposed(tensor):
            return tensor.transpose(0, -1).contiguous().transpose(0, -1)

        results = [plain_call(lstm, draw) for _ in range(3)]
        hooks = torch.autograd.graph.saved_tensors_hooks(transposed, lambda tensor: tensor)
        with hooks if isinstance(lstm, mt.LSTM) else contextlib.nullcontext():
            return results, plain_call(lstm, draw)

    compare(nn.LSTM(I, H), use, target)


def test_a_repeat_sees_a_weight_that_was_edited_before_backward():
    x = torch.ones(T, B, I)
    lstm = warmed(mt.LSTM(I, H), x)
    y, _ = lstm(x)
    lstm.weight_hh_l0.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("kind", LAYERS + CELLS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_plain_call_does_without_the_operators_if_it_can_tell(kind, mode, monkeypatch):
    calls, forward, backward = [], _operators.forward, _operators.backward
    monkeypatch.setattr(_operators, "forward", lambda *a: calls.append(1) or forward(*a))
    monkeypatch.setattr(_operators, "backward", lambda *a: calls.append(1) or backward(*a))
    with mode():
        y = floats(mt.convert(kind(I, H))(torch.ones(B, I)))[0]
    if y.requires_grad:
        y.sum().backward()
    assert len(calls) == (0 if _internals.LIBRARY else 1 + y.requires_grad)


@pytest.mark.parametrize(
    "change",
    [
        lambda lstm, x, h: lstm(x.transpose(0, 1), (h, h)),
        lambda lstm, x, h: lstm(x._neg_view(), (h, h)),
        lambda lstm, x, h: lstm(x[1:], (h, h)),
        lambda lstm, x, h: lstm(x, (h, h[:1].expand_as(h))),
        lambda lstm, x, h: lstm(x, [h, -h]),
        lambda lstm, x, h: lstm(x),
        lambda lstm, x, h: setattr(lstm, "batch_first", True) or lstm(x, (h, h)),
        lambda lstm, x, h: lstm.train()(x, (h, h)),
        torch.enable_grad()(lambda lstm, x, h: lstm(x, (h, h))),
    ],
)
def test_a_call_that_is_nearly_a_repeat(change, target):
    def use(lstm, draw):
        x, h = draw.constant(B, B, I), draw.constant(2, B, H)
        with torch.no_grad():
            return change(warmed(lstm.eval(), x, (h, h)), x, h)

    compare(nn.LSTM(I, H, 2, dropout=1.0), use, target)


def test_a_frozen_module_is_thawed():
    def use(cell, draw):
        x = draw.constant(B, I)
        warmed(cell.requires_grad_(False), x)
        return cell(draw(B, I)), cell.requires_grad_()(x)

    compare(nn.GRUCell(I, H), use)


def test_a_cell_gains_a_bias_and_a_weight_is_shadowed():
    @torch.no_grad()
    def use(cell, draw):
        x = draw.constant(B, I)
        warmed(cell, x).bias_hh = nn.Parameter(draw.constant(3 * H))
        with_bias = cell(x)
        cell.bias_ih = nn.Parameter(draw.constant(3 * H))
        vars(warmed(cell, x))["weight_ih"] = draw.constant(3 * H, I)
        return with_bias, cell(x)

    compare(nn.GRUCell(I, H, bias=False), use)


@torch.no_grad()
def test_wrong_arguments_are_still_refused():
    x, h = torch.ones(B, I), torch.ones(B, H)
    cell = warmed(mt.LSTMCell(I, H), x, (h, h))
    states = [(h, h[1:]), (h,), (h, None)]
    for arguments in [(x.double(), (h, h)), (0, (h, h)), *[(x, state) for state in states]]:
        with pytest.raises((RuntimeError, TypeError), match="input|hx|hidden"):
            cell(*arguments)


@torch.no_grad()
@needs_torchscript
def test_modes_and_transforms_that_begin_later_see_the_call():
    x = torch.ones(B, I)
    cell = warmed(mt.GRUCell(I, H), x)
    with Recorder() as recorder:
        cell(x)
    assert len(recorder.calls) == 1
    assert "metalrnn::rnn" in str(torch.jit.trace(cell, x).graph)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        cell(forward_ad.make_dual(x, x))


@torch.no_grad()
def test_nothing_of_a_stream_is_kept_alive():
    x = torch.ones(T, B, I)
    lstm = warmed(mt.LSTM(I, H), x)
    references = [weakref.ref(thing) for thing in (x, lstm, lstm.weight_hh_l0.untyped_storage())]
    del x, lstm
    assert not any(reference() is not None for reference in references)
