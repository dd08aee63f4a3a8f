"""The compiled code and the BLAS that recurrent layers run on. Each is loaded when first needed."""

import ctypes
import functools
import importlib
import platform
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite.binding import get_host_cpu_features, get_host_cpu_name
from numba import config
from numpy.typing import NDArray

from metalrnn.backend.arrays import DType
from metalrnn.backend.cell import Cell
from metalrnn.backend.cpu.memory import Block
from metalrnn.backend.resources import locks, macos
from metalrnn.backend.weight_types import WeightType
from metalrnn.refimpl.tuned.drivers.commands import run_commands
from metalrnn.refimpl.tuned.drivers.job import Reader, Routines
from metalrnn.refimpl.tuned.jit import callback
from metalrnn.refimpl.tuned.native import build
from metalrnn.refimpl.tuned.vector import matrix, narrow
from metalrnn.refimpl.tuned.vector.cell import Counts, activate, advance, differentiate
from metalrnn.refimpl.tuned.vector.code import Routine, Target, target_for
from metalrnn.refimpl.tuned.vector.matrix import PANEL_VECTORS, TILE_ROWS

_ZEROS = Block(PANEL_VECTORS * 64)
_ZEROS.array[:] = 0
_ONES: dict[int, NDArray[Any]] = {4: np.ones(1, np.float32), 8: np.ones(1, np.float64)}

_kept: list[object] = []  # objects whose addresses native code holds; a race may add duplicates

# As NumPy's wheels for Linux and for macOS name it, and as the plain libraries do.
_ACCELERATE = "{}gemm$NEWLAPACK$ILP64"
_GEMM_NAMES = "scipy_{}gemm_64_", _ACCELERATE, "{}gemm_64_", "{}gemm_"


def description() -> str:
    return f"{macos.chip() or get_host_cpu_name()} ({platform.machine()})"


def constants(dtype: DType) -> tuple[int, int]:
    """The addresses of a panel's row of zeros, and of a one."""
    return _ZEROS.address, _ONES[dtype.itemsize].ctypes.data


@functools.cache
def target(itemsize: int) -> Target:
    """The target that suits this CPU. Routines for any other would be right too, but slower."""
    return target_for(_features(), itemsize)


@functools.cache
def _features() -> str:
    try:
        features = config.CPU_FEATURES
        return str(get_host_cpu_features().flatten() if features is None else features)
    except RuntimeError:  # LLVM cannot tell, as on some Macs
        return ""


def converts_float16() -> bool:
    return "+f16c" in _features().split(",") or platform.machine() in ("arm64", "aarch64")


def _reading(dtype: DType, weights: WeightType) -> Target:
    name = weights.name.lower() if weights else ""
    if name == "float16" and not converts_float16():
        name = "float16 by bits"
    return target(dtype.itemsize)._replace(weights=name)


@functools.cache
def driver(function: Callable[[int], None]) -> Any:
    return callback(function, "void(int64)")


@functools.cache
def command_runner() -> Any:
    """`run_commands`, with its table as bytes."""
    compiled = callback(run_commands, "void(int64, int64, int64)")
    _kept.append(compiled)
    return ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64)(compiled.address)


def cell_routines(cell: Cell) -> list[Routine]:
    with locks.importing:
        constants = cell.equations(), Counts(cell.gates, cell.c_states + cell.reads_h, cell.saved)
    return [Routine(emit, constants) for emit in (activate, advance, differentiate)]


@functools.cache
def routines(cell: Cell, target: Target) -> Routines:
    (_, others), own = _matrix_routines(target), build(cell_routines(cell), target)
    return Routines(*[*others, *own, gemm(target.itemsize)])


def reader(dtype: DType, weights: WeightType = WeightType.WIDE) -> Reader:
    return _matrix_routines(_reading(dtype, weights))[0]


def copy_routine(dtype: DType, source: WeightType = WeightType.WIDE) -> int:
    """The routine that copies to `dtype`, from the same type or from a whole narrow weight."""
    return _matrix_routines(_reading(dtype, source))[1][0]


def add_routine(dtype: DType) -> int:
    _, (_, add) = _matrix_routines(target(dtype.itemsize))
    return add


@functools.cache
def _matrix_routines(target: Target) -> tuple[Reader, list[int]]:
    """The target's reader, and the addresses of its routines to copy and to add."""
    others: list[Callable[..., None]] = [matrix.dots, matrix.transpose]
    others += [narrow.widen] if target.weights else [matrix.copy, matrix.add]
    addresses = build([*map(Routine, others), *matrix.tiles(target)], target)
    tiles = np.zeros((TILE_ROWS, PANEL_VECTORS), np.int64)
    _kept.append(tiles)
    shapes = matrix.tile_shapes(target)
    for (rows, vectors), address in zip(shapes, addresses[len(others) :], strict=True):
        tiles[rows - 1, vectors - 1] = address
    (dots, transpose, *rest), size = addresses[: len(others)], narrow.itemsize(target)
    scaled = target.weights == "int8"
    return Reader(size, size * target.lanes, scaled, tiles.ctypes.data, dots, transpose), rest


def gemm(itemsize: int) -> int:
    """The address of the matrix product in NumPy's BLAS, or 0 if it has none that we know."""
    return _find_gemm(itemsize)[1]


def has_matrix_unit() -> bool:
    """Whether that BLAS is Accelerate on Apple silicon, which uses a unit that we cannot reach."""
    return macos.is_apple_silicon() and _find_gemm(4)[0] == _ACCELERATE


@functools.cache
def _find_gemm(itemsize: int) -> tuple[str | None, int]:
    try:  # a private module, and the only way to the BLAS that NumPy was linked with
        library = ctypes.CDLL(importlib.import_module("numpy._core._multiarray_umath").__file__)
    except (ImportError, OSError):
        return None, 0
    for name in _GEMM_NAMES:
        if function := getattr(library, name.format("s" if itemsize == 4 else "d"), None):
            return name, ctypes.cast(function, ctypes.c_void_p).value or 0
    return None, 0
