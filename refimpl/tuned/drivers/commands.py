"""Runs the jobs of a recorded pass, one after another, with no Python between them.

A script is a `Header`, a `Form` for each array that the pass is given, and its steps. A `Step` is
followed by the image of a job and then by its links. A link is two words: a place in the image, and
the number of a buffer whose address is added there. Buffer 0 is the scratch memory.

The scratch starts with a `Table`, and then the addresses of the other buffers.
"""

from dataclasses import dataclass

from metalrnn.refimpl.tuned.drivers.job import job_at
from metalrnn.refimpl.tuned.jit import helper
from metalrnn.refimpl.tuned.native import (
    AXES_OFFSET,
    DTYPE_OFFSET,
    SHAPE_OFFSET,
    TYPE_OFFSET,
    call,
    data,
    libc,
    load,
    load_byte,
    record_at,
    record_dtype,
    store,
    stride,
)

MOST_AXES = MOST_STAGES = 3

_ITEMS_OFFSET = tuple.__basicsize__
# In a dtype object: its kind, its letter and its byte order, a character each.
_LETTERS_OFFSET, _LETTERS = object.__basicsize__ + 8, 0xFFFFFF

_copy_bytes, _set_bytes = libc("memcpy"), libc("memset")


@dataclass
class Header:
    steps: int
    forms: int
    buffers: int  # without the scratch
    none: int  # the id of None


@dataclass
class Form:
    """What an argument must be like. The shape and the strides follow, `MOST_AXES` words each."""

    kind: int  # the id of its type
    dtype: int  # the id of its dtype, or of an equal one
    itemsize: int
    axes: int


@dataclass
class Step:
    """The addresses of its drivers follow, in `MOST_STAGES` words."""

    start: int  # of the image, in the scratch
    job: int  # in the image
    image_bytes: int
    links: int
    stages: int
    counter_bytes: int  # from `Job.counter` on, which each stage needs at zero


@dataclass
class Table:
    dispatcher: int  # dispatcher(driver, job, threads, extra) runs a job on several threads
    threads: int
    extra: int
    scratch: int


_header_at, _form_at = record_at(Header), record_at(Form)
_step_at, _table_at = record_at(Step), record_at(Table)
_HEADER_BYTES, _FORM_BYTES, _STEP_BYTES, TABLE_BYTES = (
    record_dtype(record).itemsize for record in (Header, Form, Step, Table)
)
_FORM_SPAN = _FORM_BYTES + 16 * MOST_AXES


def play(script: int, scratch: int, arrays: int) -> int:
    """Run a script on the buffers in the table, or on a tuple of `arrays` if that is not 0.

    Gives 0, and runs nothing, if they do not have the script's forms.
    """
    header = _header_at(script)
    for index in range(header.buffers if arrays else 0):
        array = load(arrays + _ITEMS_OFFSET + 8 * index)
        form = script + _HEADER_BYTES + index * _FORM_SPAN
        if index < header.forms and not _has_form(array, form):
            return 0
        store(scratch + TABLE_BYTES + 8 * index, 0 if array == header.none else data(array))
    _table_at(scratch).scratch = scratch
    step = script + _HEADER_BYTES + header.forms * _FORM_SPAN
    for _ in range(header.steps):
        step = _run_step(step, scratch)
    return 1


@helper
def _has_form(array: int, address: int) -> bool:
    form = _form_at(address)
    if load(array + TYPE_OFFSET) != form.kind:
        return False
    if not form.dtype:  # None
        return True
    letters = load(load(array + DTYPE_OFFSET) + _LETTERS_OFFSET)
    if (letters ^ load(form.dtype + _LETTERS_OFFSET)) & _LETTERS:
        return False
    if load_byte(array + AXES_OFFSET) != form.axes:
        return False
    for axis in range(form.axes):
        size = address + _FORM_BYTES + 8 * axis
        if load(load(array + SHAPE_OFFSET) + 8 * axis) != load(size):
            return False
        if load(size) > 1 and stride(array, axis) != load(size + 8 * MOST_AXES):
            return False
    return data(array) % form.itemsize == 0


@helper
def _run_step(address: int, scratch: int) -> int:
    """Gives the address of the next one."""
    step, table = _step_at(address), _table_at(scratch)
    image, start = address + _STEP_BYTES + 8 * MOST_STAGES, scratch + step.start
    _copy_bytes(start, image, step.image_bytes)
    links = image + step.image_bytes
    for link in range(links, links + 16 * step.links, 16):
        word = start + load(link)
        store(word, load(word) + load(scratch + TABLE_BYTES + 8 * (load(link + 8) - 1)))

    job = job_at(start + step.job)
    for stage in range(step.stages):
        driver = load(address + _STEP_BYTES + 8 * stage)
        _set_bytes(job.base + job.counter, 0, step.counter_bytes)
        if job.workers == 1:
            call(driver, job.base)
        else:
            call(table.dispatcher, driver, job.base, table.threads, table.extra)
    job_at(image + step.job).flipped = job.flipped  # threads may race for it: it changes no bit
    return links + 16 * step.links
