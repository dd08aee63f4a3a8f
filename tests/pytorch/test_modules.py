"""Every option and form of input, against torch.nn in float64."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import metalrnn as mr
import metalrnn.torch as mt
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
    map_state,
    plain_call,
)

layers = pytest.mark.parametrize("kind", LAYERS)
every_kind = pytest.mark.parametrize("kind", LAYERS + CELLS)
DEEP = {"num_layers": 2, "bidirectional": True}


@layers
@pytest.mark.parametrize(
    "options", [{}, DEEP | {"batch_first": True}, {"num_layers": 3, "bias": False}], ids=str
)
def test_layers_match_torch(kind, options, target):
    compare(kind(I, H, **options), plain_call, target)


def test_projection_narrows_h_but_not_c(target):
    compare(nn.LSTM(3, 6, proj_size=2, **DEEP), plain_call, target)


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize("bias", [True, False])
def test_cells_match_torch(kind, bias, target):
    compare(kind(I, H, bias), plain_call, target)


@pytest.mark.parametrize("name", ["bias_ih", "bias_hh"])
def test_a_cell_may_lose_one_bias(name):
    cell = nn.GRUCell(I, H)
    setattr(cell, name, None)
    compare(cell, plain_call)


@every_kind
def test_float64_is_computed_in_float64(kind):
    compare(kind(I, H), plain_call, dtype="float64")


@every_kind
def test_no_state_is_a_zero_state(kind, target):
    shape = (B, I) if kind in CELLS else (T, B, I)
    compare(kind(I, H), lambda module, draw: module(draw(*shape)), target)


@every_kind
def test_unbatched_input(kind, target):
    module, shape = (kind(I, H), (I,)) if kind in CELLS else (kind(I, H, batch_first=True), (T, I))
    compare(module, lambda module, draw: module(draw(*shape), draw.state(module)), target)


@every_kind
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_matches_torch(kind, mode, target):
    module = kind(I, H)
    ours = target.convert(module)
    with mode():
        got = plain_call(ours, Draw(home=target.home))
    assert not any(tensor.requires_grad for tensor in floats(got))
    assert_tensors_close(got, plain_call(module.double(), Draw(torch.float64)))


@layers
def test_every_argument_may_be_an_offset_stepped_or_expanded_view(kind, target):
    def use(module, draw):
        x = draw(I + 1, 2 * T, B + 2)[1:, 1::2, 2:].permute(1, 2, 0)
        state = map_state(lambda part: part[1, 1:].expand(4, B, H), draw.state(module, B + 1))
        return module(x, state)

    compare(kind(I, H, **DEEP), use, target)


@pytest.mark.parametrize("offset", [1, 2, 3])
def test_contiguous_views_at_any_offset(offset, target):
    def shifted(tensor):
        return torch.cat([tensor.new_ones(offset), tensor.flatten()])[offset:].view(tensor.shape)

    def use(module, draw):
        weights = {name: shifted(weight) for name, weight in module.named_parameters()}
        arguments = shifted(draw(T, B, I)), map_state(shifted, draw.state(module, B))
        return torch.func.functional_call(module, weights, arguments)

    compare(nn.LSTM(I, H), use, target)


def test_a_lazily_negated_input_is_negative(target):
    def use(module, draw):
        return module(torch.view_as_complex(draw(T, B, I, 2)).conj().imag)

    compare(nn.LSTM(I, H), use, target)


def test_cpu_tensors_are_not_written_and_can_still_be_resized():
    module, x = mt.LSTM(I, H), torch.randn(T, B, I)
    before = x.clone()
    module(x)[0].sum().backward()
    assert torch.equal(x, before)
    x.resize_(2 * T, B, I)
    module.weight_hh_l0.untyped_storage().resize_(0)  # as sharded training does between steps
    with pytest.raises(RuntimeError, match="storage has been freed"):
        module(before)


@layers
def test_no_steps_give_an_empty_output_and_the_initial_state(kind, target):
    module, draw = target.convert(kind(5, 6)), Draw(home=target.home)
    state = draw.state(module, 10)
    y, final = module(draw(0, 10, 5), state)
    assert y.shape == (0, 10, 6)
    assert_tensors_close(final, state)
    sum(part.sum() for part in floats(final)).backward()
    assert all((part.grad == 1).all() for part in floats(state))
    assert not any(weight.grad.any() for weight in module.parameters())


@every_kind
def test_an_empty_batch_works(kind, target):
    module, shape = kind(I, H), (0, I) if kind in CELLS else (T, 0, I)
    ours = target.convert(module)
    got = floats(ours(torch.empty(shape, device=target.home)))
    assert [t.shape for t in got] == [t.shape for t in floats(module(torch.empty(shape)))]
    got[0].sum().backward()
    assert not any(weight.grad.any() for weight in ours.parameters())


@layers
def test_a_nan_stays_in_its_row_and_an_infinity_makes_none(kind, target):
    x = torch.randn(T, B, I, device=target.home)
    x[2, 1, 0], x[1, 2, 3] = torch.nan, torch.inf
    expected = torch.zeros(T, B, H, dtype=torch.bool)
    expected[2:, 1] = True
    assert torch.equal(target.convert(kind(I, H))(x)[0].isnan().cpu(), expected)


@layers
@pytest.mark.parametrize("form", [list, torch.tensor, lambda n: torch.tensor(n).int().numpy()])
def test_lengths_match_packing(kind, form, target):
    lengths = [2, 5, 3]

    def use(module, draw):
        x = draw(B, T, I).clone()
        x[0, 2:] = torch.nan
        return module(x, draw.state(module, B), lengths=form(lengths))

    def packed(module, draw):
        x = pack_padded_sequence(draw(B, T, I), lengths, batch_first=True, enforce_sorted=False)
        y, state = module(x, draw.state(module, B))
        return pad_packed_sequence(y, batch_first=True)[0], state

    compare(kind(I, H, batch_first=True, **DEEP), use, target, expected=packed)


def test_a_row_of_length_zero_keeps_its_state(target):
    module, draw = target.convert(nn.GRU(I, H)), Draw(home=target.home)
    h0 = draw.state(module, B)
    y, h = module(draw(T, B, I), h0, lengths=torch.tensor([T, 0, 1], device=target.home))
    assert not y[:, 1].any() and y[:, 0].all()
    assert torch.equal(h[:, 1], h0[:, 1])


def test_unbatched_input_takes_a_plain_length_and_flat_resets():
    module, x = mt.GRU(I, H), torch.randn(T, I)
    y, h = module(x, lengths=4, resets=[False, True, False, False, False])
    assert_tensors_close((y[1:4], h), module(x[1:4]))


def test_the_output_may_be_edited_in_place_before_backward(target):
    def use(module, draw):
        return module(draw(B, T, I))[0].mul_(2)

    compare(nn.GRU(I, H, batch_first=True), use, target)


def test_no_compile_for_a_new_length_or_batch(target):
    module = target.convert(nn.LSTM(I, H))
    shapes = [(steps, rows, I) for steps, rows in [(9, 3), (10, 3), (11, 3), (12, 3)]]
    module(torch.randn(shapes[0], device=target.home))
    with mr.profile() as profile:
        for shape in shapes[1:]:
            module(torch.randn(shape, device=target.home))
    assert profile.launches and not profile.compiles


@every_kind
def test_torchs_own_kernels_are_never_called(kind):
    module = mt.convert(kind(I, H))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        floats(plain_call(module, Draw()))[0].sum().backward()
    called = " ".join(e.key for e in profile.key_averages() if not e.key.startswith("metalrnn::"))
    assert "aten::sum" in called
    assert not any(word in called for word in ("lstm", "gru", "rnn", "mm", "linear", "sigmoid"))


def test_the_same_seed_gives_torchs_initial_weights():
    torch.manual_seed(3)
    ours = mt.LSTM(I, H, 2)
    torch.manual_seed(3)
    assert all(map(torch.equal, ours.parameters(), nn.LSTM(I, H, 2).parameters()))


@pytest.mark.parametrize(
    "module",
    [nn.RNN(I, H, 2, "relu", batch_first=True, bidirectional=True), nn.RNNCell(I, H, True, "relu")],
    ids=["layers", "cell"],
)
def test_relu(module, target):
    compare(module, plain_call, target)


def test_an_unknown_nonlinearity_is_refused_as_by_torch():
    with pytest.raises(ValueError, match="Unknown nonlinearity"):
        mt.RNN(I, H, nonlinearity="gelu")
    with pytest.raises(RuntimeError, match="Unknown nonlinearity: gelu"):
        mt.RNNCell(I, H, nonlinearity="gelu")(torch.ones(I))
