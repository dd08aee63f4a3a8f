"""A program serves many calls, and must serve only those that it was planned for."""

import contextlib
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import metalrnn as mr
import metalrnn.torch as mt
from metalrnn.backend import network, preference
from tests.pytorch.support import B, H, I, T, assert_matches_torch, floats, map_state, plain_call


def warmed(module, *arguments):
    for _ in range(3):
        floats(module(*arguments))[0].sum().backward()
    module.zero_grad()
    return module


@pytest.mark.parametrize(
    "module",
    [
        nn.LSTM(I, H, 2, proj_size=2, bidirectional=True, batch_first=True),
        nn.GRU(I, H, 2, bias=False),
        nn.LSTMCell(I, H),
    ],
    ids=str,
)
def test_each_call_has_its_own_results_and_gradients(module, home):
    assert_matches_torch(module, lambda m, draw: [plain_call(m, draw) for _ in range(4)], home)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_each_call_has_its_own_lengths_in_either_form(kind, home):
    """T and B are equal, so only the module's options tell the two forms' axes apart."""

    def call(module, x, state, lengths, packs):
        if not packs and isinstance(module, mt.LSTM | mt.GRU):
            return module(x, state, lengths=lengths)
        y, final = module(pack_padded_sequence(x, lengths, True, enforce_sorted=False), state)
        return pad_packed_sequence(y, batch_first=True)[0], final

    def use(module, draw):
        results = []
        for packs in (True, False):
            for lengths in ([4, 2, 1, 3], [1, 4, 4, 2], [3, 1, 4, 1], [4, 4, 4, 4], [2, 2, 3, 4]):
                results.append(call(module, draw(4, 4, 7), draw.state(module, 4), lengths, packs))
            results.append(module(draw(4, 4, 7), draw.state(module, 4)))
        return results

    assert_matches_torch(kind(7, H, 2, batch_first=True, bidirectional=True), use, home)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.numpy, lambda r: r.T.contiguous().T])
def test_each_call_has_its_own_resets_or_none(kind, form):
    def call(module, x, state, resets):
        if isinstance(module, mt.LSTM | mt.GRU):
            return module(x, state, resets=form(resets))
        outputs = []
        for step, keep in zip(x.split(1, 1), ~resets.T[..., None], strict=True):
            y, state = module(step, map_state(keep.mul, state))
            outputs.append(y)
        return torch.cat(outputs, 1), state

    def use(module, draw):
        results = []
        for _ in range(6):
            arguments = draw(B, T, I), draw.state(module, B)
            for _ in range(2):
                results.append(call(module, *arguments, draw.constant(B, T) > 0.5))
            results += module(*arguments), module(*arguments)
        return results

    assert_matches_torch(kind(I, H, 2, batch_first=True), use)


def test_unbatched_lengths_through_every_grad_mode(home):
    def use(gru, draw):
        results = []
        for mode in (torch.inference_mode, torch.enable_grad, torch.no_grad, torch.enable_grad):
            for length in (2, 4, 3):
                x = draw(T, I)
                with mode():
                    y, h = gru(x, lengths=length) if isinstance(gru, mt.GRU) else gru(x[:length])
                    results += [y[:length], h]
        return results

    assert_matches_torch(nn.GRU(I, H, bidirectional=True), use, home)


def test_a_later_call_checks_its_lengths_and_keeps_their_values(gpu_home):
    lstm, x = (
        mt.LSTM(I, H, device=gpu_home),
        torch.randn(T, B, I, device=gpu_home, requires_grad=True),
    )
    lengths = torch.tensor([2, 5, 3], dtype=torch.int32)
    want = [torch.autograd.grad(lstm(x, lengths=lengths)[0].sum(), x)[0] for _ in range(3)]
    y, _ = lstm(x, lengths=lengths)
    lengths[1] = T + 1
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], want[0])
    with pytest.raises(ValueError, match="got 6 for row 1"):
        lstm(x, lengths=lengths)


@pytest.mark.parametrize("lengths", [None, [2, 5, 3]])
def test_a_later_call_plans_nothing_and_launches_as_the_first_call(gpu_home, monkeypatch, lengths):
    def kernels():
        with mr.profile() as profile:
            lstm(x, lengths=lengths)[0].sum().backward()
        return profile.kernels

    lstm, x = mt.LSTM(I, H, 2, device=gpu_home), torch.randn(T, B, I, device=gpu_home)
    mt.GRUCell(I, H, device=gpu_home)(x[0])  # the self-check's launches do not count
    first, *_ = [kernels() for _ in range(3)]
    monkeypatch.setattr(network, "plan", None)
    assert kernels() == first


def test_every_alignment_of_input_and_weights(home):
    @torch.no_grad()
    def use(gru, draw):
        outputs = []
        for row in draw.constant(7, T * B * I + 1):
            outputs.append(gru(row[1:].view(T, B, I)))
        for skew in range(4):
            gru.weight_hh_l0.data = draw.constant(3 * H * H + skew)[skew:].view(3 * H, H)
            outputs.append(gru(row[1:].view(T, B, I)))
        return outputs

    assert_matches_torch(nn.GRU(I, H), use, home)


def test_one_tensor_given_twice_and_then_two(home):
    def use(cell, draw):
        x, h, c = draw(B, I), draw(B, H), draw(B, H)
        return warmed(cell, x, (h, h))(x, (h, c))

    assert_matches_torch(nn.LSTMCell(I, H), use, home)


def test_gradients_of_other_layouts_and_other_subsets(home):
    def use(lstm, draw):
        x, found = draw(T, B, I), []
        warmed(lstm, x)
        for output, grad, sources in [
            (0, draw.constant(T, B, H), [x]),
            (0, draw.constant(H, B, T).permute(2, 1, 0), [x]),
            (0, draw.constant(T, B, H)._neg_view(), [x]),
            (0, draw.constant(T, B, H), [lstm.weight_hh_l0]),
            (1, draw.constant(1, B, H), [x]),
            (2, draw.constant(1, B, H), [x]),
        ]:
            found += torch.autograd.grad(floats(lstm(x))[output], sources, grad)
        return found

    assert_matches_torch(nn.LSTM(I, H), use, home)


@pytest.mark.parametrize("moved", ["inputs", "activations"])
def test_saved_tensors_that_come_back_in_another_layout(moved, home):
    def transposed(tensor):
        is_input = tensor.shape[-1] <= 4 * H
        if is_input != (moved == "inputs"):
            return tensor
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)

    def use(lstm, draw):
        x = draw(T, B, I)
        for _ in range(3):
            torch.autograd.backward(floats(results := lstm(x)), floats(results))
        hooks = torch.autograd.graph.saved_tensors_hooks(transposed, lambda tensor: tensor)
        with hooks if isinstance(lstm, mt.LSTM) else contextlib.nullcontext():
            return lstm(x)

    assert_matches_torch(nn.LSTM(I, H), use, home)


def test_a_preference_is_followed(gpu_home):
    x = torch.randn(T, B, I, device=gpu_home)
    lstm = warmed(mt.LSTM(I, H, device=gpu_home), x)
    with mr.profile() as whole:
        want = lstm(x)
    with mr.profile() as cut, preference.preferring(preference.SHORT_LAUNCHES):
        got = lstm(x)
    assert cut.launches > whole.launches and torch.equal(got[0], want[0])


def test_a_program_keeps_no_tensor_alive(home):
    x = torch.ones(T, B, I, device=home)
    lstm = warmed(mt.LSTM(I, H, device=home), x)
    things = x.untyped_storage(), lstm.weight_hh_l0.untyped_storage(), lstm(x)[0].untyped_storage()
    references = [*map(weakref.ref, things)]
    del x, lstm, things
    assert not any(reference() is not None for reference in references)


def test_saved_activations_that_come_back_in_another_type(home):
    def use(lstm, draw):
        x = draw(T, B, I)
        warmed(lstm, x)

        def widened(tensor):
            return tensor.double() if tensor.shape[-1] > 4 * H else tensor

        hooks = torch.autograd.graph.saved_tensors_hooks(widened, lambda tensor: tensor)
        with hooks if isinstance(lstm, mt.LSTM) else contextlib.nullcontext():
            y, _ = lstm(x)
        return torch.autograd.grad(y.sum(), x)

    assert_matches_torch(nn.LSTM(I, H), use, home)


@pytest.mark.parametrize("freed", ["x", "weight"])
def test_a_later_call_refuses_a_freed_storage(freed):
    x = torch.ones(T, B, I)
    lstm = warmed(mt.LSTM(I, H), x)
    (x if freed == "x" else lstm.weight_hh_l0).untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage has been freed"):
        lstm(x)


def test_large_results_on_the_cpu_with_torchs_threads_and_then_without(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))

    def use(lstm, draw):
        results = []
        for threads, split in (2, "rows"), (1, "serial"):
            torch.set_num_threads(threads)
            with mr.profile() as profile:
                for _ in range(4):
                    x = draw(21, 19, 33)
                    y, _ = lstm(x, draw.state(lstm, 21))
                    results += y, *torch.autograd.grad(y, [x, *lstm.parameters()], y.detach())
            splits = {name.rpartition("_")[2] for _, name in profile.kernels}
            assert splits == ({split} if isinstance(lstm, mt.LSTM) else set())
        return [result.detach() for result in results]

    assert_matches_torch(nn.LSTM(33, 70, 2, batch_first=True, bidirectional=True), use)
