"""A pytest plugin that runs the tests as on a torch whose private names have all been renamed.

Torch needs them itself, so they are away only while `metalrnn.torch` is imported.
"""

import ast
import importlib
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "metalrnn" / "torch" / "_internals.py"


def private_modules():
    """The first argument of each `_find`."""
    calls = [node for node in ast.walk(ast.parse(SOURCE.read_text())) if isinstance(node, ast.Call)]
    return {call.args[0].value for call in calls if getattr(call.func, "id", None) == "_find"}


def pytest_load_initial_conftests():
    """Before `conftest.py`, which imports `metalrnn.torch`."""
    assert "metalrnn.torch" not in sys.modules
    import_module = importlib.import_module

    class Renamed:
        def __getattr__(self, name):
            raise AttributeError(name)

    modules = private_modules()
    import_module("torch")

    def import_renamed(name, *rest):
        is_ours = sys._getframe(1).f_code.co_name == "_find"
        return Renamed() if is_ours and name in modules else import_module(name, *rest)

    importlib.import_module = import_renamed
    try:
        internals = import_module("metalrnn.torch._internals")
    finally:
        importlib.import_module = import_module
    assert not internals.is_plain_eager() and internals.LIBRARY is None
    internals._PARAMETERS = internals._WEIGHT_NAMES = internals._CALL_FOR_KEY = "renamed"
