"""Copies torch's weight matrices into the panels that the tiles read in order."""

from metalrnn.refimpl.tuned.drivers.job import IN_PLACE, Job, Matrix, job_at
from metalrnn.refimpl.tuned.drivers.schedule import next_number, share
from metalrnn.refimpl.tuned.drivers.shard import Rows, copy, weight_address, zero
from metalrnn.refimpl.tuned.jit import helper
from metalrnn.refimpl.tuned.native import call
from metalrnn.refimpl.tuned.vector.matrix import PANEL_VECTORS

_ROWS_A_TASK = 64


@helper
def vectors_in(job: Job, count: int) -> int:
    return (count + job.vector_size - 1) // job.vector_size


@helper
def forward_panel(job: Job, matrix: Matrix, direction: int, panel: int) -> tuple[int, int, int]:
    """A panel's address, its first unit and its number of units.

    In the last one the gates stand closer together, so that no product is spent on padding.
    """
    address = job.packed + direction * job.packed_bytes + matrix.packed + panel * matrix.panel_bytes
    unit = panel * matrix.panel_units
    return address, unit, min(matrix.panel_units, matrix.units - unit)


@helper
def backward_panel(job: Job, matrix: Matrix, direction: int, panel: int) -> tuple[Rows, int, int]:
    """A panel, its first column and its number of columns."""
    vectors = vectors_in(job, matrix.depth)
    first, end = share((vectors + job.grain - 1) // job.grain, matrix.panels, panel)
    first, end = first * job.grain, min(end * job.grain, vectors)
    column = first * job.vector_size
    columns = min(end * job.vector_size, matrix.depth) - column
    if job.method == IN_PLACE and end * job.vector_size <= matrix.depth:  # no tile reads past it
        weights = weight_address(job, direction, matrix.weight)
        return (weights + column * job.itemsize, matrix.depth * job.itemsize), column, columns
    offset = matrix.packed + first * job.vector_bytes * matrix.gates * matrix.units
    address = job.packed + direction * job.packed_bytes + offset
    return (address, (end - first) * job.vector_bytes), column, columns


@helper
def strips(job: Job, matrix: Matrix, width: int) -> tuple[int, int]:
    """In a forward panel of `width` units: the bytes of a strip's row, and between two strips.

    After its bias, a full panel of four gates is cut into strips that a tile can read in order.
    """
    size = matrix.reader.vector_bytes
    strip = job.tile_vectors * size
    if matrix.gates == PANEL_VECTORS and width == job.vector_size:
        return strip, matrix.depth * strip
    return vectors_in(job, matrix.gates * width) * size, strip


@helper
def panel_parts(job: Job, matrix: Matrix, address: int, vectors: int) -> tuple[int, int]:
    """Where a forward panel that is so many vectors wide has any scales, and its weights."""
    row = vectors * job.vector_bytes
    return address + row, address + row * (1 + matrix.reader.scaled)


@helper
def stored_scales(job: Job, matrix: Matrix, direction: int) -> int:
    """The address of the scales that follow the caller's weights, if those have any."""
    elements = matrix.gates * matrix.units * matrix.depth
    return weight_address(job, direction, matrix.weight) + (elements + 3 & ~3)


def pack_forward(address: int) -> None:
    """A task is a panel."""
    job = job_at(address)
    task, earlier = next_number(job), 0
    for direction in range(job.directions):
        for matrix in (job.ih, job.hh, job.hr):
            tasks = 0 if matrix.late else matrix.panels
            while task < earlier + tasks:
                out, _, _ = forward_panel(job, matrix, direction, task - earlier)
                transpose_into_panel(job, matrix, direction, task - earlier, out)
                task = next_number(job)
            earlier += tasks


@helper
def transpose_into_panel(
    job: Job, matrix: Matrix, direction: int, panel: int, address: int
) -> None:
    _, unit, width = forward_panel(job, matrix, direction, panel)
    reader, size, depth = matrix.reader, job.itemsize, matrix.depth
    vectors = vectors_in(job, matrix.gates * width)
    scales, start = panel_parts(job, matrix, address, vectors)
    # Garbage in the padding could be denormal, and so slow.
    is_padded = matrix.gates * width < vectors * job.vector_size
    end = start + is_padded * depth * vectors * reader.vector_bytes
    zero(job, (address, 0), 1, (end - address) // size)
    weights = weight_address(job, direction, matrix.weight)
    strip_row, distance = strips(job, matrix, width)
    for gate in range(matrix.gates):
        first, at = gate * matrix.units + unit, gate * width * size
        if matrix.bias:
            bias = weight_address(job, direction, matrix.bias)
            copy(job, (address + at, 0), (bias + first * size, 0), 1, width)
        if reader.scaled:
            own = stored_scales(job, matrix, direction) + first * size
            copy(job, (scales + at, 0), (own, 0), 1, width)
        source = (weights + first * depth * reader.itemsize, depth * reader.itemsize)
        column = gate * width * reader.itemsize
        out = start + column // strip_row * distance + column % strip_row
        call(reader.transpose, out, strip_row, source, width, depth)


def pack_backward(address: int) -> None:
    """A task is a run of rows, so that the weights are read in order."""
    job = job_at(address)
    task, earlier = next_number(job), 0
    for direction in range(job.directions):
        for matrix in (job.ih, job.hh, job.hr):
            rows = 0 if matrix.late else matrix.gates * matrix.units
            tasks = (rows + _ROWS_A_TASK - 1) // _ROWS_A_TASK
            while task < earlier + tasks:
                _copy_into_panels(job, matrix, direction, (task - earlier) * _ROWS_A_TASK)
                task = next_number(job)
            earlier += tasks


@helper
def _copy_into_panels(job: Job, matrix: Matrix, direction: int, first: int) -> None:
    rows = min(_ROWS_A_TASK, matrix.gates * matrix.units - first)
    source_row = matrix.depth * job.itemsize
    source = weight_address(job, direction, matrix.weight) + first * source_row
    for panel in range(matrix.panels):
        (address, row), column, columns = backward_panel(job, matrix, direction, panel)
        if columns % job.vector_size or job.method != IN_PLACE:
            weights = (source + column * job.itemsize, source_row)
            copy_padded(job, (address + first * row, row), weights, rows, columns)


@helper
def copy_padded(job: Job, out: Rows, source: Rows, rows: int, columns: int) -> None:
    """Zeros fill the last vector of each row."""
    rest = columns % job.vector_size
    if rest:
        zero(job, (out[0] + (columns - rest) * job.itemsize, out[1]), rows, job.vector_size)
    copy(job, out, source, rows, columns)
