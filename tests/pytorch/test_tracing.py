"""The registered operators, and everything that reaches the kernels through them."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import metalrnn.torch as mt
from tests.pytorch.support import (
    B,
    Draw,
    H,
    I,
    Recorder,
    T,
    assert_tensors_close,
    compare,
    needs_torchscript,
    plain_call,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")


class Tagger(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.before, self.after = nn.Linear(I, I), nn.Linear(2 * H, 2)
        self.rnn = nn.LSTM(I, H, 2, batch_first=True, bidirectional=True, **options)

    def forward(self, x):
        y, (_, c) = self.rnn(self.before(x).tanh())
        return self.after(y).sin(), c.cos()


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def eager(model, draw):
    return model(draw(B, T, I))


def ragged_call(module, draw):
    resets = draw.constant(B, T) > 0
    return module(draw(B, T, I), draw.state(module, B), lengths=[2, 5, 0], resets=resets)


@pytest.mark.parametrize(
    ("module", "use"),
    [
        (nn.LSTM(I, H, 2, True, True, 0.5, True, 2), ragged_call),
        (nn.GRU(I, H, bias=False), lambda gru, draw: gru(draw(T, I))),
        (nn.LSTMCell(I, H), plain_call),
    ],
    ids=["lstm", "gru", "cell"],
)
def test_both_operators_pass_opcheck(module, use, target):
    module = target.convert(module)
    with Recorder() as recorder:
        use(module, Draw(home=target.home))[0].sum().backward()
    (forward, arguments), (backward, backward_arguments) = recorder.calls
    torch.library.opcheck(forward, arguments)
    detached = torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, backward_arguments)
    torch.library.opcheck(backward, detached)


def test_a_compiled_model_is_right_across_its_graph_break(target):
    def use(model, draw):
        return eager(torch.compile(model, backend="aot_eager"), draw)

    compare(Tagger(), use, target, expected=eager)


def test_a_compiled_stack_of_different_modules():
    def through(stack, x):
        for module in stack:
            x, _ = module(x)
        return x

    stack = nn.ModuleList([nn.LSTM(I, 7), nn.LSTM(7, 9, 2, dropout=1.0), nn.GRU(9, H)])
    compiled = torch.compile(through, backend="aot_eager")
    compare(
        stack,
        lambda stack, draw: compiled(stack, draw(T, B, I)),
        expected=lambda stack, draw: through(stack, draw(T, B, I)),
    )


def test_with_allow_rnn_there_is_one_graph_for_every_length():
    def lengths(model, draw):
        return [model(draw(B, steps, I)) for steps in (7, 8, 9)]

    def use(model, draw):
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
        return lengths(compiled, draw)

    with torch._dynamo.config.patch(allow_rnn=True, error_on_recompile=True):
        compare(Tagger(), use, expected=lengths)


def test_inductor_agrees_about_layouts():
    def use(lstm, draw):
        with torch._dynamo.config.patch(allow_rnn=True):
            call = torch.compile(lambda x: lstm(x), fullgraph=True)
            return call(draw(B, T, I))

    compare(Tagger().rnn, use, expected=eager)


def test_cells_compile_without_a_break():
    def steps(cell, x):
        return cell(x[1], cell(x[0]))

    compiled = torch.compile(steps, backend="aot_eager", fullgraph=True)
    compare(
        nn.LSTMCell(I, H),
        lambda cell, draw: compiled(cell, draw(2, B, I)),
        expected=lambda cell, draw: steps(cell, draw(2, B, I)),
    )


def test_a_compiled_bare_module_takes_unbatched_input_of_any_length():
    def lengths(lstm, draw):
        return [lstm(draw(steps, 4)) for steps in (3, 7, 2)]

    def use(lstm, draw):
        return lengths(torch.compile(lstm, backend="aot_eager", dynamic=True), draw)

    compare(nn.LSTM(4, 5), use, expected=lengths)


@pytest.mark.parametrize("allow_rnn", [False, True])
def test_packed_input_and_backward_inside_a_compiled_function(allow_rnn):
    def step(gru, x):
        y, h = gru(pack_padded_sequence(x, [2, 5, 3], enforce_sorted=False))
        y.data.sum().backward()
        return h.detach()

    def use(gru, draw):
        with torch._dynamo.config.patch(allow_rnn=allow_rnn):
            return torch.compile(step, backend="aot_eager")(gru, draw(T, B, I))

    compare(nn.GRU(I, H), use, expected=lambda gru, draw: step(gru, draw(T, B, I)))


def test_compiled_dropout_lengths_and_resets():
    lstm = mt.LSTM(I, H, 2, batch_first=True, dropout=0.5)
    compiled = torch.compile(lambda *a, **k: lstm(*a, **k), backend="aot_eager", fullgraph=True)
    runs = []
    with torch._dynamo.config.patch(allow_rnn=True):
        for module in (lstm, compiled):
            torch.manual_seed(2)
            steps = {"lengths": torch.tensor([2, 5, 0]), "resets": torch.rand(B, T) > 0.7}
            runs.append([module(torch.ones(B, T, I), **steps)[0] for _ in range(2)])
    assert_tensors_close(*runs)
    assert not torch.equal(*runs[1])


def test_an_exported_model_takes_other_lengths_and_trains():
    def use(model, draw):
        with torch.no_grad():
            shapes = [{1: torch.export.Dim("T", min=2)}]
            program = torch.export.export(model, (torch.ones(B, 9, I),), dynamic_shapes=shapes)
        return eager(program.module(), draw)

    compare(Tagger(), use, expected=eager)


@needs_torchscript
def test_a_traced_model_is_not_frozen_at_its_example():
    def use(model, draw):
        return eager(torch.jit.trace(model, torch.ones(2, 9, I)), draw)

    compare(Tagger(), use, expected=eager)


@needs_torchscript
def test_torchscript_is_refused_with_advice():
    with pytest.raises(RuntimeError, match="use torch.export"):
        torch.jit.script(mt.convert(Tagger()))


def test_fx_records_the_module_as_one_node():
    compare(Tagger(), lambda model, draw: eager(torch.fx.symbolic_trace(model), draw))


def test_meta_tensors_give_shapes():
    y, (h, c) = mt.LSTM(I, H, proj_size=2, device="meta")(torch.empty(T, B, I, device="meta"))
    assert (y.shape, h.shape, c.shape) == ((T, B, 2), (1, B, 2), (1, B, H)) and y.is_meta


def test_a_tensor_subclass_keeps_its_type():
    class Text(torch.Tensor):
        pass

    def use(lstm, draw):
        y, _ = lstm(draw(T, B, I).as_subclass(Text))
        assert type(y) is Text
        return y.as_subclass(torch.Tensor)

    compare(nn.LSTM(I, H), use)
