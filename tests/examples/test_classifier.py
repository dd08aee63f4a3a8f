import copy
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from click.testing import CliRunner

import metalrnn as mr
import metalrnn.torch as mt
from examples import classifier
from metalrnn._tools.bench import cases, with_torch
from tests.support import assert_all_close, assert_close


def curves(steps, backend):
    torch.manual_seed(0)
    plain = classifier.Classifier()
    model = mt.convert(copy.deepcopy(plain), backend=backend)
    with mr.profile() as profile:
        ours = list(classifier.train(model, steps, length=5))
    assert {name for name, _ in profile.kernels} == {backend}
    return np.array(ours), np.array(list(classifier.train(plain, steps, length=5)))


def test_the_loss_falls_along_torchs_curve():
    ours, theirs = curves(40, "cpu")
    assert ours[-1] < ours[0] / 4
    assert np.abs(ours - theirs).max() <= 1e-3  # rounding compounds over the steps


def test_the_first_steps_match_on_a_gpu(gpu):
    assert_close(*curves(2, gpu))


def test_two_processes_get_the_gradients_of_one(tmp_path):
    options = ["--steps", "2", "--length", "7", "--save"]
    alone = CliRunner().invoke(classifier.main, [*options, str(tmp_path / "one.pt")])
    assert alone.exit_code == 0, alone.output

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    settings = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": str(Path(mr.__file__).parents[1]),
    }
    together = subprocess.run(
        [*torchrun, classifier.__file__, *options, tmp_path / "two.pt"],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert together.returncode == 0, together.stderr
    one, two = (torch.load(tmp_path / name)["gradients"] for name in ("one.pt", "two.pt"))
    scales = {name: gradient.abs().max() for name, gradient in one.items()}  # all are far below 1
    assert_all_close(*({k: (g[k] / scales[k]).numpy() for k in g} for g in (two, one)))
    assert together.stdout.count("step") == alone.stdout.count("step") == 2


def test_the_benchmark_times_this_model():
    case = cases.CLASSIFIER
    assert case[1:5] == (classifier.LENGTH, classifier.BATCH, classifier.WIDTH, classifier.HIDDEN)
    torch.manual_seed(0)
    model = classifier.Classifier()
    tokens = torch.randint(classifier.VOCABULARY, (case.B, case.T))
    labels = torch.randint(classifier.CLASSES, (case.B,))
    want = torch.nn.functional.cross_entropy(model(tokens), labels)
    assert with_torch.classifier(case, "cpu", training=True).call().item() == want.item()
