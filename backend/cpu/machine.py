"""The compiled code and the BLAS that recurrent layers run on. Each is loaded when first needed."""

import ctypes
import functools
import importlib
import platform
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite.binding import get_host_cpu_name
from numba.core.registry import cpu_target
from numpy.typing import NDArray

from metalrnn.backend.cpu.memory import Block
from metalrnn.backend.protocol import Cell, DType
from metalrnn.refimpl.tuned.cells.gru import GRU
from metalrnn.refimpl.tuned.cells.lstm import LSTM
from metalrnn.refimpl.tuned.drivers import commands
from metalrnn.refimpl.tuned.drivers.job import Routines
from metalrnn.refimpl.tuned.jit import callback
from metalrnn.refimpl.tuned.native import build
from metalrnn.refimpl.tuned.vector import cell as _simd_cells
from metalrnn.refimpl.tuned.vector import matrix as _simd_matrix
from metalrnn.refimpl.tuned.vector.code import Routine, Target, target_for
from metalrnn.refimpl.tuned.vector.matrix import PANEL_VECTORS, TILE_ROWS

CELLS = {"lstm": LSTM, "gru": GRU}

_ZEROS = Block(PANEL_VECTORS * 64)
_ZEROS.array[:] = 0
_ONES: dict[int, NDArray[Any]] = {4: np.ones(1, np.float32), 8: np.ones(1, np.float64)}

_tables: list[NDArray[np.int64]] = []  # jobs hold their addresses; racing threads may make two

# As NumPy's wheels for Linux and for macOS name it, and as the plain libraries do.
_GEMM_NAMES = "scipy_{}gemm_64_", "{}gemm$NEWLAPACK$ILP64", "{}gemm_64_", "{}gemm_"


def description() -> str:
    return f"{get_host_cpu_name()} ({platform.machine()})"


def constants(dtype: DType) -> tuple[int, int]:
    """The addresses of a panel's row of zeros, and of a one."""
    return _ZEROS.address, _ONES[dtype.itemsize].ctypes.data


@functools.cache
def target(itemsize: int) -> Target:
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    return target_for(features, itemsize)


@functools.cache
def driver(function: Callable[[int], None]) -> Any:
    return callback(function, "void(int64)")


@functools.cache
def script_player() -> Any:
    return callback(commands.play, "int64(int64, int64, int64)")


@functools.cache
def routines(cell: Cell, target: Target) -> Routines:
    tiles, matrix = _matrix_routines(target)
    _tables.append(tiles)
    steps = _simd_cells.activate, _simd_cells.advance, _simd_cells.differentiate
    cells = build([Routine(step, (CELLS[cell],)) for step in steps], target)
    addresses = [tiles.ctypes.data, *matrix, *cells, gemm(target.itemsize)]
    return Routines(*addresses)


@functools.cache
def _matrix_routines(target: Target) -> tuple[NDArray[np.int64], list[int]]:
    others: list[Callable[..., None]]
    others = [_simd_matrix.dots, _simd_matrix.transpose, _simd_matrix.copy, _simd_matrix.add]
    addresses = build([*map(Routine, others), *_simd_matrix.tiles(target)], target)
    tiles = np.zeros((TILE_ROWS, PANEL_VECTORS), np.int64)
    shapes = _simd_matrix.tile_shapes(target)
    for (rows, vectors), address in zip(shapes, addresses[len(others) :], strict=True):
        tiles[rows - 1, vectors - 1] = address
    return tiles, addresses[: len(others)]


@functools.cache
def gemm(itemsize: int) -> int:
    """The address of the matrix product in NumPy's BLAS, or 0 if it has none that we know."""
    library = ctypes.CDLL(importlib.import_module("numpy._core._multiarray_umath").__file__)
    for name in _GEMM_NAMES:
        if function := getattr(library, name.format("s" if itemsize == 4 else "d"), None):
            return ctypes.cast(function, ctypes.c_void_p).value or 0
    return 0
