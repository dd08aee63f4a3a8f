"""Copies that move bits. `word` is a sample of the unsigned type that is as wide as an element."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from metalrnn.refimpl.tuned.jit import helper, kernel
from metalrnn.refimpl.tuned.tensors.walk import ADDRESS, OPERANDS, SIZES, advance, pointer

TILE = 16  # a row of 16 float32 is a cache line, so a tile needs no line a second time
_BLOCK = 8 * TILE  # the tiles of a block share their pages
_SHORTEST_MEMCPY = 64  # bytes

_TO, _FROM, _POSITIONS = OPERANDS, OPERANDS + 1, OPERANDS + 2


@intrinsic
def _memcpy(typing: Any, to: Any, source: Any, nbytes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to, source = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memcpy(builder, to, source, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def _width(typing: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.get_constant(types.int64, word.bitwidth // 8)

    return types.int64(word), generate


@intrinsic
def _turn_tile(typing: Any, to: Any, to_step: Any, source: Any, source_step: Any, word: Any) -> Any:
    """Transpose TILE x TILE words in vector registers. The steps between rows are in bytes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to, to_step, source, source_step, _ = arguments
        vector = ir.VectorType(ir.IntType(word.bitwidth), TILE)
        half = TILE // 2

        def row(start: Any, step: Any, index: int) -> Any:
            address = builder.add(start, builder.mul(step, step.type(index)))
            return builder.inttoptr(address, vector.as_pointer())

        def interleave(a: Any, b: Any, first: int) -> Any:
            lanes = [first + lane // 2 + lane % 2 * TILE for lane in range(TILE)]
            return builder.shuffle_vector(a, b, ir.VectorType(ir.IntType(32), TILE)(lanes))

        rows = [builder.load(row(source, source_step, i), align=1) for i in range(TILE)]
        for _ in range(TILE.bit_length() - 1):  # log2(TILE) perfect shuffles make a transpose
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [interleave(a, b, first) for a, b in pairs for first in (0, half)]
        for i, values in enumerate(rows):
            builder.store(values, row(to, to_step, i), align=1)

    return types.void(types.int64, types.int64, types.int64, types.int64, word), generate


@helper
def _copy_run(to: int, to_step: int, source: int, source_step: int, count: int, word: Any) -> None:
    width = _width(word)
    if to_step == width and source_step == width and count * width >= _SHORTEST_MEMCPY:
        _memcpy(to, source, count * width)
    else:
        for i in range(count):
            pointer(to + i * to_step, word)[0] = pointer(source + i * source_step, word)[0]


@kernel
def strided_copy(walk: Any, word: Any) -> None:
    """Operands: the destination and the source."""
    count, to_step, source_step = walk[SIZES, -1], walk[_TO, -1], walk[_FROM, -1]
    while True:
        _copy_run(walk[_TO, ADDRESS], to_step, walk[_FROM, ADDRESS], source_step, count, word)
        if not advance(walk, 1):
            return


@kernel
def transposed_copy(walk: Any, word: Any) -> None:
    """The same, with the destination dense on the last axis and the source on the one before."""
    rows, columns, width = walk[SIZES, -2], walk[SIZES, -1], _width(word)
    row_step, column_step = walk[_TO, -2], walk[_FROM, -1]
    while True:
        for block_top in range(0, rows, _BLOCK):
            for block_left in range(0, columns, _BLOCK):
                for top in range(block_top, min(block_top + _BLOCK, rows), TILE):
                    for left in range(block_left, min(block_left + _BLOCK, columns), TILE):
                        to = walk[_TO, ADDRESS] + top * row_step + left * width
                        source = walk[_FROM, ADDRESS] + top * width + left * column_step
                        if top + TILE <= rows and left + TILE <= columns:
                            _turn_tile(to, row_step, source, column_step, word)
                            continue
                        count = min(TILE, columns - left)
                        for i in range(min(TILE, rows - top)):
                            at = source + i * width
                            _copy_run(to + i * row_step, width, at, column_step, count, word)
        if not advance(walk, 2):
            return


@kernel
def indexed_copy(walk: Any, to_row: int, source_row: int, gathers: bool, word: Any) -> None:
    """Operands: the destination, the source, and positions that move either by so many rows.

    Where a position is -1, a gather writes zero and a scatter nothing.
    """
    to_step, source_step, position_step = walk[_TO, -1], walk[_FROM, -1], walk[_POSITIONS, -1]
    runs, count = (walk[SIZES, -1], 1) if position_step else (1, walk[SIZES, -1])
    while True:
        for j in range(runs):
            row = pointer(walk[_POSITIONS, ADDRESS] + j * position_step, types.int64)[0]
            to, source = walk[_TO, ADDRESS] + j * to_step, walk[_FROM, ADDRESS] + j * source_step
            if row >= 0:
                to, source = to + row * to_row, source + row * source_row
                _copy_run(to, to_step, source, source_step, count, word)
            elif gathers:
                for i in range(count):
                    pointer(to + i * to_step, word)[0] = 0
        if not advance(walk, 1):
            return
