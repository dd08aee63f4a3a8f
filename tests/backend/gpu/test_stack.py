"""Layers side by side: the same results as in turn, in fewer launches, where that pays."""

import numpy as np
import pytest

import metalrnn as mr
from metalrnn.backend import cells, registry
from metalrnn.backend.gpu.device import GpuDevice
from metalrnn.backend.gpu.gemm import FLOAT32
from metalrnn.backend.gpu.rnn import loops, trial
from metalrnn.backend.preference import IN_TURN, SHORT_LAUNCHES, SIDE_BY_SIDE, preferring
from metalrnn.backend.spec import LayerSpec, NetworkSpec
from tests.support import (
    KINDS,
    assert_close,
    assert_same_bits,
    check_against_reference,
    planned,
    random_case,
    run,
)

SPEAKER = NetworkSpec(LayerSpec(cells.LSTM, 40, 256, 0, 1, True, FLOAT32), 3)


def first_of(family, cell):
    """Names that make both passes take the first variant of a family, and plain products."""
    own = [
        next(shader for shader in loops.shaders(which, cell) if family in shader.name).name
        for which in ("forward", "backward")
    ]
    return [*own, *trial.plainest(cell)[:2]]


def loop_launches(profile):
    return sum(n for (_, name), n in profile.kernels.items() if "ward_" in name.split("[")[0])


@pytest.mark.parametrize(
    ("family", "kind"),
    [(f, k) for f in ("resident", "tiled", "spread") for k in ("lstm", "gru", "tanh")]
    + [("tiled", "projected"), ("spread", "projected")],
)
@pytest.mark.parametrize(("layers", "T", "dropout"), [(4, 7, 0.0), (2, 6, 0.3), (5, 8, 0.3)])
def test_layers_side_by_side_give_the_bits_of_layers_in_turn(
    gpu, rng, family, kind, layers, T, dropout
):
    module = KINDS[kind](5, 9, layers, dropout=dropout, batch_first=True, device=gpu, seed=1)
    cell = {"gru": cells.GRU, "tanh": cells.RNN_TANH}.get(kind, cells.LSTM)
    names = first_of(family, cell)
    steps = {"lengths": np.array([T, 0, T - 3]), "resets": rng.random((3, T)) < 0.2}
    with preferring(*names, IN_TURN), mr.profile() as in_turn:
        results = run(module, **random_case(module, T, 3), **steps)
    with preferring(*names, SIDE_BY_SIDE), mr.profile() as together:
        assert_same_bits(run(module, **random_case(module, T, 3), **steps), results)
    with preferring(*names, SIDE_BY_SIDE, SHORT_LAUNCHES):  # inference then takes two windows
        assert_same_bits(check_against_reference(module, T, 3, **steps), results)
    if family == "spread":
        assert loop_launches(together) < loop_launches(in_turn)
    else:
        assert loop_launches(together) > loop_launches(in_turn)  # one for each stage


@pytest.mark.parametrize("left_out", [("grad_y",), ("grad_h", "grad_c"), ("h0", "c0")])
def test_a_stack_does_without_some_inputs(gpu, left_out):
    with preferring(SIDE_BY_SIDE):
        module = mr.LSTM(5, 9, 3, device=gpu, seed=1)
        check_against_reference(module, 7, 2, **dict.fromkeys(left_out))


def test_a_stack_takes_strided_states_and_leaves_frozen_layers_out(gpu):
    torch = pytest.importorskip("torch")
    import metalrnn.torch as mt

    def gradients(backend):
        torch.manual_seed(0)
        lstm = mt.LSTM(5, 9, 4, dropout=0.4, backend=backend)
        for weight in lstm.all_weights[0]:
            weight.requires_grad_(False)
        state = [torch.randn(9, 2, 4).permute(2, 1, 0) for _ in "hc"]
        y, (h, c) = lstm(torch.randn(7, 2, 5), state)
        wanted = [weight for weight in lstm.parameters() if weight.requires_grad]
        incoming = [torch.randn(t.shape[::-1]).permute(2, 1, 0) for t in (y, h, c)]
        return [y, h, c, *torch.autograd.grad([y, h, c], wanted, incoming)]

    with preferring(SIDE_BY_SIDE):
        for got, want in zip(gradients(gpu), gradients("cpu"), strict=True):
            assert_close(got.detach().numpy(), want.detach().numpy())


def launches(device_name, spec, mode, T, B, *names):
    device = GpuDevice(registry.get(device_name).launcher)
    device.chooser._passes = lambda *_: True  # only the plans are wanted
    with preferring(*names):
        commands = planned(device, spec, mode, T, B).commands
    return sum(len(list(command.work.launches.each)) for command in commands)


@pytest.mark.parametrize("mode", ["inference", "backward"])
def test_a_stack_divides_the_launches_of_a_spread_loop(mode):
    spread = first_of("spread", cells.LSTM)
    together = launches("emulator-direct", SPEAKER, mode, 1000, 1, *spread)
    assert together < 0.5 * launches("emulator-direct", SPEAKER, mode, 1000, 1, *spread, IN_TURN)


@pytest.mark.parametrize("device_name", ["emulator", "emulator-direct"])
@pytest.mark.parametrize("mode", ["inference", "backward"])
@pytest.mark.parametrize(("T", "B", "pays"), [(160, 1, True), (2, 1, False), (160, 256, False)])
def test_layers_go_side_by_side_only_if_cores_would_idle_for_long(device_name, mode, T, B, pays):
    in_turn = launches(device_name, SPEAKER, mode, T, B, IN_TURN)
    assert (launches(device_name, SPEAKER, mode, T, B) != in_turn) == pays
