"""Overrides the choice among kernels, so that checks and timings can reach every one."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_preferred: ContextVar[frozenset[str]] = ContextVar("preferred", default=frozenset())

# Not kernels, but they can be preferred too. They make small calls on a GPU take the paths of huge
# ones: work cut into several launches, which changes no bit, and sums cut into several blocks.
SHORT_LAUNCHES = "short launches"
SHORT_SUMS = "short sums"
# Whether a GPU takes a stack's layers side by side, if it can, or one after another.
SIDE_BY_SIDE = "layers side by side"
IN_TURN = "layers in turn"
# For MLX, where no launch can finish what another began: nothing is cut. See gpu/pure.py.
PURE = "pure kernels"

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
