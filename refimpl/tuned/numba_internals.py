"""All that the tuned kernels take from Numba's internals. `jit.py` can do without this module.

Numba's own disk cache misses an edit to a helper in another file, needs a writable place beside the
source, and can mix up entries that two processes write at once. Ours keeps one entry a file, named
by a hash of the function's module and of the tuned kernels that it imports.
"""

import contextlib
import hashlib
import logging
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any

import llvmlite
import numba
from numba.core import event, types
from numba.core.ccallback import CFunc
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.serialize import dumps
from numba.core.sigutils import normalize_signature

from metalrnn.refimpl._interrupts import interrupts_deferred
from metalrnn.refimpl.tuned import cache_keys

_log = logging.getLogger("metalrnn.compile")

# Numba's settings that change the machine code. The CPU's name and features are in `magic_tuple`.
_SETTINGS = (
    *("OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DISABLE_INTEL_SVML", "BOUNDSCHECK"),
    *("LLVM_REFPRUNE_PASS", "LLVM_REFPRUNE_FLAGS", "DEBUG_NRT", "DEBUG_JIT"),
    *("DEBUGINFO_DEFAULT", "EXTEND_VARIABLE_LIFETIMES", "ENABLE_PROFILING"),
)

# Gives the `jit.Store`, if there is one.
GetStore = Callable[[], Any]


def check() -> None:
    """Raise AttributeError unless this Numba has every name that is used below."""
    dispatcher = numba.njit(lambda: None)
    _ = dispatcher._cache.load_overload, dispatcher._cache.save_overload
    _ = dispatcher.get_call_template, dispatcher.targetctx.refresh
    _ = dispatcher.targetctx.codegen().magic_tuple, CompileResult._rebuild, CompileResult._reduce


def cache_on_disk(dispatcher: Any, store: GetStore) -> None:
    dispatcher._cache = _DiskCache(dispatcher.py_func, store)
    dispatcher.compile = _compiling()(dispatcher.compile)


def ignore_constants(dispatcher: Any) -> None:
    """Numba would compile a further copy of a function for each constant that a caller passes."""
    resolve = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kws: resolve(tuple(map(_general, args)), kws)


def cached_callback(function: Callable[..., Any], signature: str, store: GetStore) -> Any:
    result = CFunc(function, normalize_signature(signature), {}, {"error_model": "numpy"})
    result._cache = _DiskCache(function, store)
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

    def __init__(self, function: Callable[..., Any], store: GetStore) -> None:
        self._function, self._store = function, store

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        store = self._store()
        if store and (payload := store.load(self._name(signature, context.codegen()))):
            return CompileResult._rebuild(context, *pickle.loads(payload))
        _log.info("compiling the CPU kernel %s (first use only)", self._function.__name__)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        # Unoptimised code may hold addresses in this process, which mean nothing in another.
        if (store := self._store()) and not result.library.has_dynamic_globals:
            store.save(self._name(signature, result.codegen), dumps(result._reduce()))

    def flush(self) -> None:
        """Entries never go stale."""

    def _name(self, signature: Any, codegen: Any) -> str:
        key = (
            cache_keys.identity(self._function),
            str(signature),
            codegen.magic_tuple(),
            numba.__version__,
            llvmlite.__version__,
            [getattr(numba.config, name, None) for name in _SETTINGS],
            sys.version,
        )
        digest = hashlib.sha256(repr(key).encode()).hexdigest()[:24]
        return f"{self._function.__name__}-{digest}"
