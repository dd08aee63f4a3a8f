"""The tuned kernels' decorators.

With a Numba whose internals have changed, the kernels are the same. They then take longer to
compile, and are compiled in every process.
"""

import hashlib
import warnings
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast

import numba

from metalrnn.refimpl.tuned.cache_keys import identity

Function = TypeVar("Function", bound=Callable[..., Any])

try:
    from metalrnn.refimpl.tuned import numba_internals

    if _has_internals := not numba.config.DISABLE_JIT:
        numba_internals.check()
except (ImportError, AttributeError) as error:
    _has_internals = False
    _message = (
        f"with Numba {numba.__version__}, each process compiles metalrnn's CPU kernels: {error}"
    )
    warnings.warn(_message, RuntimeWarning, stacklevel=2)


class Store(Protocol):
    """Keeps compiled code between processes."""

    def load(self, name: str) -> bytes | None:
        """Asked before each compile. None if the entry is missing or damaged."""

    def save(self, name: str, payload: bytes) -> None: ...


store: Store | None = None  # the backend sets it


def kernel(function: Function) -> Function:
    """A function that Python calls: cached on disk, and run without the GIL.

    The variables of a closure are part of the cache key, so they must be plain values with a
    stable `repr`, or jitted functions.
    """
    dispatcher = numba.njit(nogil=True, error_model="numpy")(_named(function))
    if _has_internals:
        numba_internals.cache_on_disk(dispatcher, lambda: store)
    return cast(Function, dispatcher)


def helper(function: Function) -> Function:
    """A function that only other jitted code calls. It is cached as a part of its callers."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True} if _has_internals else {}
    dispatcher = numba.njit(error_model="numpy", **options)(_named(function))
    if _has_internals:
        numba_internals.ignore_constants(dispatcher)
    return cast(Function, dispatcher)


def callback(function: Callable[..., Any], signature: str) -> Any:
    """Compile now, or load, a C function. Its `address` is valid while the result lives."""
    if _has_internals:
        return numba_internals.cached_callback(_named(function), signature, lambda: store)
    return numba.cfunc(signature, error_model="numpy")(_named(function))


def _named(function: Function) -> Function:
    """Name a closure for its variables. Loaded code is found by name, so names must differ."""
    if function.__closure__:
        function.__qualname__ += hashlib.sha256(repr(identity(function)).encode()).hexdigest()[:12]
    return function
