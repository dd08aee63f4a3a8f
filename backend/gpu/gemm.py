"""Tiled matrix products: the tile shapes of gemm.h, what they cost, and a plain `matmul`."""

import functools
import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from metalrnn.backend import accuracy, events
from metalrnn.backend.arrays import View
from metalrnn.backend.errors import DeviceError
from metalrnn.backend.gpu.choice import size_class
from metalrnn.backend.gpu.dispatch import Dispatch, dispatch
from metalrnn.backend.gpu.hardware import Hardware
from metalrnn.backend.gpu.runtime import Runtime, ceil_div, pack
from metalrnn.backend.preference import SHORT_SUMS, preferred, preferring
from metalrnn.shaders import Shader, variant

FLOAT32 = np.dtype(np.float32)
MAX_DEPTH = 32  # every tile's depth divides this, and so must a block of terms
_BLOCK = 2048  # the terms that `matmul` adds up before it starts a new sum
_pack_arrays = struct.Struct("<9i").pack


class Tile(NamedTuple):
    M: int
    N: int
    depth: int
    threads: int
    across: int
    core: str
    efficiency: float  # the share of a core's multiply-adds that it keeps busy
    side_by_side: int = 1  # groups on a core: a hint for a compiler that can limit its registers


TILES = [
    Tile(32, 32, 32, 64, 8, "scalar", 0.45),
    Tile(64, 64, 16, 128, 16, "scalar", 0.65, side_by_side=4),
    Tile(64, 64, 16, 128, 16, "simdgroup", 0.8),
]
_LARGE = Tile(64, 128, 16, 128, 16, "scalar", 0.72, side_by_side=3)
_LARGE_FOR_GRADIENTS = Tile(128, 64, 16, 128, 8, "scalar", 0.73, side_by_side=3)


class Gemm(NamedTuple):
    """A kernel that is built on gemm.h, with one tile shape."""

    shader: Shader
    tile: Tile

    @property
    def portable(self) -> bool:
        return self.tile.core == "scalar"

    def tiles(self, M: int, N: int) -> int:
        return ceil_div(M, self.tile.M) * ceil_div(N, self.tile.N)

    def seconds(self, hardware: Hardware, tiles: int, K: int) -> float:
        tile = self.tile
        efficiency = tile.efficiency
        # Only Apple GPUs have the matrix instructions. They also have only 128 registers a thread.
        sums_a_thread = tile.M * tile.N // tile.threads
        if sums_a_thread > 32 if hardware.is_apple else not self.portable:
            efficiency /= 2
        panels = ceil_div(K, tile.depth) + 2  # starting and finishing cost about one each
        fmas = panels * tile.depth * tile.M * tile.N / efficiency
        loaded = 4 * panels * tile.depth * (tile.M + tile.N)
        return hardware.seconds(tiles, fmas, loaded) + panels * hardware.latency


@functools.cache
def kernels(entry: str) -> list[Gemm]:
    large = _LARGE_FOR_GRADIENTS if entry == "rnn_gradients" else _LARGE
    return [Gemm(_shader(entry, tile), tile) for tile in (*TILES, large)]


def problem(entry: str, M: int, N: int, K: int) -> str:
    """The class of a product, by the size of its result and the length of its sums."""
    return f"{entry} M*N<={size_class(M * N, 4)} K<={size_class(K, 8)}"


def choose(
    runtime: Runtime,
    entry: str,
    sizes: tuple[int, int, int],
    seconds: Callable[[Gemm], float],
    check: Callable[[Gemm], str | None],
) -> Gemm:
    estimates = {gemm: seconds(gemm) for gemm in kernels(entry)}
    return runtime.chooser.choose(problem(entry, *sizes), estimates, check)


def variants() -> list[Shader]:
    return [gemm.shader for gemm in kernels("matmul")]


def matmul(runtime: Runtime, out: View, a: View, b: View) -> None:
    """out = a @ b in float32, for matrices or equal batches of them. `out` is contiguous."""
    *batch, M, N = out.layout.shape
    count = batch[0] if batch else 1
    if count and M and N:
        K = a.layout.shape[-1]
        product, params = _plan(runtime, count, M, N, K, preferred(), runtime.chooser.revision)
        params += _pack_arrays(*_view3(a), *_view3(b), out.layout.offset)
        runtime.launch_each(*product.with_params(params), (a.buffer, b.buffer, out.buffer))


def matmul_failure(runtime: Runtime, shader: Shader) -> str | None:
    """What is wrong with a variant's product of random matrices, or None."""
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((131, 44), FLOAT32), rng.standard_normal((44, 133), FLOAT32)
    out = runtime.empty((131, 133), FLOAT32)
    try:
        with preferring(shader.name):
            matmul(runtime, out, runtime.upload(a, FLOAT32), runtime.upload(b, FLOAT32))
        miss = accuracy.error(runtime.download(out), a.astype(np.float64) @ b)
    except DeviceError as error:
        return str(error)
    return None if miss <= accuracy.TOLERANCE[FLOAT32] else f"its product is off by {miss:.2g}"


@functools.lru_cache(256)
def _plan(
    runtime: Runtime, batch: int, M: int, N: int, K: int, *_: object
) -> tuple[Dispatch, bytes]:
    """The unnamed arguments only key the cache: they are what else the choice depends on."""

    def seconds(gemm: Gemm, terms: int = K) -> float:
        return gemm.seconds(runtime.hardware, batch * gemm.tiles(M, N), terms)

    def check(gemm: Gemm) -> str | None:
        with events.uncounted():
            return matmul_failure(runtime.for_checks(), gemm.shader)

    gemm = choose(runtime, "matmul", (batch * M, N, K), seconds, check)
    block = MAX_DEPTH if SHORT_SUMS in preferred() else _BLOCK
    groups, blocks = range(batch * gemm.tiles(M, N)), range(max(1, ceil_div(K, block)))
    product = dispatch(
        gemm.shader, groups, seconds(gemm, min(K, block)), blocks, one_trip_each=True
    )
    return product, pack(M, N, K, block)


def _shader(entry: str, tile: Tile) -> Shader:
    shape = {"TILE_M": tile.M, "TILE_N": tile.N, "DEPTH": tile.depth, "ACROSS": tile.across}
    if tile.side_by_side > 1:
        shape["SIDE_BY_SIDE"] = tile.side_by_side
    return variant(entry, tile.threads, CORE=tile.core, **shape)


def _view3(array: View) -> tuple[int, ...]:
    strides = array.layout.strides
    return (array.layout.offset, *(0,) * (3 - len(strides)), *strides)
