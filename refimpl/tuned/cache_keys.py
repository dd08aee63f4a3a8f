"""Names for compiled code that change whenever its source does."""

import functools
import hashlib
import inspect
import re
import sys
from typing import Any

_PACKAGE = "metalrnn.refimpl.tuned"


def identity(value: Any) -> Any:
    """Equal, in every process, for values that compile to the same code."""
    if isinstance(value, tuple):
        return tuple(map(identity, value))
    function = getattr(value, "py_func", getattr(value, "_defn", value))  # jitted, or an intrinsic
    if not hasattr(function, "__closure__"):
        return repr(value)
    closure = tuple(cell.cell_contents for cell in function.__closure__ or ())
    return source_digest(function.__module__), function.__qualname__, identity(closure)


@functools.cache
def source_digest(*modules: str) -> str:
    """A hash of some modules' source, and of the tuned kernels that they import."""
    sources: dict[str, str] = {}
    pending = list(modules)
    while pending:
        name = pending.pop()
        if name not in sources:
            sources[name] = inspect.getsource(sys.modules[name])
            pending += re.findall(rf"^from ({_PACKAGE}\S*) import", sources[name], re.MULTILINE)
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()
