"""Programs: what they say of their buffers is true, and every call takes one."""

import numpy as np
import pytest

import metalrnn as mr
from metalrnn.backend import cells, network, programs, registry
from metalrnn.backend.launchers import translate
from metalrnn.backend.spec import LayerSpec, NetworkSpec
from tests.support import planned, random_case, run

FLOAT32 = np.dtype(np.float32)
NETWORKS = {
    "projected": NetworkSpec(LayerSpec(cells.LSTM, 5, 9, 4, 2, True, FLOAT32), 3),
    "gru": NetworkSpec(LayerSpec(cells.GRU, 5, 9, 0, 1, False, FLOAT32), 2),
    "rnn": NetworkSpec(LayerSpec(cells.RNN_TANH, 5, 9, 0, 2, True, FLOAT32), 2),
}


@pytest.mark.parametrize("mode", ["inference", "training", "backward"])
@pytest.mark.parametrize("name", NETWORKS)
def test_commands_leave_the_inputs_alone_and_write_before_they_read(name, mode, device):
    program = planned(registry.get(device), NETWORKS[name], mode, T=6, B=3, ragged=True)
    outputs = {view.buffer for view in program.outputs}
    inputs, written = set(range(min(outputs))), set()
    for command in program.commands:
        assert set(command.reads) <= inputs | written
        assert inputs.isdisjoint(command.writes) and set(command.reads).isdisjoint(command.writes)
        written |= set(command.writes)
    assert outputs <= written


@pytest.mark.parametrize("mode", ["training", "backward"])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_command_writes_the_buffers_that_its_shader_may_write(name, mode, gpu):
    program = planned(registry.get(gpu), NETWORKS[name], mode, T=6, B=3, ragged=True)
    for command in program.commands:
        (kernel,) = translate.kernels(command.work.launches.shader.source())
        arguments = zip(kernel.buffers()[2:], command.work.buffers, strict=True)
        writable = {number for argument, number in arguments if "const" not in argument.type}
        assert set(command.writes) == writable - {-1}, command.kernel


def test_the_cpu_shares_scratch_between_buffers_that_never_meet():
    def scratch_bytes(layers):
        spec = NETWORKS["gru"]._replace(num_layers=layers)
        return planned(registry.get("cpu"), spec, "inference", 4096, 16).executable.scratch_bytes

    assert 2 * 4096 * 16 * 9 * 4 < scratch_bytes(12) < 1.2 * scratch_bytes(3)


@pytest.fixture
def plans(monkeypatch):
    """Grows by the mode of each program that is planned."""
    modes, plan = [], network.plan
    monkeypatch.setattr(network, "plan", lambda d, s: modes.append(s.mode) or plan(d, s))
    return modes


def test_lengths_resets_and_the_seed_are_inputs_and_plan_nothing(device, plans, rng):
    lstm = mr.LSTM(5, 7, 2, dropout=0.3, device=device, seed=0)

    def kernels(seed):
        steps = {"lengths": rng.integers(0, 7, 3), "resets": rng.random((6, 3)) < 0.3}
        with mr.profile() as profile:
            run(lstm, **random_case(lstm, 6, 3, seed), **steps, seed=seed)
        return profile.kernels

    first = kernels(0)
    plans.clear()
    assert [kernels(seed) for seed in (1, 2, 3)] == [first] * 3
    assert not plans


def test_the_cache_is_bounded(plans, monkeypatch):
    monkeypatch.setattr(programs, "MAX_PROGRAMS", 3)
    programs.forget()
    gru = mr.GRU(5, 7, device="cpu")
    for T in 1, 2, 3, 4, 4, 3, 2, 1:
        gru(np.ones((T, 3, 5), np.float32))
    assert plans == ["pack", *["inference"] * 5]
    assert len(programs._cache) == 3


@pytest.mark.parametrize("name", NETWORKS)
def test_training_writes_all_of_what_it_saves(name, device):
    """Hooks that compress saved arrays read the padding too."""
    own, spec = registry.get(device), NETWORKS[name]
    x, lengths = np.ones((6, 3, 5), np.float32), np.array([2, 0, 5], np.int32)
    weights = [np.full(shape, 0.1, np.float32) for shape in spec.weight_shapes().values()]
    given = [x, None, None, lengths, None, None, *weights]
    inputs = [None if array is None else own.upload(array, array.dtype) for array in given]
    layouts, bindings = own.bind(inputs)
    program = programs.program_for(own, spec, "training", "TBF", tuple(layouts))
    outputs = [own.upload(np.full(view.shape, np.nan), FLOAT32) for view in program.outputs]
    own.run(program, bindings + own.bind(outputs)[1], None)
    assert all(np.isfinite(own.download(output)).all() for output in outputs)
