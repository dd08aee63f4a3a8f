"""Wrote `files/` with release 0.1.0 installed. It is kept to show what the files hold.

Do not run it with a later release: the files are of use only because old code wrote them.
"""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import torch

import metalrnn as mr
import metalrnn.torch as mt
from metalrnn._cli import main
from metalrnn._fuzz import arguments, casefile, model
from metalrnn._fuzz.stream import Stream
from metalrnn._fuzz.targets import Library
from tests.released import interface
from tests.released.models import Tagger

FILES = Path(__file__).parent / "files"


def numpy_modules():
    rng, results = np.random.default_rng(0), {}
    modules = {
        "lstm": mr.LSTM(3, 4, 2, batch_first=True, dropout=0.25, proj_size=2, seed=1),
        "gru": mr.GRU(3, 4, bias=False, bidirectional=True, device="cpu", dtype="float64", seed=2),
    }
    for name, module in modules.items():
        x = rng.standard_normal((5, 2, 3)).astype(module.dtype)
        y, _, tape = module.forward(x, seed=7)
        grad_y = rng.standard_normal(y.shape).astype(module.dtype)
        found = {"x": x, "y": module(x)[0], "training_y": y, "grad_y": grad_y}
        found["grad_x"] = module.backward(tape, grad_y).x
        results |= {f"{name}_{key}": value for key, value in found.items()}
        (FILES / f"{name}.pickle").write_bytes(pickle.dumps(module))
        np.savez(FILES / f"{name}_state_dict.npz", **module.state_dict())
    results["tensor"] = rng.standard_normal((4, 3)).astype("float32")
    (FILES / "tensor.pickle").write_bytes(pickle.dumps(mr.asarray(results["tensor"], "cpu")[::-2]))
    np.savez(FILES / "results.npz", **results)


def torch_model():
    torch.manual_seed(0)
    tagger = Tagger().eval()
    x, grad_y = torch.randn(2, 5, 3, dtype=torch.float64, requires_grad=True), torch.randn(2, 4)
    y = copy.deepcopy(tagger).double()(x)  # on torch's own kernels
    results = {"x": x, "y": y, "grad_y": grad_y, "grad_x": torch.autograd.grad(y, x, grad_y)[0]}
    mt.convert(tagger)
    mt.convert(tagger.gru, backend="cpu")
    mt.convert(tagger.gru_cell, backend="emulator")
    for _ in range(3):  # a model is saved after it has been used
        tagger(x.float()).sum().backward()
    tagger.zero_grad()
    torch.save(tagger, FILES / "tagger.pt")
    torch.save(tagger.state_dict(), FILES / "tagger_state_dict.pt")
    np.savez(FILES / "tagger_results.npz", **{k: v.detach().numpy() for k, v in results.items()})


def case_files():
    """For each device and kind, the first small case that prefers kernels."""
    sums = {}
    for device in ("cpu", "emulator"):
        stream = Stream(Library(device).abilities, 0)
        for kind in ("lstm", "gru", "gates", "program"):
            case = next(c for c in map(stream.__getitem__, range(9999)) if _suits(c, kind))
            name = f"{device}-{kind}.json"
            (FILES / name).write_text(casefile.dumps(case, f"{device}, seed 0"))
            sums[name] = [float(np.nansum(np.abs(a), dtype=float)) for a in _arrays(case[0])]
    _write_lines("case_sums.json", sums)


def _suits(case, kind):
    call = case[0]
    if call.kind != kind or not call.prefer or len(case) > 2:
        return False
    is_busy = len(call.steps) > 4 if kind == "program" else len(call.gradients) > 1
    return is_busy and all(0 < np.size(a) < 300 and np.isfinite(a).all() for a in _arrays(call))


def _arrays(call):
    if call.kind == "program":
        return [value.data for value in model.values(call) if value.data is not None]
    if call.kind == "gates":
        return arguments.build(arguments.gate_inputs(call)).values()
    return arguments.build(arguments.weights(call) | arguments.inputs(call)).values()


def _write_lines(name, items):
    lines = (f"{json.dumps(k)}: {json.dumps(v, default=str)}" for k, v in items.items())
    (FILES / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    numpy_modules()
    torch_model()
    case_files()
    _write_lines("names.json", interface.names())
    _write_lines("commands.json", interface.commands(main))
