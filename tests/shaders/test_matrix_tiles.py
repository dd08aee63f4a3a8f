"""The tiled time loop on SIMD-group matrices. test_variants.py has it at a size of one tile."""

import numpy as np
import pytest

import metalrnn as mr
from metalrnn.backend import cells, registry
from metalrnn.backend.emulator import machine
from metalrnn.backend.gpu.device import GpuDevice
from metalrnn.backend.gpu.gemm import FLOAT32
from metalrnn.backend.gpu.rnn import loops
from metalrnn.backend.gpu.tune import Tuner
from metalrnn.backend.preference import SHORT_LAUNCHES, SIDE_BY_SIDE, preferring
from metalrnn.backend.spec import LayerSpec, NetworkSpec
from tests.support import assert_same_bits, check_against_reference, planned, random_case, run

WIDE = LayerSpec(cells.LSTM, 256, 256, 0, 1, True, FLOAT32)


def both_passes(part_of_name):
    every = [*loops.shaders("forward", cells.LSTM), *loops.shaders("backward", cells.LSTM)]
    return [s.name for s in every if s.entry.endswith("tiled") and part_of_name in s.name]


MATRICES = both_passes("simdgroup")


@pytest.mark.parametrize(
    "options", [{"bidirectional": True}, {"proj_size": 66}, {"num_layers": 2}], ids=str
)
def test_several_tiles_and_bands_give_the_same_bits_in_one_launch_and_in_many(gpu, rng, options):
    module, T, B = mr.LSTM(2, 67, device=gpu, seed=1, **options), 3, 35
    steps = {"lengths": rng.integers(0, T + 1, B), "resets": rng.random((T, B)) < 0.2}
    with preferring(*MATRICES, SIDE_BY_SIDE), mr.profile() as profile:
        results = check_against_reference(module, T, B, **steps)
    assert all(profile.kernels[gpu, name] for name in MATRICES)
    with preferring(*MATRICES, SIDE_BY_SIDE, SHORT_LAUNCHES):
        assert_same_bits(run(module, **random_case(module, T, B), **steps), results)


def test_matrix_tiles_load_less_than_the_widest_scalar_loop():
    module = mr.LSTM(1, 64, device="emulator", seed=1)

    def counts(names):
        with preferring(*names):
            run(module, **random_case(module, 1, 32))  # the first use checks other variants
            before = machine.counts()
            run(module, **random_case(module, 4, 32))
        return machine.Counts(*np.subtract(machine.counts(), before))

    assert 3 * counts(MATRICES).device_bytes < counts(both_passes("rows=8")).device_bytes


@pytest.mark.parametrize(("name", "launches"), [("emulator", 1), ("emulator-direct", 17)])
@pytest.mark.parametrize(("which", "mode"), [("forward", "training"), ("backward", "backward")])
def test_only_tuning_chooses_matrix_tiles(name, launches, which, mode):
    """With cheap launches, the bands of a step then go to groups of their own."""
    device, B = GpuDevice(registry.get(name).launcher), 64
    device.chooser._passes, device.chooser._tuned = lambda *_: True, {}
    problem = next(p for p in Tuner(device).problems() if p.name == loops.problem(which, WIDE, B))
    (timed,) = (shader.name for shader in problem.shaders if shader.name in MATRICES)

    def time_loop():
        spec = NetworkSpec(WIDE._replace(hidden_size=200))
        return planned(device, spec, mode, 16, B).commands[1]

    assert time_loop().kernel != timed
    device.chooser._tuned, device.chooser.revision = {problem.name: timed}, 1
    assert time_loop().kernel == timed
    assert len(list(time_loop().work.launches.each)) == launches
