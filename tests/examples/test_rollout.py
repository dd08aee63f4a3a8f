import copy
import re

import torch
from click.testing import CliRunner

import metalrnn.torch as mt
from examples import rollout
from tests.support import assert_all_close


def test_one_call_equals_the_loop_with_its_gradients(device):
    torch.manual_seed(0)
    T, B, I, H = 9, 4, 5, 7
    x, h0, c0 = (torch.randn(s, requires_grad=True) for s in [(T, B, I), (1, B, H), (1, B, H)])
    grads = torch.randn(T, B, H), torch.randn(1, B, H), torch.randn(1, B, H)
    starts = torch.rand(T, B) < 0.2
    starts[0, 0] = starts[-1, 1] = True
    starts[:, 2] = False

    def run(way, lstm):
        y, (h, c) = way(lstm, x, (h0, c0), starts)
        sources = {"x": x, "h0": h0, "c0": c0, **dict(lstm.named_parameters())}
        gradients = torch.autograd.grad((y, h, c), list(sources.values()), grads)
        named = {"y": y, "h": h, "c": c, **dict(zip(sources, gradients, strict=True))}
        return {name: tensor.detach().numpy() for name, tensor in named.items()}

    plain = torch.nn.LSTM(I, H)
    converted = mt.convert(copy.deepcopy(plain), backend=device)
    assert_all_close(run(rollout.at_once, converted), run(rollout.step_by_step, plain))


def test_the_script_reports_equal_results():
    result = CliRunner().invoke(rollout.main, ["--steps", "20", "--width", "6"])
    assert result.exit_code == 0, result.output
    assert int(re.search(r"starts: (\d+)", result.stdout)[1]) > 0
    assert float(re.search(r"probability: (\S+)", result.stdout)[1]) <= 2e-5
