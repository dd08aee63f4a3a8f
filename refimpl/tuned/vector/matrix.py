"""The micro-kernels that multiply and move matrices.

A matrix is passed as an address and the bytes from one row to the next (`_row`). The elements of a
row are adjacent, unless their distance is passed too (`_step`). `right`, `weights` and what is
transposed have the target's type of weights. `scales` is read only if that is int8.
"""

from itertools import product

from metalrnn.refimpl.tuned.vector import narrow
from metalrnn.refimpl.tuned.vector.code import Code, Int, Routine, Sum, Target, Vector

TILE_ROWS = 6
LOW_ROWS = 2  # a tile of up to this many rows has enough registers to span a whole panel
PANEL_VECTORS = 4  # the width of a panel of packed weights; forward, a vector for each gate
CACHE_LINE = 64
_ROWS_AT_ONCE = 4  # of `dots`: hides the latency of an FMA, and reads the weights nearly in order


def tile(
    code: Code,
    rows: int,
    vectors: int,
    out: Int,  # (rows, vectors)
    out_row: Int,
    addend: Int,  # (rows, vectors)
    addend_row: Int,
    left: Int,  # (rows, depth)
    left_row: Int,
    right: Int,  # (depth, vectors)
    right_row: Int,
    right_strip: Int,  # from one strip of `right` to the next, in a tile that is wider than one
    scales: Int,  # (vectors,): of the columns of `right`
    depth: Int,
    count: Int,  # tiles, each below the last
    ahead: Int,  # memory that will be needed soon
    ahead_step: Int,  # how much of it to fetch with each turn of the loop over the depth
) -> None:
    """out = addend + left @ right, with every sum of a tile in a register."""
    size = code.vector_bytes
    # A tile of few rows is limited by its loads, so it does not prefetch.
    prefetches = max(vectors * size // CACHE_LINE, 1) if rows > TILE_ROWS // 2 else 0
    strip, stored = code.target.tile_vectors, code.lanes * narrow.itemsize(code.target)
    columns = [right + right_strip * (v // strip) + v % strip * stored for v in range(vectors)]
    terms = code.target.unroll
    turns = depth // terms

    def add_up(factor: float) -> list[Vector]:
        sums = [[Sum(code) for _ in range(vectors)] for _ in range(rows)]
        starts = [left + left_row * (top + r) for r in range(rows)]

        def add_terms(k: Int) -> None:
            weights = [narrow.load(code, column + k * right_row) for column in columns]
            for start, row in zip(starts, sums, strict=True):
                element = code.broadcast(start + k * code.itemsize) * factor
                for weight, total in zip(weights, row, strict=True):
                    total.add(element * weight)

        done = turns * (terms if factor == 1 else 0)  # a second attempt is rare, and kept short
        if factor == 1:
            with code.loop(turns) as turn:
                for line in range(prefetches):
                    code.prefetch(ahead + (index * turns + turn) * ahead_step + line * CACHE_LINE)
                for term in range(terms):
                    add_terms(turn * terms + term)
        with code.loop(depth - done) as k:
            add_terms(done + k)
        return [total.total() for row in sums for total in row]

    def finish(totals: list[Vector], factor: float) -> None:
        for total, (r, v) in zip(totals, product(range(rows), range(vectors)), strict=True):
            result = narrow.scaled(code, total, scales + v * size, factor)
            result += code.load(addend + addend_row * (top + r) + v * size)
            code.store(out + out_row * (top + r) + v * size, result)

    with code.loop(count) as index:
        top = index * rows
        narrow.take_sums(code, add_up, finish)


def dots(
    code: Code,
    out: Int,  # (rows, width)
    out_row: Int,
    addend: Int,  # (width,)
    left: Int,  # (rows, depth)
    left_row: Int,
    weights: Int,  # (width, depth), contiguous
    scales: Int,  # (width,)
    rows: Int,
    width: Int,  # at most one vector
    depth: Int,
) -> None:
    """out = addend + left @ weights.T, on weights that have not been packed."""
    lanes, weights_row = code.lanes, depth * narrow.itemsize(code.target)

    def add_up(factor: float) -> list[Vector]:
        sums = [Sum(code) for _ in range(lanes)]
        for first in range(0, lanes, _ROWS_AT_ONCE):
            units = range(first, min(first + _ROWS_AT_ONCE, lanes))
            starts = [weights + (width - 1).at_most(u) * weights_row for u in units]
            for offset in code.vectors_of(depth):
                part = code.load(left + r * left_row + offset) * factor
                for unit, start in zip(units, starts, strict=True):
                    sums[unit].add(part * narrow.load(code, start + narrow.at(code, offset)))
        return [_lane_sums([total.total() for total in sums])]

    def finish(totals: list[Vector], factor: float) -> None:
        for _ in code.whole_or_masked(width):
            result = narrow.scaled(code, totals[0], scales, factor)
            code.store(out + r * out_row, result + code.load(addend))

    with code.loop(rows) as r:
        narrow.take_sums(code, add_up, finish)


def _lane_sums(vectors: list[Vector]) -> Vector:
    """The vector whose lane u is the sum of vectors[u]."""
    even, odd = range(0, 2 * len(vectors), 2), range(1, 2 * len(vectors), 2)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [a.shuffled(b, even) + a.shuffled(b, odd) for a, b in pairs]
    return vectors[0]


def transpose(
    code: Code, out: Int, out_row: Int, source: Int, source_row: Int, rows: Int, columns: Int
) -> None:
    """out (columns, rows) = source (rows, columns).T. It writes a few rows of `out` at a time."""
    lanes, size = code.lanes, narrow.itemsize(code.target)
    code = Code(code.builder, code.target._replace(itemsize=size, vector_bytes=lanes * size))
    squares_across, squares_down = ((count + (lanes - 1)) // lanes for count in (columns, rows))
    with code.loop(squares_across) as j, code.loop(squares_down) as i:
        height, width = (rows - i * lanes).at_most(lanes), (columns - j * lanes).at_most(lanes)
        start = source + (i * source_row + j * size) * lanes
        into = out + (j * out_row + i * size) * lanes
        with code.builder.if_else(height.at_most(width).compare("==", lanes)) as (inside, edge):
            with inside:
                square = [code.load(start + source_row * r) for r in range(lanes)]
                for c, column in enumerate(_transposed(square)):
                    code.store(into + out_row * c, column)
            with edge, code.loop(width) as across, code.loop(height) as down:
                element = start + down * source_row + across * size
                code.copy_element(into + across * out_row + down * size, element)


def _transposed(square: list[Vector]) -> list[Vector]:
    """Interleaving the two halves of a square log2(n) times transposes it."""
    n, half = len(square), len(square) // 2
    low = [k // 2 + k % 2 * n for k in range(n)]
    high = [pick + half for pick in low]
    for _ in range(n.bit_length() - 1):
        pairs = zip(square[:half], square[half:], strict=True)
        square = [a.shuffled(b, picks) for a, b in pairs for picks in (low, high)]
    return square


def copy(
    code: Code,
    out: Int,
    out_row: Int,
    source: Int,
    source_row: Int,
    source_step: Int,
    rows: Int,
    columns: Int,
) -> None:
    """out = source, which may have any strides."""
    with code.loop(rows) as r:
        into, start = out + r * out_row, source + r * source_row
        with code.builder.if_else(source_step.compare("==", code.itemsize)) as (dense, other):
            with dense:
                for offset in code.vectors_of(columns):
                    code.store(into + offset, code.load(start + offset))
            with other, code.builder.if_else(source_step.compare("==", 0)) as (repeated, strided):
                with repeated:
                    for offset in code.vectors_of(columns):
                        code.store(into + offset, code.broadcast(start))
                with strided, code.loop(columns) as c:
                    code.copy_element(into + c * code.itemsize, start + c * source_step)


def add(
    code: Code, out: Int, out_row: Int, source: Int, source_row: Int, rows: Int, columns: Int
) -> None:
    """out += source."""
    with code.loop(rows) as r:
        for offset in code.vectors_of(columns):
            into = out + r * out_row + offset
            code.store(into, code.load(into) + code.load(source + r * source_row + offset))


def tile_shapes(target: Target) -> list[tuple[int, int]]:
    """The (rows, vectors) of each tile whose sums fit in the target's registers."""
    return [
        (rows, vectors)
        for rows in range(1, TILE_ROWS + 1)
        for vectors in range(1, PANEL_VECTORS + 1)
        if vectors <= target.tile_vectors or rows <= LOW_ROWS
    ]


def tiles(target: Target) -> tuple[Routine, ...]:
    return tuple(Routine(tile, shape) for shape in tile_shapes(target))
