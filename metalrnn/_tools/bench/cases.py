"""The shapes that are measured, and the seeded data that every library is given for them."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from metalrnn.backend import cells
from metalrnn.backend.spec import LayerSpec, NetworkSpec

Floats = NDArray[np.floating]


class Case(NamedTuple):
    name: str
    T: int
    B: int
    I: int
    H: int
    layers: int = 1
    directions: int = 1
    shortest: int = 0  # if not 0, the rows' lengths fall evenly from T to this
    cell: str = "lstm"
    proj_size: int = 0
    dtype: str = "float32"
    one_long_row: bool = False  # whether all rows but the first have the shortest length instead

    def lengths(self) -> NDArray[np.int64] | None:
        if not self.shortest:
            return None
        if self.one_long_row:
            return np.array([self.T] + [self.shortest] * (self.B - 1), np.int64)
        return np.linspace(self.T, self.shortest, self.B).round().astype(np.int64)

    def network(self) -> NetworkSpec:
        sizes = self.I, self.H, self.proj_size, self.directions
        first = LayerSpec(cells.BY_NAME[self.cell], *sizes, True, np.dtype(self.dtype))
        return NetworkSpec(first, self.layers)

    def flops(self, training: bool) -> int:
        """The arithmetic of the matrix products: a multiply and an add a weight and token."""
        lengths = self.lengths()
        tokens = self.T * self.B if lengths is None else int(lengths.sum())
        shapes = self.network().weight_shapes().values()
        weights = sum(shape[0] * shape[1] for shape in shapes if len(shape) == 2)
        return 2 * weights * tokens * (3 if training else 1)


STREAM = Case("stream", 1, 1, 128, 128)
TINY = Case("tiny", 10, 64, 128, 32)
FORECAST = Case("forecast", 365, 64, 8, 64)
SPEAKER = Case("speaker", 160, 1, 40, 256, layers=3)
TTS = Case("tts", 128, 1, 640, 256, directions=2)
TAGGER = Case("tagger", 40, 32, 128, 200, layers=2, directions=2)
PACKED = TAGGER._replace(name="packed", shortest=5)
LM = Case("lm", 35, 20, 650, 650, layers=2)
LONG = Case("long", 1024, 16, 128, 128)
WIDE = Case("wide", 256, 256, 256, 256)

CPU_CASES = (STREAM, TINY, FORECAST, SPEAKER, TTS, TAGGER, PACKED, LM)
# A share of the FMA peak says little at B = 1, where loading a weight takes longer than its use.
BATCHED = tuple(case for case in CPU_CASES if case.B > 1)
GPU_CASES = (*CPU_CASES, LONG, WIDE)
OTHER_CELLS = (
    FORECAST._replace(name="gru", cell="gru"),
    FORECAST._replace(name="projected", proj_size=32),
    FORECAST._replace(name="float64", dtype="float64"),
)
OTHER_SIZES = (
    *(Case(f"batch{B}", 100, B, 256, 256) for B in (2, 3, 4)),
    Case("batch256", 20, 256, 512, 512),
    Case("odd-small", 101, 13, 23, 51),
    Case("odd-large", 37, 19, 131, 203, layers=2, directions=2),
)
TENFOLD = (FORECAST._replace(name="tenfold-T", T=3650), FORECAST._replace(name="tenfold-B", B=640))
RECOMPUTED = (TENFOLD[0], FORECAST, LONG, LM, TAGGER, PACKED)
ONE_ROW = tuple(Case(f"row{H}", 128, 1, 128, H) for H in (384, 512, 768, 1024))
NARROW = (*ONE_ROW, SPEAKER, TTS)
STACKS = (SPEAKER, LM, Case("deep", 1000, 4, 32, 64, layers=4))
TRACED = (FORECAST, Case("medium", 128, 16, 128, 128), Case("large", 64, 16, 256, 512))
UNEVEN = Case("uneven", 2000, 128, 16, 128, shortest=20, one_long_row=True)
EVEN = Case("even", 20, 227, 16, 128)  # a dense batch of as many tokens
CLASSIFIER = Case("classifier", 48, 32, 32, 64, directions=2)
ROLLOUT = Case("rollout", 128, 8, 128, 128)


class Data(NamedTuple):
    weights: dict[str, Floats]  # by torch's names
    x: Floats  # (T, B, I)
    state: tuple[Floats, ...]  # h0 (layers * D, B, P) and, for an LSTM, c0 (layers * D, B, H)
    grad_y: Floats  # (T, B, D * P)
    resets: NDArray[np.bool_]  # (T, B), for the rollout


@functools.lru_cache(maxsize=1)
def data(case: Case) -> Data:
    rng = np.random.default_rng(0)

    def uniform(*shape: int, limit: float = 1.0) -> Floats:
        values: Floats = (2 * rng.random(shape, np.float32) - 1) * limit
        return values.astype(case.dtype, copy=False)

    shapes = case.network().weight_shapes()
    weights = {name: uniform(*shape, limit=case.H**-0.5) for name, shape in shapes.items()}
    P = case.proj_size or case.H
    widths = case.network().first.state_sizes()
    return Data(
        weights,
        x=uniform(case.T, case.B, case.I),
        state=tuple(uniform(case.layers * case.directions, case.B, width) for width in widths),
        grad_y=uniform(case.T, case.B, case.directions * P),
        resets=rng.random((case.T, case.B)) < 0.02,
    )
