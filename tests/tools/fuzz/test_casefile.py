"""Case files: they mean the same in every release, and a bad one gets a clear error."""

import hashlib
import json
import random

import numpy as np
import pytest

from metalrnn._tools.fuzz import arguments, arrays, casefile
from metalrnn._tools.fuzz.model import Interpreter
from metalrnn._tools.fuzz.stream import Stream
from tests.tools.fuzz.support import InProcess

VERSION_1 = """{"format": "metalrnn-fuzz-case", "version": 1, "calls": [
  {"kind": "lstm", "steps": 3, "batch": 2, "input_size": 4, "hidden_size": 5, "num_layers": 2,
   "batch_first": true, "bidirectional": true, "proj_size": 3, "mode": "training", "state": true,
   "gradients": ["grad_y", "grad_h", "grad_c"], "lengths": [3, 1], "resets": [[1, 0]],
   "nan_padding": true, "nan_at": [2, 0], "seed": 7, "weight_seed": 8,
   "scales": {"biases": 120, "weights": 3, "c0": 8},
   "views": {"x": ["stepped", 1], "h0": ["broadcast", 1], "c0": ["offset", 2],
             "grad_y": ["transposed", 0], "grad_h": ["sliced", 2], "weights": ["flipped", 0]}},
  {"kind": "gru", "unbatched": true, "dtype": "float64"},
  {"kind": "gates", "shape": [2, 3], "gradients": ["grad_c"], "scales": {"c_prev": 50}},
  {"kind": "program", "steps": [
    {"op": "array", "options": {"shape": [9, 9], "dtype": "float16", "specials": true}},
    {"op": "array", "options": {"shape": [5], "dtype": "int64", "seed": 1}},
    {"op": "array", "options": {"shape": [5], "dtype": "bool", "seed": 2}},
    {"op": "array", "options": {"shape": [5], "dtype": "int32", "whole": [-9, 8]}},
    {"op": "take", "inputs": [0, 3], "options": {"axis": 1}},
    {"op": "index", "inputs": [4], "options": {"key": [[7, 1, -2], null, 3]}}]}
]}"""


def digest(found):
    text = [(np.nan_to_num(a, nan=7).tolist(), a.dtype.name, a.strides) for a in found]
    return hashlib.sha256(repr(text).encode()).hexdigest()[:16]


def test_values_come_from_shake_128_alone():
    first_word = int.from_bytes(hashlib.shake_128(b"0/x").digest(4), "little", signed=True)
    assert arrays.uniform("0/x", (2,), 3, "float64")[0] == first_word / 2**31 * 3


def test_a_version_1_file_stands_for_the_same_arrays_for_ever():
    *recurrent, gates, program = casefile.loads(VERSION_1)
    found = [
        data
        for call in recurrent
        for data in (
            arguments.build(arguments.weights(call) | arguments.inputs(call))
            | arguments.step_controls(call)
        ).values()
    ]
    interpreter = Interpreter()
    assert digest(found) == "29a9e8053a261957"
    assert digest(arguments.build(arguments.gate_inputs(gates)).values()) == "4da5dd77447cdb8c"
    assert digest([interpreter.run(step).data for step in program.steps]) == "878302edeb0d0588"
    assert InProcess().run(casefile.loads(VERSION_1)).problem is None


@pytest.mark.parametrize(("source", "count"), [(None, 200), ("metalrnn.torch:GRU", 40)])
def test_every_drawn_case_survives_its_file(source, count):
    stream = Stream(InProcess(source).abilities, 3)
    for number in range(count):
        assert casefile.loads(casefile.dumps(stream[number])) == stream[number]


def with_call(**call):
    return json.dumps({"format": "metalrnn-fuzz-case", "version": 1, "calls": [call]})


def with_steps(*steps):
    return with_call(kind="program", steps=steps)


def array(*shape):
    return {"op": "array", "options": {"shape": shape}}


DAMAGED = {
    "empty": ("", "not valid JSON"),
    "cut short": (VERSION_1[:200], "not valid JSON"),
    "binary": ("\udcff\udcfe\x01", "not valid JSON"),
    "deeply nested": ("[" * 100_000, "not valid JSON"),
    "other JSON": ("[1, 2]", "not a case file"),
    "oversized": (" " * 2**20 + VERSION_1, "at most 1,048,576 bytes"),
    "newer": (VERSION_1.replace('"version": 1', '"version": 2'), "its version is 2"),
    "no calls": ('{"format": "metalrnn-fuzz-case", "version": 1, "calls": []}', "no calls"),
    "kind": (with_call(kind="rnn"), r"calls\[0\].kind must be one of"),
    "type": (with_call(kind="lstm", steps="3"), r'calls\[0\].steps must be an integer.*got "3"'),
    "misspelt": (with_call(kind="lstm", hiden_size=3), 'unknown field "hiden_size"'),
    "NaN": (with_call(kind="lstm", dropout=float("nan")), "dropout must be a number"),
    "lengths": (with_call(kind="lstm", lengths=[2]), "lengths must be one for each row"),
    "resets": (with_call(kind="lstm", resets=[[0, 1]]), "resets and nan_at must be"),
    "outlier": (with_call(kind="gru", outliers={"x": [0, 1e39]}), r"outliers.x\[1\] must be"),
    "exponent": (with_call(kind="gru", gradient_exponent=-41), "from -40 to 0"),
    "packed": (with_call(kind="gru", packed=True), "packed needs lengths"),
    "projection": (with_call(kind="rnn_relu", hidden_size=2, proj_size=1), "has no proj_size"),
    "many weights": (with_call(kind="lstm", hidden_size=60_000), "too large"),
    "much work": (with_call(kind="lstm", steps=1000, hidden_size=1000), "too large"),
    "large array": (with_steps(array(2**20, 2**20)), "too large"),
    "large result": (
        with_steps(array(2**20, 1), array(2**20), {"op": "add", "inputs": [0, 1]}),
        r"steps\[2\] cannot be run.*too large",
    ),
    "code": (with_steps({"op": "__import__"}), r"steps\[0\].op must be one of"),
    "later input": (with_steps({"op": "copy", "inputs": [1]}), r"steps\[0\] cannot be run"),
    "booleans as indices": (
        with_steps(
            {"op": "array", "options": {"shape": [2], "dtype": "bool"}},
            {"op": "take", "inputs": [0, 0], "options": {"axis": 0}},
        ),
        r"steps\[1\] cannot be run: indices must be integers",
    ),
    "view past its storage": (
        with_steps(
            array(4),
            {
                "op": "as_strided",
                "inputs": [0],
                "options": {"shape": [3], "strides": [2], "offset": 0},
            },
        ),
        r"steps\[1\] cannot be run",
    ),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_or_oversized_file_is_refused_with_the_reason(tmp_path, name):
    content, message = DAMAGED[name]
    path = tmp_path / "case.json"
    path.write_bytes(content.encode(errors="surrogateescape"))
    with pytest.raises(casefile.CaseFileError, match=message):
        casefile.load(path)


def test_a_file_with_any_one_value_changed_is_refused_or_passes(tmp_path):
    """Damage must never be taken for a fault of the device."""
    chance, worker, path = random.Random(0), InProcess(), tmp_path / "case.json"
    stream, refused = Stream(worker.abilities, 4), 0
    for number in range(300):
        stored = json.loads(casefile.dumps(stream[number]))
        owner, key = chance.choice(list(places(stored["calls"])))
        owner[key] = chance.choice([None, True, -1, 0, 1, 2, 3, 0.5, 10**30, "x", [], [1], {}])
        path.write_text(json.dumps(stored))
        try:
            assert worker.run(casefile.load(path)).problem is None, (key, owner[key], stored)
        except casefile.CaseFileError:
            refused += 1
    assert 100 < refused < 300


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])
