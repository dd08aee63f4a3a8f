"""Every route of the time loop, the generated Metal, and the fuzzer's random cells."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import metalrnn as mr
import metalrnn.torch as mt
from metalrnn._tools.fuzz import casefile, shrink
from metalrnn._tools.fuzz.case import RandomCell, Statement
from metalrnn._tools.fuzz.checker import Checker
from metalrnn._tools.fuzz.protocol import USUAL_INTERFACE, Target
from metalrnn._tools.fuzz.runner import Finding
from metalrnn._tools.fuzz.script import reproduction
from metalrnn._tools.fuzz.stream import Stream
from metalrnn.backend import registry
from metalrnn.backend.cpu.scan_layout import KERNELS
from metalrnn.backend.gpu import scan
from metalrnn.backend.preference import SHORT_LAUNCHES, preferring
from metalrnn.torch._scan import elementwise, layer, recorder, traces
from tests.scan import published, test_operations
from tests.scan.support import compare, ragged
from tests.shaders.msl_lint import lint


class Wide(nn.Module):
    """Three products in one round and a fourth after them, at sizes that fill no tile."""

    def __init__(self, width):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(37, width), nn.Linear(6, width), nn.Linear(width, 37)
        self.d, self.norm = nn.Linear(6, width), published.norm(width)

    def forward(self, x, state):
        inner = self.norm(self.a(state[0]) + self.b(state[1] * 0.5) + self.d(state[1].sin()))
        most, inner = inner.amax(1, keepdim=True) / 4, inner.tanh()  # after tanh it would tie
        return self.c(inner).tanh() + x, inner[:, 1:7] * most


def on_route(name, device, width, reverse):
    arguments = Wide(width), torch.randn(4, 6, 37), (torch.randn(6, 37), torch.randn(6, 6))
    with preferring(name, SHORT_LAUNCHES), mr.profile() as profile:
        compare(*arguments, device=device, reverse=reverse, **ragged(4, 6))
    return {kernel: n for (_, kernel), n in profile.kernels.items() if kernel.startswith("scan")}


@pytest.mark.parametrize("name", KERNELS.values())
def test_each_route_on_the_cpu(name, spoiled_scratch):
    assert on_route(name, "cpu", 1030, reverse=name == "scan_rows") == {name: 2}


@pytest.mark.parametrize("name", scan.ROUTES)
def test_each_route_on_a_gpu(gpu, name, spoiled_scratch):
    is_resident = name == scan.RESIDENT
    found = on_route(name, gpu, 350 if is_resident else 1026, reverse=name == scan.FOUR_ROWS)
    launches = sum(found.values())
    assert launches > 2 and {"resident" in kernel for kernel in found} == {is_resident}
    assert (launches > 2 * 4 * 4) == (name == scan.SPREAD)


def test_a_resident_matrix_of_several_bands(gpu):
    def cell(x, h, weight):
        return (h @ weight).tanh().sum(1, keepdim=True) / 100 + x * h

    with mr.profile() as profile:
        compare(cell, torch.randn(3, 2, 5), torch.randn(2, 5), torch.randn(5, 1026), device=gpu)
    assert any("resident" in kernel for _, kernel in profile.kernels)


def test_more_reductions_in_a_stage_than_fit_together(device):
    def cell(x, h):
        return torch.cat([part - part.mean(1, keepdim=True) for part in (h + x).split(2, 1)], 1)

    compare(cell, torch.randn(3, 2, 38), torch.randn(2, 38), device=device)


@pytest.mark.parametrize("route", [scan.RESIDENT, scan.ONE_ROW, scan.SPREAD])
def test_the_generated_metal_passes_the_lint(route):
    functions = [*test_operations.SMOOTH, *test_operations.KINKED, lambda h: h.clamp(max=torch.inf)]
    has_all = route == scan.SPREAD
    own = mt.Scan(
        Wide(9), output=(lambda s: tuple(f(s[1]) for f in functions)) if has_all else None
    )
    with torch.set_grad_enabled(not has_all):
        own(torch.randn(2, 3, 37), (torch.randn(3, 37), torch.randn(3, 6)))
    cell, hardware = layer._latest[own].cell, registry.get("emulator").hardware
    for is_backward in (False,) if has_all else (False, True):
        resident = scan.resident_shader(cell, is_backward, hardware)
        shader = (
            resident if route == scan.RESIDENT else scan.tiled_shader(cell, is_backward, has_all)
        )
        assert lint(shader.source()) == []


def test_random_cells_are_clean(device):
    checker = Checker(Target(device, cells=True))
    stream = Stream(checker.abilities, seed=0)
    for number in range(12 if device == "cpu" else 4):
        assert casefile.loads(casefile.dumps(stream[number])) == stream[number]
        outcome = checker.run(stream[number])
        assert outcome.problem is None and not outcome.skipped


def test_the_fuzzer_skips_a_cell_past_a_limit_but_finds_any_other_refusal(monkeypatch):
    case = (RandomCell(steps=3, batch=2, x=(4,), state=(5,), body=(Statement("erf", (1,), {}),)),)
    checker = Checker(Target("cpu", cells=True))
    monkeypatch.setattr(traces, "_cache", traces.OrderedDict())
    with monkeypatch.context() as patch:
        patch.setattr(recorder, "MAX_CALLS", 1)
        outcome = checker.run(case)
    assert outcome.problem is None and outcome.skipped.total() == 1
    monkeypatch.delitem(elementwise.RULES, "erf")
    assert "cannot fuse erf" in checker.run(case).problem.detail


def test_the_fuzzer_finds_a_wrong_gradient_shrinks_its_cell_and_writes_a_script(monkeypatch):
    steps = [("linear", (1,), {"size": 5}), ("tanh", (2,), {}), ("add", (3, 0), {})]
    call = RandomCell(steps=3, batch=2, x=(5,), state=(5,), training=True, lengths=(3, 1))
    call = replace(call, body=tuple(Statement(*step) for step in steps))
    # Too small for the check after a trace.
    monkeypatch.setitem(elementwise.RULES, "tanh", lambda x: x.apply("tanh") + (x - x.stop()) / 500)
    monkeypatch.setattr(traces, "_cache", traces.OrderedDict())
    checker = Checker(Target("cpu", cells=True))
    small = shrink._tidy((call,), lambda case: checker.run(case).problem is not None)
    assert [step.op for step in small[0].body] == ["tanh"] and small[0].steps == small[0].batch == 1

    finding = Finding(small, checker.run(small).problem)
    script = reproduction(finding, Target("cpu"), checker.abilities, USUAL_INTERFACE)
    with pytest.raises(AssertionError):
        exec(script, {"__name__": "script"})
    monkeypatch.undo()
    exec(script, {"__name__": "script"})
