"""Every selector, argument and enum that the direct launcher uses is in PyObjC's own metadata.

`make test` unpacks PyObjC's wheel for macOS into the environment. Only its `_metadata.py` is read.
"""

import ast
import inspect
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import metalrnn as mr
from metalrnn.backend.emulator import pyobjc
from metalrnn.backend.launchers import emulator_direct, metal_direct
from tests.backend.launchers.kernels import COPY, probe, run

# PyObjC reads the types of a class's plain methods from the Objective-C runtime, so its metadata
# has no entry for these. Their encodings are from Apple's headers.
PLAIN_METHODS = {
    "alloc": {"retval": {"type": b"@"}},
    "init": {"retval": {"type": b"@"}},
    "localizedDescription": {"retval": {"type": b"@"}},
    "setLanguageVersion:": {"arguments": {2: {"type": b"Q"}}},
}

# Whether a Python value can be passed or returned as an Objective-C type.
FITS = {
    b"v": lambda value: value is None,
    b"Z": lambda value: type(value) is bool,
    b"Q": lambda value: type(value) is int and value >= 0,
    b"q": lambda value: type(value) is int,
    b"d": lambda value: type(value) is float,
    b"@": lambda value: type(value) not in (bool, int, float, bytes, tuple),
    b"^v": lambda value: type(value) is bytes or hasattr(value, "as_buffer"),
    b"^@": lambda value: value is None,  # an output, which joins the result
    b"{MTLSize=QQQ}": lambda value: [type(size) for size in value] == [int] * 3,
}


@pytest.fixture(scope="module")
def metadata():
    file = Path(sys.prefix, "pyobjc", "Metal", "_metadata.py")
    assert file.exists(), f"{file} is missing. Run: make .venv/ready"
    objc = mock.MagicMock(arch="arm64")
    with mock.patch.dict(sys.modules, objc=objc):
        names = runpy.run_path(str(file))
    registered = (call.args for call in objc.registerMetaDataForSelector.call_args_list)
    return SimpleNamespace(
        selectors={selector.decode(): types for _, selector, types in registered},
        enums=dict(re.findall(r"(\w+)@(-?\d+)", names["enums"])),
        functions=names["functions"],
    )


def look_alike_selectors():
    """The functions of the look-alike's classes that stand for Metal's methods."""
    classes = [kind for kind in vars(pyobjc).values() if inspect.isclass(kind)]
    ours = [kind for kind in classes if kind.__module__ == pyobjc.__name__]
    methods = [method for kind in ours for _, method in inspect.getmembers(kind, callable)]
    return [method.__wrapped__ for method in methods if hasattr(method, "__wrapped__")]


@pytest.fixture(scope="module")
def calls():
    """The name, arguments and result of each call that the launcher makes, failures and all."""
    codes, seen = {method.__code__ for method in look_alike_selectors()}, []

    def record(frame, event, result):
        code = frame.f_code
        if event == "return" and code in codes:
            names = code.co_varnames[1 : code.co_argcount]
            seen.append((code.co_name, [frame.f_locals[name] for name in names], result))

    previous = sys.getprofile()
    sys.setprofile(record)
    try:
        launcher = emulator_direct.open_launcher()
        with mr.profile():
            run(launcher, COPY)
        for body in ("y[i + 9999] = 1;", "y[i] = no_such_name;"):
            with pytest.raises(mr.DeviceError):
                run(launcher, probe(body))
    finally:
        sys.setprofile(previous)
    return seen


def mismatch(metadata, name, arguments, result):
    """How a call differs from what PyObjC expects, or None."""
    selector = name.replace("_", ":")
    types = metadata.selectors.get(selector) or PLAIN_METHODS.get(selector)
    if types is None:
        return "no such selector"
    expected = [argument for _, argument in sorted(types.get("arguments", {}).items())]
    if not len(arguments) == len(expected) == selector.count(":"):
        return "the wrong number of arguments"
    if not all(FITS[e["type"]](value) for e, value in zip(expected, arguments, strict=True)):
        return "an argument of the wrong type"
    if any(argument.get("type_modifier") == b"o" for argument in expected):
        result, _ = result
    returned = types.get("retval", {"type": b"v"})
    if not FITS[returned["type"]](result):
        return "a result of the wrong type"
    if name.startswith("new") and not returned.get("already_retained"):
        return "a result that would leak"
    return None


def attributes_in_the_launcher():
    nodes = ast.walk(ast.parse(inspect.getsource(metal_direct)))
    return {node.attr for node in nodes if isinstance(node, ast.Attribute)}


def test_every_call_has_the_selector_and_the_types_of_the_metadata(metadata, calls):
    assert {(call[0], cause) for call in calls if (cause := mismatch(metadata, *call))} == set()


def test_those_calls_are_all_that_the_launcher_and_the_look_alike_have(calls):
    called = {name for name, _, _ in calls}
    assert called == {method.__name__ for method in look_alike_selectors()}
    in_camel_case = {n for n in attributes_in_the_launcher() if re.search("[a-z][A-Z]", n)}
    assert {name for name in in_camel_case if not name.startswith("MTL")} <= called


def test_every_enum_and_function_is_metals(metadata):
    used = {name for name in attributes_in_the_launcher() if name.startswith("MTL")}
    enums = {n: v for n, v in vars(pyobjc).items() if n.startswith("MTL") and type(v) is int}
    assert enums == {name: int(metadata.enums[name]) for name in enums}
    assert used - enums.keys() == {"MTLCreateSystemDefaultDevice", "MTLCompileOptions"}
    assert metadata.functions["MTLCreateSystemDefaultDevice"][0] == b"@"  # no arguments


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (("setBuffer_atIndex_", [object(), 0], None), "no such selector"),
        (("setBytes_length_atIndex_", [b"1234", 4], None), "the wrong number of arguments"),
        (("setBytes_length_atIndex_", [4, b"1234", 0], None), "an argument of the wrong type"),
        (("status", [], 4.0), "a result of the wrong type"),
    ],
)
def test_a_wrong_call_is_noticed(metadata, call, cause):
    assert mismatch(metadata, *call) == cause
