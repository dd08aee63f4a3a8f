"""Matrix products, out of register tiles or by the BLAS."""

from dataclasses import dataclass

from metalrnn.refimpl.tuned.drivers.job import Job, Reader, Worker
from metalrnn.refimpl.tuned.drivers.shard import Rows
from metalrnn.refimpl.tuned.jit import helper
from metalrnn.refimpl.tuned.native import call, load, record_at, record_dtype
from metalrnn.refimpl.tuned.vector.matrix import CACHE_LINE, LOW_ROWS, PANEL_VECTORS, TILE_ROWS

_AS_IS, _TRANSPOSED = ord("N"), ord("T")

Shape = tuple[int, int, int]
# Equal pieces of memory: the first's address, their size in bytes, their distance and their number.
Region = tuple[int, int, int, int]
NOTHING = (0, 0, 0, 0)
# How a product reads its right operand, and the address of its columns' scales if it has any.
Elements = tuple[Reader, int]


@helper
def region(address: int, size: int) -> Region:
    return address, size, 0, 1


@helper
def part_of(whole: Region, index: int, size: int) -> Region:
    """The same part of each piece, where parts have `size` bytes."""
    return whole[0] + index * size, size, whole[2], whole[3]


@helper
def _tile(reader: Reader, rows: int, vectors: int) -> int:
    """The address of the routine for tiles of this shape."""
    return load(reader.tiles + 8 * ((rows - 1) * PANEL_VECTORS + vectors - 1))


@helper
def _multiply_block(
    job: Job,
    out: Rows,  # (rows, vectors)
    addend: Rows,  # (rows, vectors)
    left: Rows,  # (rows, depth)
    right: Rows,  # (depth, vectors)
    elements: Elements,
    shape: Shape,  # rows, vectors (a panel's at most), depth
    ahead: Region,  # to prefetch, a little in each tile. The tiles take its pieces in turn.
) -> None:
    """out = addend + left @ right."""
    rows, vectors, depth = shape
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    height = rows // max(tiles, 1)
    taller = rows - height * tiles  # 20 is 4 x 5, not 6 + 6 + 6 + 2
    most, (reader, scales) = job.tile_vectors, elements
    (piece, size, distance, pieces), turns = ahead, max(depth // job.unroll, 1)
    step, tiles_a_piece, fetched = 0, tiles * PANEL_VECTORS, 0
    if size and rows > TILE_ROWS // 2:  # lower tiles do not prefetch
        tiles_a_piece = max(tiles * (1 + (vectors > most)) // pieces, 1)
        step = (size + tiles_a_piece * turns - 1) // (tiles_a_piece * turns)
        step = min(step, max(most * job.vector_bytes, CACHE_LINE))
    v = 0
    while v < vectors:
        width, column, r, tile = min(most, vectors - v), v * job.vector_bytes, 0, 0
        while tile < tiles:
            if fetched == tiles_a_piece:
                piece, pieces, fetched = piece + distance, pieces - 1, 0
            own = height + (tile < taller)
            count = min((taller if tile < taller else tiles) - tile, tiles_a_piece - fetched)
            prefetch = (piece + fetched * turns * step, step)
            call(
                _tile(reader, own, width),
                (out[0] + r * out[1] + column, out[1]),
                (addend[0] + r * addend[1] + column, addend[1]),
                (left[0] + r * left[1], left[1]),
                (right[0] + v * reader.vector_bytes, right[1], 0, scales + column, depth, count),
                prefetch if step and pieces > 0 else (job.zeros, 0),
            )
            r, tile, fetched = r + count * own, tile + count, fetched + count
        v += width


@helper
def multiply_low(
    job: Job,
    out: Rows,
    addend: Rows,
    left: Rows,
    right: Rows,
    right_strip: int,
    elements: Elements,
    shape: Shape,
) -> None:
    """`multiply` for at most `LOW_ROWS` rows. One tile spans up to `PANEL_VECTORS` vectors."""
    (rows, vectors, depth), (reader, scales) = shape, elements
    v = 0
    while rows and v < vectors:
        tile, at = _tile(reader, rows, min(vectors - v, PANEL_VECTORS)), v * job.vector_bytes
        operands = (out[0] + at, out[1]), (addend[0] + at, addend[1]), left
        weights = right[0] + v * reader.vector_bytes, right[1], right_strip, scales + at
        call(tile, operands, weights, depth, 1, job.zeros, 0)
        v += PANEL_VECTORS


@helper
def multiply(
    job: Job,
    out: Rows,
    addend: Rows,
    left: Rows,
    right: Rows,
    elements: Elements,
    shape: Shape,
    ahead: Region,
    far: int,  # whether `right` is outside the cache. Its blocks are then fetched before `ahead`.
) -> None:
    """`_multiply_block`, on a block of `right` at a time, which all its tiles share."""
    rows, vectors, depth = shape
    if rows <= LOW_ROWS:
        strip = job.tile_vectors * elements[0].vector_bytes
        multiply_low(job, out, addend, left, right, strip, elements, shape)
        return
    blocks = max((depth + job.depth_block // 2) // job.depth_block, 1) if rows > TILE_ROWS else 1
    block = depth
    if blocks > 1:
        block = (depth + blocks * job.unroll - 1) // (blocks * job.unroll) * job.unroll
    part = ahead[1] // blocks if blocks > 1 else ahead[1]
    for index in range(blocks):
        count, after = min(block, depth), right[0] + block * right[1]
        depth -= count
        coming = part_of(ahead, index, part)
        if far:
            coming = region(after, block * right[1]) if depth else ahead
        _multiply_block(job, out, addend, left, right, elements, (rows, vectors, count), coming)
        addend, left, right = out, (left[0] + block * job.itemsize, left[1]), (after, right[1])


@dataclass
class _GemmArguments:
    """Fortran takes them by address. On a little-endian CPU they serve as 32-bit integers too."""

    right_form: int
    left_form: int
    columns: int
    rows: int
    depth: int
    right_row: int
    left_row: int
    out_row: int


_gemm_arguments_at = record_at(_GemmArguments)
_GEMM_ARGUMENT_BYTES = record_dtype(_GemmArguments).itemsize


@helper
def multiply_by_blas(
    job: Job,
    me: Worker,
    out: Rows,
    left: Rows,
    right: Rows,
    shape: Shape,  # rows, columns, depth
    transposed: tuple[bool, bool],  # whether `left` and `right` hold their transposes
    accumulate: bool,
) -> None:
    """out = left @ right, or +=. Column-major, that is out.T = right.T @ left.T."""
    at = me.tile - _GEMM_ARGUMENT_BYTES
    arguments = _gemm_arguments_at(at)
    arguments.left_form = _TRANSPOSED if transposed[0] else _AS_IS
    arguments.right_form = _TRANSPOSED if transposed[1] else _AS_IS
    arguments.rows, arguments.columns, arguments.depth = shape
    arguments.left_row = left[1] // job.itemsize
    arguments.right_row = right[1] // job.itemsize
    arguments.out_row = out[1] // job.itemsize
    call(
        job.routines.gemm,
        (at, at + 8, at + 16, at + 24, at + 32),
        (job.one, right[0], at + 40, left[0], at + 48),
        (job.one if accumulate else job.zeros, out[0], at + 56),
        (1, 1),  # the lengths of the two strings
    )
