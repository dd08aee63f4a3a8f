"""The fuzzer, the benchmark and the example, on MLX."""

from dataclasses import replace
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import soundfile
from click.testing import CliRunner

import metalrnn as mr
from examples import vad_mlx
from metalrnn._tools.bench import cases, mlx_graphs, plan, runner
from metalrnn._tools.fuzz.case import Recurrent
from metalrnn._tools.fuzz.protocol import TargetError
from metalrnn._tools.fuzz.runner import Finding, fuzz
from metalrnn._tools.fuzz.stream import Stream
from metalrnn.backend.preference import preferring
from tests.examples.test_vad import makers_probabilities
from tests.examples.voice import SPEECH, voice
from tests.mlx.support import kernels
from tests.support import assert_close
from tests.tools.bench.test_measure import SMALL, reference
from tests.tools.fuzz.support import InProcess, run_script, script_of


@pytest.mark.parametrize("source", ["mlx:cpu", "metalrnn.mlx:cpu"])
def test_the_fuzzer_finds_nothing_on_the_cpu(source):
    summary = fuzz(InProcess(source), cases=12 if source == "mlx:cpu" else 25)
    assert summary.finding is None and summary.skipped.keys() <= {"no steps"}


def test_the_fuzzer_finds_nothing_on_a_gpu_and_asks_for_every_kernel(gpu_backend):
    target = InProcess(f"metalrnn.mlx:{gpu_backend}")
    stream, missing = Stream(target.abilities, 0), set(target.abilities.kernels)
    assert missing.issuperset(kernels("spread"))
    for number in range(2000):
        if missing:
            missing -= {name for call in stream[number] for name in call.prefer}
    assert not missing
    small = (stream[n][0] for n in range(200) if stream[n][0].hidden_size <= 32)
    for call in [call for call in small if call.work < 20_000][:15]:
        outcome = target.run((replace(call, prefer=(*kernels("resident"),)),))
        assert outcome.problem is None and (outcome.kernels or not call.steps * call.batch)


@pytest.mark.parametrize(
    "call",
    [
        Recurrent("lstm", batch=0, lengths=()),
        Recurrent("rnn_tanh", bidirectional=True, seed=1, weight_dtype="float16"),
    ],
    ids=["no rows", "half-precision gradients"],
)
def test_the_fuzzers_own_stacking_makes_no_finding(call):
    case = (replace(call, mode="training", gradients=("grad_y", "grad_h")),)
    assert InProcess("metalrnn.mlx:cpu").run(case).problem is None


def test_a_fault_in_mlxs_layer_is_found_and_its_script_fails_until_it_is_mended(monkeypatch):
    target, call = InProcess("mlx:cpu"), nn.GRU.__call__
    case = (Recurrent("gru", 3, 2, 4, 5, state=True, mode="training", gradients=("grad_y",)),)
    with monkeypatch.context() as patch:
        patch.setattr(nn.GRU, "__call__", lambda self, x, h: call(self, x, mx.stop_gradient(h)))
        problem = target.run(case).problem
        assert problem.output == "grad_h0"
        script = script_of(target, Finding(case, problem))
        with pytest.raises(AssertionError):
            run_script(script)
    run_script(script)


def test_a_missing_gpu_is_no_target(monkeypatch):
    monkeypatch.setattr(mx, "is_available", lambda device: False)
    with pytest.raises(TargetError, match="finds no GPU"):
        InProcess("mlx:gpu")


@pytest.mark.parametrize("case", [SMALL, SMALL._replace(directions=1)], ids=["two ways", "one"])
@pytest.mark.parametrize("training", [False, True])
def test_both_sides_of_the_benchmark_compute_the_case(case, training, request):
    request.addfinalizer(partial(mx.set_default_device, mx.default_device()))
    want = reference(case, training)
    for library in plan.MLX, plan.MLX_LAYERS:
        got = runner.prepare(runner.Workload(library, case, "cpu", training))
        runner.forget()
        assert got.keys() == (want.keys() if training or library is plan.MLX else {"y"})
        for name in got:
            assert_close(got[name], want[name].flatten(), name=name)


def test_the_benchmark_counts_launches():
    short, long = cases.Case("", 10, 2, 3, 40), cases.Case("", 20, 2, 3, 40)
    with preferring():
        ours, theirs = (
            [mlx_graphs.of_case(c, False, o) for c in (short, long)] for o in (True, False)
        )
    assert ours[0] == ours[1] and ours[0].launches == 2
    # A step of mlx.nn.LSTM: a product, five activations, four of arithmetic, and a copy into y.
    assert theirs[1].launches - theirs[0].launches == 10 * 11


@pytest.mark.parametrize("chunk", [vad_mlx.CHUNK, 1], ids=["whole clip", "streamed"])
def test_the_example_matches_the_makers_model(chunk):
    with mr.profile() as profile:
        got = vad_mlx.speech_probabilities(vad_mlx.load_model(), voice(16000), chunk)
    assert np.abs(got - makers_probabilities()).max() <= 1e-4 and profile.launches


def test_the_example_finds_the_speech_and_refuses_a_bad_file(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", voice(44100), 44100)
    result = CliRunner().invoke(vad_mlx.main, [str(path)], catch_exceptions=False)
    times = [float(word) for word in result.stdout.split() if word[0].isdigit()]
    assert (times[0], times[-1]) == pytest.approx(SPEECH, abs=0.2)
    path.write_text("RIFF, but no more")
    result = CliRunner().invoke(vad_mlx.main, [str(path)])
    assert result.exit_code == 2 and "cannot be read as audio" in result.stderr
