"""Whatever watches a call, and whatever happens to its tensors' memory, the numbers are right."""

import contextlib
import copy
import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.overrides import TorchFunctionMode

import metalrnn.torch as mt
from tests.pytorch.support import (
    CELLS,
    LAYERS,
    B,
    H,
    I,
    T,
    assert_matches_torch,
    assert_tensors_close,
    compare,
    floats,
    needs_torchscript,
    plain_call,
)


@pytest.mark.parametrize("earlier_calls", [0, 3])
@pytest.mark.parametrize("pre_dispatch", [False, True])
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRUCell])
def test_a_graph_from_make_fx_computes_on_new_input(kind, grad, pre_dispatch, earlier_calls):
    theirs, (x, new) = kind(I, H), torch.randn(2, T, I)
    ours = mt.convert(copy.deepcopy(theirs))
    with torch.set_grad_enabled(grad):
        for _ in range(earlier_calls):
            ours(x)
        graph = make_fx(lambda x: ours(x), pre_dispatch=pre_dispatch)(x)
        assert_tensors_close(graph(new), theirs(new))


def test_a_function_mode_sees_the_operator():
    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **(kwargs or {}))

    lstm, x, seen = mt.LSTM(I, H), torch.randn(T, B, I), []
    want = [lstm(x) for _ in range(3)][-1]
    with Watch():
        assert_tensors_close(lstm(x), want)
    assert "metalrnn.rnn.default" in seen


def test_a_default_device_does_not_move_the_results():
    def use(lstm, draw):
        x, state = draw(T, B, I), draw.state(lstm, B)
        packed = pack_padded_sequence(x, [5, 2, 4], enforce_sorted=False)
        with torch.device("meta") if isinstance(lstm, mt.LSTM) else contextlib.nullcontext():
            return lstm(x, state), lstm(packed, state)

    compare(nn.LSTM(I, H), use)


@pytest.mark.parametrize("traced_on", [[3, 3], [4, 2]])
@pytest.mark.parametrize("lengths", [[3, 3], [4, 2], [5, 1], [2, 2, 2], [4, 3, 1]])
@needs_torchscript
def test_a_trace_of_packed_input_holds_no_sizes(traced_on, lengths):
    class Model(nn.Module):
        def __init__(self, lstm):
            super().__init__()
            self.lstm = lstm

        def forward(self, data, batch_sizes):
            y, state = self.lstm(PackedSequence(data, batch_sizes))
            return y.data, *state

    def packed(lengths):
        return pack_padded_sequence(torch.randn(5, len(lengths), I), lengths)[:2]

    theirs, given = Model(nn.LSTM(I, H, bidirectional=True)), packed(lengths)
    trace = torch.jit.trace(mt.convert(copy.deepcopy(theirs)), packed(traced_on))
    assert_tensors_close(trace(*given), theirs(*given))


def test_make_fx_follows_the_lengths_of_packed_input():
    theirs = nn.GRU(I, H)
    ours = mt.convert(copy.deepcopy(theirs))
    first, second = (pack_padded_sequence(torch.randn(4, 3, I), n) for n in ([4, 3, 1], [4, 2, 2]))
    graph = make_fx(lambda data, sizes: ours(PackedSequence(data, sizes))[1])(*first[:2])
    assert_tensors_close(graph(*second[:2]), theirs(second)[1])


def test_another_thread_may_replace_the_weights_memory_during_calls():
    gru, x = mt.GRU(256, 512), torch.randn(3, 2, 256)
    with torch.no_grad():
        want = gru(x)[0]
    stop = threading.Event()

    def replace():
        while not stop.is_set():
            for weight in gru.parameters():
                weight.data = torch.cat([torch.zeros(1), weight.data.flatten()])[1:].view_as(weight)
                weight.data = weight.data.clone()

    thread, usual = threading.Thread(target=replace), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        with torch.no_grad():
            assert all(torch.equal(gru(x)[0], want) for _ in range(100))
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(usual)


@pytest.mark.parametrize("left", [0, 0.5, 0.99])
@pytest.mark.parametrize("what", ["weights", "x", "state", "lengths", "resets", "gradient"])
def test_a_storage_too_small_for_its_view_is_refused(what, left, target):
    gru = target.convert(nn.GRU(I, H))
    flat = nn.utils.parameters_to_vector(gru.parameters()).detach()
    nn.utils.vector_to_parameters(flat, gru.parameters())
    shapes = {"x": (T, B, I), "state": (1, B, H), "gradient": (T, B, H)}
    given = {name: torch.ones(shape, device=target.home) for name, shape in shapes.items()}
    given |= {"weights": flat, "lengths": torch.tensor([2, 5, 3]), "resets": torch.ones(T, B) < 0}

    def both_passes():
        y, _ = gru(given["x"], given["state"], lengths=given["lengths"], resets=given["resets"])
        torch.autograd.grad(y, gru.weight_hh_l0, given["gradient"])

    for _ in range(3):
        both_passes()
    storage = given[what].untyped_storage()
    storage.resize_(int(left * storage.nbytes()))
    with pytest.raises(RuntimeError, match="storage"):
        both_passes()


def test_a_hook_that_scales_by_the_largest_saved_value_meets_no_garbage(target):
    def scaled(tensor):
        if not tensor.is_floating_point():
            return tensor, 1
        scale = tensor.abs().max().clamp(min=1).log2().ceil().exp2()
        assert scale < 1000
        return tensor / scale, scale

    def use(lstm, draw):
        x = pack_padded_sequence(draw(20, 21, 16), [*range(20, 0, -1), 1])
        lstm(
            torch.full((20, 21, 16), torch.nan, dtype=draw.dtype, device=draw.home)
        )  # dirties memory
        with torch.autograd.graph.saved_tensors_hooks(scaled, lambda pair: pair[0] * pair[1]):
            return lstm(x, draw.state(lstm, 21))

    compare(nn.LSTM(16, 32, 2), use, target)


@pytest.mark.parametrize("kind", LAYERS + CELLS)
def test_sizes_may_be_numpys_integers(kind, target):
    for size in np.int64, int:
        module = kind(13, 11)
        module.input_size, module.hidden_size = size(13), size(11)
        compare(module, plain_call, target)
    assert mt.GRUCell(np.int64(5), np.int32(4))(torch.ones(5)).shape == (4,)


@pytest.mark.parametrize("steps", [T, 6000])
@pytest.mark.parametrize("grad", [False, True])
def test_results_and_gradients_are_torchs_own_in_every_call(steps, grad):
    lstm, x = mt.LSTM(60, 64), torch.randn(steps, 1, 60, requires_grad=True)
    for _ in range(4):
        with torch.set_grad_enabled(grad):
            results = floats(lstm(x))
        if grad:
            results += torch.autograd.grad(results[0].sum(), [x, *lstm.parameters()])
        for result in map(torch.detach, results):
            assert result.resize_(2 * result.numel()).untyped_storage().resizable()


def test_results_from_another_backend_are_torchs_own(gpu):
    y, _ = mt.GRU(I, H, backend=gpu)(torch.ones(T, B, I))
    assert y.untyped_storage().resizable()


@pytest.mark.parametrize("sizes", [(10, 0), (0, 7)])
def test_a_size_of_zero(sizes, target):
    compare(nn.GRUCell(*sizes), plain_call, target)


def test_weights_in_any_layout(home):
    def use(lstm, draw):
        weights = {n: draw(*w.shape[::-1], 2)[..., 1].t() / 3 for n, w in lstm.named_parameters()}
        weights["bias_hh_l0"] = draw(1).expand(4 * H)
        weights["bias_ih_l0"] = draw(4 * H)._neg_view()
        return torch.func.functional_call(lstm, weights, draw(T, B, I))

    assert_matches_torch(nn.LSTM(I, H), use, home)
