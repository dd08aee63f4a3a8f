"""Numba's decorators, with a disk cache that cannot go stale.

Numba's own cache misses an edit to a helper in another file, needs a writable place beside the
source, and can mix up entries that two processes write at once. Ours keeps one checksummed file an
entry, named by a hash of the function's module and of every refimpl module that it imports.
"""

import contextlib
import functools
import hashlib
import inspect
import logging
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar, cast

import numba
from numba.core import compiler, event, serialize, types
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock
from numba.core.sigutils import normalize_signature

from metalrnn.refimpl._interrupts import interrupts_deferred

Function = TypeVar("Function", bound=Callable[..., Any])

_PACKAGE = "metalrnn.refimpl.tuned"


class Store(Protocol):
    """Keeps compiled code between processes."""

    def load(self, name: str) -> bytes | None:
        """Asked before each compile. None if the entry is missing or damaged."""

    def save(self, name: str, payload: bytes) -> None: ...


store: Store | None = None  # the backend sets it

_log = logging.getLogger("metalrnn.compile")


def kernel(function: Function) -> Function:
    """A function that Python calls: cached on disk, and run without the GIL.

    The variables of a closure are part of the cache key, so they must be plain values with a
    stable `repr`, or jitted functions.
    """
    dispatcher = numba.njit(nogil=True, error_model="numpy")(_named(function))
    if not numba.config.DISABLE_JIT:
        dispatcher._cache = _DiskCache(function)
        dispatcher.compile = _compiling()(dispatcher.compile)
    return cast(Function, dispatcher)


def helper(function: Function) -> Function:
    """A function that only other jitted code calls. It is cached as a part of its callers."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    dispatcher = numba.njit(error_model="numpy", **options)(_named(function))
    if not numba.config.DISABLE_JIT:
        # Numba would compile a further copy for each constant that a caller passes.
        resolve = dispatcher.get_call_template
        dispatcher.get_call_template = lambda args, kws: resolve(tuple(map(_general, args)), kws)
    return cast(Function, dispatcher)


def callback(function: Callable[..., Any], signature: str) -> Any:
    """Compile now, or load, a C function. Its `address` is valid while the result lives."""
    result = CFunc(_named(function), normalize_signature(signature), {}, {"error_model": "numpy"})
    result._cache = _DiskCache(function)
    with _compiling():
        result.compile()
    return result


@contextlib.contextmanager
def _compiling() -> Iterator[None]:
    """Ctrl-C waits for Numba's next pass. In a callback from LLVM it would be lost."""
    with (
        global_compiler_lock,  # so the passes are this thread's
        interrupts_deferred() as deliver,
        event.install_listener("numba:run_pass", _BeforeEach(deliver)),
    ):
        yield


class _BeforeEach(event.Listener):  # type: ignore[misc]
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_start(self, _: Any) -> None:
        self._action()

    def on_end(self, _: Any) -> None:
        pass


def _named(function: Function) -> Function:
    """Name a closure for its variables. Loaded code is found by name, so names must differ."""
    if function.__closure__:
        function.__qualname__ += hashlib.sha256(repr(_identity(function)).encode()).hexdigest()[:12]
    return function


def _general(kind: Any) -> Any:
    """A Numba type, less the values of its integer and boolean constants."""
    if type(kind) in (types.Tuple, types.UniTuple):
        return types.Tuple([_general(item) for item in kind])
    if isinstance(kind, types.IntegerLiteral | types.BooleanLiteral):
        return kind.literal_type
    return kind


class _DiskCache:
    """The part of `numba.core.caching.Cache` that a dispatcher uses."""

    cache_path = None

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        if store and (payload := store.load(self._name(signature, context.codegen()))):
            return compiler.CompileResult._rebuild(context, *pickle.loads(payload))
        _log.info("compiling the CPU kernel %s (first use only)", self._function.__name__)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:
            raise TypeError(f"{self._function.__name__} holds an address, and cannot be cached")
        if store:
            store.save(self._name(signature, result.codegen), serialize.dumps(result._reduce()))

    def flush(self) -> None:
        """Entries never go stale."""

    def _name(self, signature: Any, codegen: Any) -> str:
        key = (
            _identity(self._function),
            str(signature),
            codegen.magic_tuple(),
            numba.__version__,
            numba.config.BOUNDSCHECK,
            sys.version,
        )
        digest = hashlib.sha256(repr(key).encode()).hexdigest()[:24]
        return f"{self._function.__name__}-{digest}"


def _identity(value: Any) -> Any:
    """Equal, in every process, for values that compile to the same code."""
    if isinstance(value, tuple):
        return tuple(map(_identity, value))
    function = getattr(value, "py_func", getattr(value, "_defn", value))  # jitted, or an intrinsic
    if not hasattr(function, "__closure__"):
        return repr(value)
    closure = tuple(cell.cell_contents for cell in function.__closure__ or ())
    return source_digest(function.__module__), function.__qualname__, _identity(closure)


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
