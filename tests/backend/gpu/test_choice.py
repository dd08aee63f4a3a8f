"""Which variants are chosen, how many launches they take, and what tuning changes."""

import json
import warnings

import pytest
from click.testing import CliRunner

import metalrnn as mr
from metalrnn import shaders
from metalrnn._tools.cli import main
from metalrnn.backend import cells, registry, selfcheck
from metalrnn.backend.gpu import dispatch
from metalrnn.backend.gpu.device import GpuDevice
from metalrnn.backend.gpu.gemm import FLOAT32
from metalrnn.backend.gpu.rnn import loops, trial
from metalrnn.backend.gpu.rnn.choice import Kernels
from metalrnn.backend.gpu.tune import Tuner
from metalrnn.backend.launchers.base import LAUNCH_RANGE
from metalrnn.backend.resources import tuning
from metalrnn.backend.spec import LayerSpec, NetworkSpec
from metalrnn.backend.weight_types import NARROW, WeightType
from tests.support import planned, random_case

SMALL = LayerSpec(cells.LSTM, 7, 21, 0, 2, True, FLOAT32)


@pytest.fixture
def new_device(tmp_path, monkeypatch):
    """Makes emulators that have checked nothing yet, and share a tuning store of their own."""
    monkeypatch.setattr(tuning, "cache_dir", lambda name: tmp_path)
    launcher = registry.get("emulator").launcher
    return lambda: GpuDevice(launcher)


@pytest.fixture
def spoil(monkeypatch):
    def replace(filename, old, new):
        read = shaders.read
        assert old in read(filename)
        monkeypatch.setattr(
            shaders,
            "read",
            lambda name: read(name).replace(old, new) if name == filename else read(name),
        )

    return replace


def launches_of(device, spec, mode, T, B):
    return [c.work.launches for c in planned(device, NetworkSpec(spec), mode, T, B).commands]


def forward_loop(device, spec=SMALL, T=5, B=3):
    return launches_of(device, spec, "training", T, B)[1].shader


@pytest.mark.parametrize("kind", [mr.LSTM, mr.GRU, mr.RNN])
@pytest.mark.parametrize("T", [1, 37])
def test_two_bidirectional_layers_take_few_launches_from_the_first_call(kind, T):
    module = kind(5, 12, num_layers=2, dropout=0.5, bidirectional=True, device="emulator")
    case = random_case(module, T, 3)
    with mr.profile() as forward:
        *_, tape = module.forward(case["x"])
    with mr.profile() as backward:
        module.backward(tape, case["grad_y"])
    assert (forward.launches, backward.launches) == (5, 9)


@pytest.mark.parametrize("H", [33, 128, 200, 256])
@pytest.mark.parametrize(("T", "B"), [(1, 1), (2000, 1), (500, 32), (128, 128)])
def test_costly_launches_keep_the_time_loop_in_one(new_device, H, T, B):
    spec = SMALL._replace(input_size=2 * H, hidden_size=H)
    device = new_device()
    device.chooser._passes = lambda *_: True  # only the plans are wanted
    for mode, commands in ("training", 2), ("backward", 4):
        counts = [len(list(own.each)) for own in launches_of(device, spec, mode, T, B)]
        assert counts == [1] * commands


def test_cheap_launches_bring_in_the_per_step_kernel(new_device):
    spec = SMALL._replace(hidden_size=400)
    costly, cheap = new_device(), new_device()
    cheap.hardware = cheap.hardware._replace(launch_seconds=2e-6, series_seconds=2e-6)
    assert forward_loop(costly, spec, B=1).entry == "forward_tiled"
    assert forward_loop(cheap, spec, B=1).entry == "forward_spread"


@pytest.mark.parametrize(("bandwidth", "stays_narrow"), [(41e9, True), (400e9, False)])
def test_int8_stays_narrow_only_where_loading_is_slower_than_widening(
    new_device, bandwidth, stays_narrow
):
    device, spec = new_device(), SMALL._replace(hidden_size=256, matrix_type=WeightType.INT8)
    speeds = {"core_bandwidth": bandwidth, "bandwidth": 8 * bandwidth, "latency": 0.2e-6}
    device.hardware = device.hardware._replace(**speeds)
    loop = Kernels(device, lambda *_: None).loop("forward", spec, T=200, B=1)
    assert loop.resident
    assert (loop.packed_type is WeightType.INT8) == stays_narrow


def test_a_long_sequence_is_cut_into_short_launches(new_device):
    spec, T = SMALL._replace(hidden_size=512, directions=1), 100_000
    _, loop = launches_of(new_device(), spec, "training", T, 1)
    ranges = [LAUNCH_RANGE.unpack_from(params) for _, params in loop.each]
    step_seconds = 4 * 4 * 512 * 512 / 41e9  # an M1's core reads the weights
    longest = max(last - first for _, first, last in ranges)
    assert longest * step_seconds < 1.01 * dispatch.MAX_LAUNCH_SECONDS
    assert len(ranges) < T / 100


def test_inference_scratch_stops_growing_with_the_sequence(new_device):
    spec = NetworkSpec(SMALL._replace(hidden_size=300, directions=1))
    program = planned(new_device(), spec, "inference", 1_000_000, 1)
    assert max(program.sizes[program.outputs[-1].buffer + 1 :]) <= 2**28


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("vector[i", "-vector[i", "results are off"), ("vector[i", "missing[i", "cannot compile")],
)
def test_a_broken_variant_is_never_chosen(new_device, spoil, old, new, cause):
    broken = forward_loop(new_device())
    assert broken.entry == "forward_resident"
    spoil("loops/resident.h", old, new)
    device = new_device()
    with pytest.warns(RuntimeWarning, match=cause), mr.profile() as profile:
        assert selfcheck.layer_failure(device, SMALL, 5, 3) is None
    assert not any("resident" in name for _, name in profile.kernels)
    assert broken.name not in device.kernels()


@pytest.mark.parametrize("kind", NARROW, ids=lambda kind: kind.name)
def test_a_narrow_loop_is_checked_in_every_type(new_device, spoil, kind):
    shader = next(s for s in loops.shaders("forward", cells.RNN_TANH) if "narrow" in s.name)
    spoil("loops/forward_resident.metal", f"<W_{kind.name}>(h,", f"<W_{kind.name}>(h + 1 - t % 2,")
    assert trial.failure(new_device(), shader, cells.RNN_TANH)


def test_tuning_changes_the_choice_in_this_process_and_the_next(new_device):
    device, slow = new_device(), loops.shaders("forward", cells.LSTM)[1]
    assert forward_loop(device) != slow
    device.chooser.retune({loops.problem("forward", SMALL, 3): slow.name})
    assert forward_loop(device) == forward_loop(new_device()) == slow


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-9], "damaged"),
        (lambda text: json.dumps(json.loads(text) | {"digest": "0"}), "other kernels"),
    ],
)
def test_a_bad_store_is_ignored_with_a_warning(new_device, tmp_path, damage, message):
    untuned, slow = forward_loop(new_device()), loops.shaders("forward", cells.LSTM)[1]
    new_device().chooser.retune({loops.problem("forward", SMALL, 3): slow.name})
    (store,) = tmp_path.iterdir()
    store.write_text(damage(store.read_text()))
    with pytest.warns(UserWarning, match=message):
        assert forward_loop(new_device()) == untuned


def test_a_stored_variant_that_cannot_serve_the_call_is_passed_over(new_device):
    device, spec = new_device(), SMALL._replace(hidden_size=300)
    device.chooser.retune({loops.problem("forward", spec, 3): forward_loop(device).name})
    assert forward_loop(device, spec).entry == "forward_tiled"


def test_tuning_leaves_out_a_variant_that_disagrees_with_the_reference(new_device, spoil):
    spoil("loops/resident.h", "vector[i", "-vector[i")
    tuner = Tuner(new_device())
    problem = next(p for p in tuner.problems() if p.name == "forward lstm H<=32 B*D<=1")
    problem = problem._replace(
        shaders=[problem.shaders[0], loops.shaders("forward", cells.LSTM)[0]]
    )
    with warnings.catch_warnings(action="ignore"):
        timing = tuner.time(problem)
    assert list(timing.seconds) == [timing.winner] == [problem.shaders[1].name]
    assert list(tuner.failures) == [problem.shaders[0].name]


def test_the_tune_command_stores_what_it_timed(new_device, monkeypatch):
    monkeypatch.setattr(registry, "get", lambda name: new_device())
    result = CliRunner().invoke(main, ["tune", "--device", "emulator", "--seconds", "0.001"])
    assert result.exit_code == 0, result.output
    ((problem, winner),) = new_device().chooser.tuned.items()
    assert f"{problem}: {winner}" in result.output


def test_the_tune_command_refuses_an_unknown_device():
    result = CliRunner().invoke(main, ["tune", "--device", "abacus"])
    assert result.exit_code == 2
    assert "abacus" in result.output
