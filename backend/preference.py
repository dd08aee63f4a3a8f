"""Overrides the choice among kernels, so that checks and timings can reach every one."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_preferred: ContextVar[frozenset[str]] = ContextVar("preferred", default=frozenset())

# The names in force. Whatever caches a choice of kernel must key on them.
preferred = _preferred.get


@contextmanager
def preferring(*kernels: str) -> Iterator[None]:
    """Use these kernels, named as in `Device.kernels`, in every call that they can serve."""
    token = _preferred.set(frozenset(kernels))
    try:
        yield
    finally:
        _preferred.reset(token)
