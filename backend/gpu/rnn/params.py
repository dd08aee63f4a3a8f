"""Arrays as fields of the recurrent shaders' `Params`."""

from collections.abc import Sequence

from metalrnn.backend.arrays import View
from metalrnn.backend.gpu.rnn.sizes import ABSENT
from metalrnn.backend.gpu.runtime import pack
from metalrnn.backend.protocol import Boundaries
from metalrnn.backend.spec import Weights

NO_WEIGHTS = Weights(None, None, None, None, None)


def by_field(weights: Sequence[Weights]) -> list[tuple[View | None, ...]]:
    """Each field of `Weights`, as a pair for the two directions."""
    return list(zip(*(*weights, NO_WEIGHTS)[:2], strict=True))


def offsets(*arrays: View | None) -> bytes:
    return pack(*[ABSENT if array is None else array.layout.offset for array in arrays])


def view(array: View | None, axes: int = 3) -> bytes:
    """A `View3` or a `View2`. An axis of size 1 may have a stride that is too large for them."""
    if array is None:
        return pack(ABSENT, *[0] * axes)
    shape, strides, offset = array.layout
    return pack(offset, *[s if n > 1 else 0 for n, s in zip(shape, strides, strict=True)])


def boundaries(bounds: Boundaries) -> bytes:
    return offsets(bounds.lengths) + view(bounds.resets, axes=2) + offsets(bounds.starts)
