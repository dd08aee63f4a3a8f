"""Gradients that are missing, repeated, transformed or not wanted; dropout; mixed precision."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import metalrnn as mr
import metalrnn.torch as mt
from metalrnn.backend.cpu import threads
from tests.pytorch.support import (
    CELLS,
    LAYERS,
    B,
    Draw,
    H,
    I,
    T,
    assert_tensors_close,
    compare,
    floats,
    observe,
    plain_call,
)


@pytest.mark.parametrize("used", ["y", "h", "c", "hc", "yc"])
def test_any_subset_of_the_results_may_have_gradients(used, target):
    def use(lstm, draw):
        results = dict(zip("yhc", floats(plain_call(lstm, draw)), strict=True))
        return [results[name] for name in used]

    compare(nn.LSTM(I, H, 2), use, target)


@pytest.mark.parametrize("kind", LAYERS + CELLS)
def test_sums_send_back_stride_zero_gradients(kind, target):
    compare(kind(I, H), lambda *a: [part.sum() for part in floats(plain_call(*a))], target)


def test_lazy_zero_and_sparse_gradients():
    def use(gru, draw):
        y, h = plain_call(gru, draw)
        return y.sgn(), h.gather(2, torch.ones(1, B, 2, dtype=torch.long), sparse_grad=True)

    def dense(gru, draw):
        y, h = plain_call(gru, draw)
        return y.sign(), h[..., [1, 1]]

    compare(nn.GRU(I, H), use, expected=dense)


@pytest.mark.parametrize("frozen", ["weight", "bias_ih", "_l0", "hh_l1", "_"])
def test_frozen_parameters_get_no_gradient(frozen, target):
    lstm = nn.LSTM(I, H, 2)
    for name, weight in lstm.named_parameters():
        weight.requires_grad_(frozen not in name)
    compare(lstm, plain_call, target)


@pytest.mark.parametrize(
    ("kind", "options"), [(nn.LSTM, {}), (nn.LSTM, {"proj_size": H - 1}), (nn.GRU, {})]
)
def test_each_parameter_trains_alone_on_the_cpu(kind, options, spoiled_scratch):
    """The backward pass gathers only what the wanted gradients read. The rest is NaN here."""
    module = kind(I, H, bidirectional=True, **options)
    for weight in module.parameters():
        module.requires_grad_(False)
        weight.requires_grad_(True)
        compare(module, plain_call)


def test_no_backward_pass_runs_in_frozen_layers_below_all_that_is_wanted():
    def use(lstm, draw):
        return lstm(draw.constant(T, B, I))

    lstm = nn.LSTM(I, H, 3)
    for weight in lstm.all_weights[0] + lstm.all_weights[2]:
        weight.requires_grad_(False)
    with mr.profile() as profile:
        compare(lstm, use)
    assert sum(n for (_, kernel), n in profile.kernels.items() if "backward" in kernel) == 2


@pytest.mark.parametrize("frozen", ["_", "_l0"])
def test_frozen_parameters_save_launches(frozen, gpu):
    def backward_launches(lstm):
        y, _ = lstm(torch.randn(T, B, I, requires_grad=frozen == "_"))
        with mr.profile() as profile:
            y.sum().backward()
        return profile.launches

    lstm = mt.LSTM(I, H, 2, backend=gpu)
    in_full = backward_launches(lstm)
    for name, weight in lstm.named_parameters():
        weight.requires_grad_(frozen not in name)
    assert backward_launches(lstm) < in_full


@pytest.mark.parametrize("wanted", ["nothing", "h", "c"])
def test_inputs_that_want_no_gradient(wanted, target):
    def use(lstm, draw):
        state = [(draw if name == wanted else draw.constant)(2, B, H) for name in "hc"]
        return lstm(draw.constant(T, B, I), state)

    lstm = nn.LSTM(I, H, 2)
    lstm.weight_ih_l0.requires_grad_(False)
    compare(lstm, use, target)


@pytest.mark.parametrize("kind", LAYERS)
def test_backward_twice_with_other_calls_between(kind, target):
    def use(module, draw):
        results = plain_call(module, draw)
        results[0].sum().backward(retain_graph=True)
        return results, plain_call(module, draw)

    compare(kind(I, H, 2), use, target)


def test_an_input_written_before_backward_is_refused():
    x = torch.randn(T, B, I)
    y, _ = mt.LSTM(I, H)(x)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_training_keeps_no_copy_of_the_input_or_output_and_lets_go_after_backward():
    lstm, x, kept = mt.LSTM(I, H), torch.randn(T, B, I), []

    def pack(tensor):
        kept.append(weakref.ref(tensor))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        y, _ = lstm(x)
    given = {tensor.data_ptr() for tensor in (x, *lstm.parameters())}
    (activations,) = [ref for ref in kept if ref().data_ptr() not in given]
    assert activations().numel() <= 6 * T * B * H
    y.sum().backward()
    assert activations() is None


def test_saved_tensors_may_come_back_in_another_layout(target):
    def scatter(tensor):
        return torch.stack([tensor, tensor], -1)[..., 1]

    def use(lstm, draw):
        with torch.autograd.graph.saved_tensors_hooks(scatter, lambda tensor: tensor):
            return plain_call(lstm, draw)

    compare(nn.LSTM(I, H, 2), use, target, expected=plain_call)


def test_a_forward_mode_tangent_is_refused_rather_than_dropped():
    with torch.no_grad(), forward_ad.dual_level():
        x = forward_ad.make_dual(torch.randn(B, I), torch.ones(B, I))
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            mt.GRUCell(I, H)(x)


def test_func_grad_vmap_and_jacrev():
    lstm, x = nn.LSTM(I, H, 2).double(), torch.randn(2, T, B, I).double()
    weights = dict(lstm.named_parameters())

    def loss(weights, x):
        return torch.func.functional_call(lstm, weights, x)[0].square().sum()

    def last(x):
        return lstm(x)[1][0][-1, 0]

    each = [torch.autograd.grad(loss(weights, sample), list(weights.values())) for sample in x]
    jacobian = torch.autograd.functional.jacobian(last, x[0])
    mt.convert(lstm)
    per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, x)
    assert_tensors_close(per_sample, [torch.stack(g) for g in zip(*each, strict=True)], "float64")
    assert_tensors_close(torch.func.jacrev(last)(x[0]), jacobian, "float64")


def test_dropout_follows_the_seed_and_differs_between_calls(target):
    lstm = target.convert(nn.LSTM(5, 5, 2, batch_first=True, dropout=0.5, bidirectional=True))
    x, runs = torch.randn(1, 4, 5, device=target.home), []
    for _ in range(2):
        torch.manual_seed(7)
        runs.append(torch.stack([lstm(x)[0] for _ in range(3)]))
    assert torch.equal(*runs)
    assert len(runs[0].unique(dim=0)) == 3


def test_dropout_is_off_in_eval_also_for_a_shape_met_in_training(target):
    def use(lstm, draw):
        x = draw(10, 5, 2)
        lstm(x[:3].detach())
        return lstm.eval()(x), lstm(x[:3])

    compare(nn.LSTM(2, 4, 2, batch_first=True, dropout=0.1), use, target)


def test_full_dropout_matches_torch(target):
    compare(nn.GRU(I, H, 2, dropout=1.0), plain_call, target)


@pytest.mark.parametrize("kind", LAYERS)
def test_gradients_pass_through_the_dropout_mask(kind):
    module = mt.convert(kind(4, 4, 3, dropout=0.5)).double()

    def reseeded(x):
        torch.manual_seed(1)
        return module(x)[0]

    assert torch.autograd.gradcheck(reseeded, torch.randn(3, 2, 4).double().requires_grad_())


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_repeats_the_dropout_mask(reentrant, target):
    def gradients(wrap):
        torch.manual_seed(5)
        lstm = target.convert(nn.LSTM(I, H, 2, dropout=0.5))
        return observe(
            lstm, lambda m, draw: wrap(lambda x: m(x)[0], draw(T, B, I)), home=target.home
        )

    got = gradients(lambda function, x: checkpoint(function, x, use_reentrant=reentrant))
    assert_tensors_close(got, gradients(lambda function, x: function(x)))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRUCell])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_modules_compute_in_float32_and_round_once(kind, dtype, target):
    def rounded_call(module, draw):
        draw.dtype = dtype
        x, state = draw(B, I), draw.state(module, *[B] * (kind in CELLS))
        cast = next(module.parameters()).dtype
        results = module(*torch.utils._pytree.tree_map(lambda t: t.to(cast), (x, state)))
        return [result.to(dtype) for result in floats(results)]

    module = kind(I, H).to(dtype)
    half = target.convert(module)
    got = observe(half, rounded_call, home=target.home)
    want = observe(target.convert(module).float(), rounded_call, home=target.home)
    assert all(torch.equal(a, b.to(dtype)) for a, b in zip(floats(got), floats(want), strict=True))
    assert floats(half(floats(got)[0].new_ones(B, I)))[0].dtype == dtype


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRUCell])
def test_autocast_input_is_computed_in_float32(kind, target):
    def use(module, draw):
        with torch.autocast(target.home, torch.bfloat16):
            return module(draw(B, 3).bfloat16())

    def expected(module, draw):
        return module(draw.constant(B, 3).bfloat16().double())

    module = kind(3, 4)
    got, (grad_x, *grads) = observe(target.convert(module), use, home=target.home)
    assert floats(got)[0].dtype == torch.float32 and grad_x.any()
    assert_tensors_close((got, grads), observe(module.double(), expected, torch.float64))


def test_both_passes_follow_torchs_thread_count(monkeypatch):
    counts, count_for, before = [], threads.count_for, torch.get_num_threads()
    monkeypatch.setattr(threads, "count_for", lambda team: counts.append(count_for(team)) or 1)
    torch.set_num_threads(7)
    try:
        mt.LSTM(64, 64)(torch.ones(50, 16, 64))[0].sum().backward()
    finally:
        torch.set_num_threads(before)
    assert len(counts) >= 2 and set(counts) == {7}


def test_threads_sharing_a_module_get_the_serial_results(target):
    lstm = target.convert(nn.LSTM(I, H, 2))

    def gradient(x):
        return torch.autograd.grad(lstm(x)[0].square().sum(), lstm.weight_hh_l0)[0]

    inputs = [Draw(home=target.home).constant(T, B, I) * scale for scale in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(gradient, inputs), map(gradient, inputs)))
